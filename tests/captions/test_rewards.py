"""GRPO, and the distribution under which samples are scored, on a tiny model that chats."""

import numpy as np
import pytest
import torch
from PIL import Image

from raycap.captions.captioner import Captioner
from raycap.captions.generate import read_images
from raycap.captions.grpo import GrpoObjective
from raycap.captions.mixer import MixerObjective
from raycap.captions.protocol import IGNORED
from raycap.captions.rewarded import Target, inputs_of
from raycap.captions.settings import Drawing, Exploring, Grouping, Lora, Mixing
from raycap.decoding.sampling import roll_out
from raycap.decoding.settings import Decoding
from raycap.models.padding import pad
from tests.captions.test_mixer import explore
from tests.captions.vlm.test_families import CAPTIONS, PIXELS, PROMPTS, Pair
from tests.tiny_vlms import tiny_vlm


def batch_of(objective, pair):
    rows = objective.model.text.targets(CAPTIONS, 32)
    targets = [Target(str(row), row, CAPTIONS[row], tokens, PROMPTS[row]) for row, tokens in enumerate(rows)]
    return objective.collate(pair.tower(torch.tensor(PIXELS[:3])).numpy(), targets)


def lengths(captions, *_):
    return np.array([len(caption) / 10 for caption in captions])


@pytest.mark.parametrize("family", ["t5", "llama", "gemma3", "blip"])
@pytest.mark.parametrize(
    "rules",
    [{"temperature": 0.3, "no_repeat_ngram": 1}, {"temperature": 0.1, "no_repeat_ngram": 2}, {"top_p": 0.5}],
)
def test_a_sample_is_scored_with_the_probability_with_which_it_was_drawn(
    family, rules, tiny, tmp_path_factory
):
    if family in tiny:
        model, tokens = Captioner.load(tiny[family], torch.float32), torch.randn(3, 5, 32)
    else:
        pair = Pair(tiny_vlm(family, tmp_path_factory))
        model, tokens = pair.model, pair.tower(torch.tensor(PIXELS[:3]))
    settings = Decoding(sample=True, candidates=3, min_tokens=3, max_tokens=10, length_penalty=0, **rules)
    with torch.no_grad():
        reading = read_images(model, tokens, PROMPTS)
        drawn = [each for row in roll_out(model.stepper(reading), settings, range(3)) for each in row]
        labels, chances = pad([each.tokens for each in drawn], IGNORED)[0], [each.score for each in drawn]
        assert (-model.losses(reading, labels, settings).sum(1)).tolist() == pytest.approx(chances, abs=2e-3)
        assert (-model.losses(reading, labels).sum(1)).tolist() != pytest.approx(chances, abs=0.1)


@pytest.mark.parametrize(
    "rules", [{}, {"top_p": 0.6}, {"temperature": 0.5, "no_repeat_ngram": 1, "top_p": 1, "min_tokens": 0}]
)
def test_mixer_scores_samples_as_they_were_drawn_and_gold_captions_plainly(rules, tmp_path_factory):
    pair = Pair(tiny_vlm("idefics3", tmp_path_factory))
    settings = Mixing(alpha=0.5, samples=2, explore=Exploring(max_tokens=6, **rules))
    objective = MixerObjective(pair.model, settings, lengths)
    batch = batch_of(objective, pair)
    with torch.no_grad():
        learnt, _ = explore(objective, batch, seed=3)
        found = roll_out(pair.model.stepper(learnt["reading"]), settings.sampling(3), range(3))
        gold = pair.own_losses(PIXELS[:3], PROMPTS, CAPTIONS)[0][:, None]
        drawn = torch.tensor([[-each.score * len(each.tokens) for each in row] for row in found])
        expected = torch.cat([gold, drawn], 1).flatten() @ learnt["weights"]()
        assert objective(**learnt).item() == pytest.approx(expected.item(), rel=1e-4)


