"""raycap's split of InstructBLIP, against transformers' own forward pass and `generate`."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import InstructBlipForConditionalGeneration, InstructBlipProcessor

from raycap.captions.captioner import Captioner
from raycap.captions.generate import generate_options, write_captions
from raycap.captions.instructblip.text import Text
from raycap.captions.instructblip.tower import Tower
from raycap.captions.objective import CaptionObjective
from raycap.captions.protocol import IGNORED
from raycap.decoding.settings import Decoding
from raycap.errors import InputError
from raycap.models.padding import pad
from raycap.pretrained import Source

LANGUAGES = pytest.mark.parametrize("language", ["t5", "llama"])
PROMPTS = ["Describe.", "Describe this image, briefly or in full.", "Describe this image."]
CAPTIONS = ["Axial CT scan.", "Ultrasound view of the head with no focal lesion.", "MRI of the chest."]
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), dtype=np.uint8)


def load(source, token_type="float32"):
    return Captioner.load(source, torch.float32).eval(), Tower.load(source, torch.float32, token_type)


def official(source, row):
    inputs = InstructBlipProcessor.from_pretrained(source.name)(
        PIXELS[row], PROMPTS[row], return_tensors="pt"
    )
    return InstructBlipForConditionalGeneration.from_pretrained(source.name).eval(), inputs


@LANGUAGES
@torch.no_grad()
def test_stored_tokens_give_the_loss_that_transformers_gets_from_pixels(tiny, language):
    model, tower = load(tiny[language])
    targets = model.text.targets(CAPTIONS, 128)
    losses = model(tower(torch.tensor(PIXELS[:3])), pad(targets, IGNORED)[0], **model.text.prompts(PROMPTS))
    for row, target in enumerate(targets):
        reference, inputs = official(tiny[language], row)
        labels = torch.tensor([target])
        if language == "llama":
            prompt = inputs["input_ids"]
            inputs["input_ids"] = torch.cat([prompt, labels], 1)
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            labels = torch.cat([torch.full_like(prompt, IGNORED), labels], 1)
        assert losses[row].sum().item() / len(target) == pytest.approx(
            reference(**inputs, labels=labels).loss.item(), rel=1e-5
        )


@torch.no_grad()
def test_recomputed_tokens_give_exactly_the_loss_of_stored_ones(tiny):
    model, tower = load(tiny["t5"], "float16")
    targets = model.text.targets(CAPTIONS, 128)
    stored = CaptionObjective(model, PROMPTS[0])
    recomputing = CaptionObjective(Captioner.load(tiny["t5"], torch.float32, tower).eval(), PROMPTS[0])
    tokens = tower(torch.tensor(PIXELS[:3])).numpy()
    assert tokens.dtype == np.float16
    assert stored(**stored.collate(tokens, targets)) == recomputing(
        **recomputing.collate(PIXELS[:3], targets)
    )


@LANGUAGES
def test_a_batch_of_unequal_prompts_equals_transformers_one_by_one(tiny, language):
    model, tower = load(tiny[language])
    decoding = Decoding(beams=3, min_tokens=3, max_tokens=10)
    together = write_captions(model, tower(torch.tensor(PIXELS[:3])), PROMPTS, decoding, range(3))
    for row, (caption,) in enumerate(together):
        reference, inputs = official(tiny[language], row)
        output = reference.generate(**inputs, **generate_options(decoding))[0].tolist()
        assert caption.tokens == output[1 if language == "t5" else inputs["input_ids"].shape[1] :]


@LANGUAGES
def test_a_users_function_sees_whole_candidates_and_chooses_the_beams(tiny, language):
    model, tower = load(tiny[language])
    given = model, tower(torch.tensor(PIXELS[:3])), PROMPTS, Decoding(min_tokens=6, max_tokens=6), range(3)

    def written(rescore):
        return [row[0].tokens for row in write_captions(*given, rescore=rescore)]

    plain, seen = written(None), []
    assert written(lambda candidates: seen.append(candidates) or candidates.scores + 1) == plain
    assert [each.tokens.shape for each in seen] == [(3, 6, length) for length in range(1, 7)]
    assert seen[-1].tokens[:, 0].tolist() == plain
    first = torch.tensor(plain)[:, :1]
    guided = written(lambda each: each.scores - 100 * (each.tokens[..., 0] == first[each.rows]))
    assert all(own[0] != other[0] for own, other in zip(guided, plain, strict=True))


@LANGUAGES
def test_samples_do_not_depend_on_the_batch(tiny, language):
    model, tower = load(tiny[language])
    tokens, decoding = (
        tower(torch.tensor(PIXELS[:3])),
        Decoding(sample=True, candidates=2, temperature=5, max_tokens=6),
    )
    together = write_captions(model, tokens, PROMPTS, decoding, [7, 8, 9])
    assert together[1] == write_captions(model, tokens[1:2], PROMPTS[1:2], decoding, [8])[0]
    assert together[1][0] != together[1][1]


@LANGUAGES
def test_eight_pairs_are_learnt_exactly_despite_a_config_with_wrong_ids(tiny, language, tmp_path):
    shutil.copytree(tiny[language].name, tmp_path, dirs_exist_ok=True)
    if language == "llama":
        # As in the published Vicuna checkpoints, the config's ids are not the tokenizer's.
        config = json.loads((tmp_path / "config.json").read_text())
        config["text_config"] |= {"pad_token_id": -1, "eos_token_id": 3}
        (tmp_path / "config.json").write_text(json.dumps(config))
    model, tower = load(Source(str(tmp_path)))
    endings = [".", " with no focal lesion.", " showing a bright solid nodule on the left.", " on the right."]
    captions = [
        f"{kind} of the head{ending}" for kind in ("Axial CT scan", "Ultrasound view") for ending in endings
    ]
    tokens = tower(torch.tensor(PIXELS // np.arange(1, 9, dtype=np.uint8)[:, None, None, None] + PIXELS % 7))
    tokens = tokens + torch.randn(8, 1, 32, generator=torch.Generator().manual_seed(0))
    objective = CaptionObjective(model, PROMPTS[0])
    batch = objective.collate(tokens.numpy(), model.text.targets(captions, 128))
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(250):
        optimizer.zero_grad()
        objective(**batch).backward()
        optimizer.step()
    written = write_captions(model, tokens, PROMPTS[:1] * 8, Decoding(max_tokens=30), range(8))
    assert [row[0].text for row in written] == captions


def test_a_long_prompt_is_cut_for_each_tokenizer_apart(tiny):
    model, tower = load(tiny["t5"])
    prompt = " ".join(["chest"] * 600)
    encoded = model.text.prompts([prompt])
    assert (encoded["qformer_prompt"].shape[1], encoded["prompt"].shape[1]) == (512, 601)
    (row,) = write_captions(
        model, tower(torch.tensor(PIXELS[:1])), [prompt], Decoding(min_tokens=2, max_tokens=2), [0]
    )
    assert len(row[0].tokens) == 2


def test_a_tokenizer_larger_than_its_table_is_refused(tiny):
    reference, _ = official(tiny["t5"], 0)
    processor = InstructBlipProcessor.from_pretrained(tiny["t5"].name)
    reference.config.qformer_config.vocab_size = 20
    with pytest.raises(InputError, match=r"Q-Former's tokenizer.*20 rows"):
        Text(processor.tokenizer, processor.qformer_tokenizer, reference.config)


def test_names_of_special_tokens_in_a_caption_stay_text(tiny):
    text = load(tiny["t5"])[0].text
    (target,) = text.targets(["chest </s> <image> <pad> head"], 128)
    assert target.index(text.end) == len(target) - 1
    assert not {text.tokenizer.convert_tokens_to_ids(name) for name in ("<image>", "<pad>")} & set(target)


def test_a_caption_that_is_cut_has_no_end_token(tiny):
    text = load(tiny["t5"])[0].text
    short, long = text.targets(["chest", "chest " * 50], 10)
    assert (short[-1], len(long), text.end in long) == (text.end, 10, False)
