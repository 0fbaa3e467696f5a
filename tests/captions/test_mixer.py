import numpy as np
import pytest
import torch

from raycap.captions.captioner import Captioner
from raycap.captions.generate import write_captions
from raycap.captions.instructblip.recipes import apply_recipe
from raycap.captions.mixer import MixerObjective
from raycap.captions.objective import CaptionObjective
from raycap.captions.protocol import IGNORED
from raycap.captions.rewarded import Target
from raycap.captions.settings import Exploring, Lora, Mixing
from raycap.decoding.settings import Decoding

PROMPT = "Describe."
GOLD = ["Axial CT scan of the head.", "Ultrasound view of the chest with no focal lesion."] * 2
TOKENS = np.random.default_rng(0).normal(size=(4, 5, 32)).astype(np.float32)
SHORT = Exploring(min_tokens=1, max_tokens=8)


def nodules(captions, gold, ids):
    """No gold caption has this word."""
    return np.array([min(caption.count("nodule"), 3) / 3 for caption in captions])


def lengths(captions, gold, ids):
    return np.array([len(caption) / 10 for caption in captions])


def setup(source, settings, reward, recipe="full"):
    torch.manual_seed(0)
    model = Captioner.load(source, torch.float32)
    apply_recipe(model, recipe, Lora(rank=2, dropout=0.5))
    objective = MixerObjective(model, settings, reward)
    targets = [
        Target(str(row), row, GOLD[row], tokens, PROMPT)
        for row, tokens in enumerate(model.text.targets(GOLD, 32))
    ]
    return objective, objective.collate(TOKENS, targets)


def explore(objective, batch, progress=1.0, seed=0):
    with torch.no_grad():
        ((learnt, figures),) = objective.explore_together(objective.model, [batch], progress, seed)
    return learnt, figures()


def reward_after_training(source, settings, sign=1):
    objective, batch = setup(source, settings, nodules)
    optimizer, rewards = torch.optim.Adam(objective.parameters(), 5e-3), []
    for step in range(30):
        learnt, figures = explore(objective, batch, seed=step)
        optimizer.zero_grad()
        (sign * objective(**learnt)).backward()
        optimizer.step()
        rewards.append(figures["reward"] / 4)
    return np.mean(rewards[-5:])


@pytest.mark.parametrize("baseline", ["greedy", "others"])
def test_scst_raises_a_reward_and_the_flipped_sign_does_not(tiny, baseline):
    settings = Mixing(samples=8, baseline=baseline, cut_penalty=0, explore=SHORT)
    assert reward_after_training(tiny["t5"], settings) > 0.7
    assert reward_after_training(tiny["t5"], settings, sign=-1) < 0.05


def test_cross_entropy_alone_does_not_raise_that_reward(tiny):
    assert reward_after_training(tiny["t5"], Mixing(alpha=0, cut_penalty=0, explore=SHORT)) < 0.05


@pytest.mark.parametrize("language", ["t5", "llama"])
@pytest.mark.parametrize("baseline", ["greedy", "others"])
def test_the_loss_is_the_papers_formula_on_the_very_tokens_drawn(tiny, language, baseline):
    settings = Mixing(
        alpha=0.6,
        samples=3,
        baseline=baseline,
        cut_penalty=0.25,
        explore=Exploring(top_p=1, min_tokens=0, max_tokens=6),
    )
    objective, batch = setup(tiny[language], settings, lengths, "lora")
    model, plain = objective.model, CaptionObjective(objective.model, PROMPT)
    # A likely end token, so that some samples end and others are cut.
    lift = (
        torch.nn.functional.one_hot(torch.tensor(model.text.end), model.language_model.config.vocab_size)
        * 3.0
    )
    model.language_model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + lift)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    learnt, figures = explore(objective.train(), batch, progress=0.5, seed=4)

    def written(decoding):
        return write_captions(model.eval(), torch.tensor(TOKENS), [PROMPT] * 4, decoding, range(4))

    def reward(caption):
        return len(caption.text) / 10 - 0.25 * (caption.tokens[-1] != model.text.end)

    def loss(row, tokens):
        return plain.eval()(**plain.collate(TOKENS[[row]], [tokens])).item()

    samples = written(Decoding(sample=True, candidates=3, max_tokens=6, seed=4))
    expected = 0.0
    for row, (own, (greedy,)) in enumerate(
        zip(samples, written(Decoding(beams=1, max_tokens=6)), strict=True)
    ):
        expected += 0.7 * loss(row, batch["targets"][row].tokens)
        for sample in own:
            others = np.mean([reward(other) for other in own if other is not sample])
            expected += (
                0.3
                * (reward(sample) - (reward(greedy) if baseline == "greedy" else others))
                * loss(row, sample.tokens)
                / 3
            )
    assert objective.train()(**learnt).item() == pytest.approx(expected, rel=1e-4)
    assert figures["reward"] == pytest.approx(sum(reward(each) for row in samples for each in row) / 3)

    drawn = [
        [token for token in row if token != IGNORED]
        for row in learnt["labels"].view(4, 4, -1)[:, 1:].flatten(0, 1).tolist()
    ]
    assert drawn == [each.tokens for row in samples for each in row]
    assert {tokens.count(model.text.end) for tokens in drawn} == {0, 1}
    assert all(model.text.end not in tokens[:-1] for tokens in drawn)


@pytest.mark.parametrize("method", ["top_p", "diverse_beams"])
def test_one_encoder_pass_serves_exploring_and_learning(tiny, method):
    settings = Mixing(alpha=0.5, samples=2, explore=Exploring(method=method, diversity=5, max_tokens=6))
    objective, batch = setup(tiny["t5"], settings, lengths)
    sizes = []
    objective.model.language_model.encoder.register_forward_hook(
        lambda module, inputs, output: sizes.append(len(output.last_hidden_state))
    )
    learnt, _ = explore(objective, batch)
    objective(**learnt)
    assert sizes == [4]
    assert all(len(row.unique(dim=0)) == 3 for row in learnt["labels"].view(4, 3, -1))


@pytest.mark.parametrize("language", ["t5", "llama"])
def test_that_pass_gives_the_gradients_of_a_second_one_with_checkpoints(tiny, language):
    gradients = []
    for checkpoints in (False, True):
        objective, batch = setup(tiny[language], Mixing(alpha=0.5, samples=2, explore=SHORT), lengths)
        if checkpoints:
            objective.checkpoint_activations()
        learnt, _ = explore(objective.eval(), batch)
        assert ("reading" in learnt) != checkpoints
        objective.train()(**learnt).backward()
        gradients.append(
            {name: each.grad for name, each in objective.named_parameters() if each.requires_grad}
        )
    assert gradients[0]["model.query_tokens"].any()
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