def test_grpo_raises_a_reward_that_cross_entropy_does_not_teach(tmp_path_factory):
    def digits(captions, *_):
        """No gold caption has one."""
        return np.array([sum(map(str.isdigit, caption)) / 6 for caption in captions])

    def trained(kind, settings):
        pair = Pair(tiny_vlm("idefics3", tmp_path_factory))
        torch.manual_seed(0)
        pair.model.apply_recipe("lora", Lora(rank=8))
        objective = kind(pair.model, settings, digits)
        batch, optimizer = batch_of(objective, pair), torch.optim.Adam(objective.parameters(), 5e-3)
        for step in range(40):
            learnt, figures = explore(objective, batch, seed=step)
            for _ in range(objective.updates):
                optimizer.zero_grad()
                objective(**learnt).backward()
                optimizer.step()
        return {name: each / 3 for name, each in figures.items()}

    short = {"max_tokens": 6, "min_tokens": 6}
    figures = trained(GrpoObjective, Grouping(samples=32, cut_penalty=0, explore=Drawing(**short)))
    assert figures["reward"] > 0.2
    assert figures["kl"] > 0.5
    plain = Mixing(alpha=0, samples=8, cut_penalty=0, explore=Exploring(**short))
    assert trained(MixerObjective, plain)["reward"] < 0.05


def test_grpos_advantages_loss_and_gradients_are_trls(tmp_path_factory, tmp_path):
    """TRL draws the batch. Then both models move alike, so that ratios are clipped and the KL term counts."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    torch.manual_seed(0)
    pair, count, rewards = (
        Pair(tiny_vlm("idefics3", tmp_path_factory)),
        4,
        np.random.default_rng(0).random(12),
    )
    for model in (pair.model.head, pair.theirs.lm_head):
        model.weight.data[pair.model.text.end] *= 4
        # TRL would take this token in a sample for an image's place.
        model.weight.data[pair.model.text.image_token] = 0
    rows = [
        {"prompt": [{"role": "user", "content": prompt}], "image": Image.fromarray(pixels)}
        for prompt, pixels in zip(PROMPTS, PIXELS, strict=False)
    ]
    options = {"num_generations": count, "per_device_train_batch_size": 12, "max_completion_length": 8}
    options |= {"beta": 0.04, "epsilon": 0.2, "num_iterations": 2, "temperature": 0.7, "loss_type": "grpo"}
    trainer = GRPOTrainer(
        pair.theirs,
        lambda completions, **_: rewards.tolist(),
        GRPOConfig(
            tmp_path, use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False, **options
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=pair.processor,
        peft_config=LoraConfig(r=2, lora_alpha=32, target_modules=r".*text_model.*_proj"),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    theirs = trainer._generate_and_score_completions([row for row in rows for _ in range(count)])
    samples = [
        row[mask.bool()].tolist()
        for row, mask in zip(theirs["completion_ids"], theirs["completion_mask"], strict=True)
    ]
    assert len(set(map(len, samples))) > 1

    pair.model.apply_recipe("lora", Lora(rank=2))
    settings = Grouping(samples=count, updates=2, explore=Drawing(min_tokens=0, temperature=0.7))
    objective = GrpoObjective(pair.model, settings, lengths)
    inputs = inputs_of(batch_of(objective, pair))
    with torch.no_grad():
        groups = objective.groups(pair.model, inputs, samples, lambda: rewards.reshape(3, count))
        objective(groups, **inputs)
    torch.testing.assert_close(groups.advantages[:, 0], theirs["advantages"])

    twins = [
        (own, trainer.model.base_model.model.get_parameter(pair.model.published_name(name)))
        for name, own in pair.model.named_parameters()
        if own.requires_grad
    ]
    for own, other in twins:
        other.data.copy_(own.data.normal_(std=0.03))
    loss, their_loss = objective(groups, **inputs) / 3, trainer._compute_loss(trainer.model, theirs)
    (loss + their_loss).backward()
    assert 0.05 < trainer._metrics["train"]["clip_ratio/region_mean"][-1] < 0.9
    assert trainer._metrics["train"]["kl"][-1] > 0.01
    assert loss.item() == pytest.approx(their_loss.item(), rel=1e-4)
    for own, other in twins:
        torch.testing.assert_close(own.grad, other.grad, rtol=1e-3, atol=1e-5)
    with torch.no_grad():
        later = objective.groups(pair.model, inputs, samples, lambda: rewards.reshape(3, count))
    torch.testing.assert_close(later.starting, groups.starting)
