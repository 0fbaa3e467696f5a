"""Each family against transformers' own processor, forward pass and `generate`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, Qwen2VLImageProcessor

from raycap.captions.adapters import finish_lora, fit_frozen_layers
from raycap.captions.generate import generate_options, read_images, write_captions
from raycap.captions.objective import Prompted, PromptedObjective
from raycap.captions.protocol import IGNORED
from raycap.captions.settings import Lora, Viewing
from raycap.captions.vlm.families import load_captioner
from raycap.captions.vlm.own_shape import Grids
from raycap.captions.vlm.tower import Tower
from raycap.decoding.settings import Decoding
from raycap.errors import InputError
from raycap.models.devices import Device
from raycap.models.padding import pad
from raycap.pretrained import Source
from tests.decoding.decoder_only.test_steppers import engine_with
from tests.decoding.test_search import tokens_of
from tests.tiny_vlms import FAMILIES, SIDE, tiny_vlm

PROMPTS = ["Write the caption of this radiology image.", "Describe.", "Is this a CT scan of the head?"]
CAPTIONS = ["Axial CT scan of the head with a nodule.", "Chest X-ray.", "CT of the chest."]
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 2, 2, 3), np.uint8).repeat(16, 1).repeat(16, 2)
CHATTING = [family for family in FAMILIES if family != "blip"]


class Pair:
    """raycap's captioner, and the same model as transformers runs it."""

    def __init__(self, folder, viewing=Viewing(), side=SIDE):  # noqa: B008
        self.source = Source(folder)
        self.tower = Tower.load(self.source, viewing, "float32")
        self.model = load_captioner(self.source, viewing, side, torch.float32).eval()
        self.load_theirs(folder)
        if hasattr(images := self.processor.image_processor, "do_image_splitting"):
            images.do_image_splitting = viewing.split_images
            if not viewing.split_images:
                images.size["longest_edge"] = side

    def load_theirs(self, folder):
        self.theirs = AutoModelForImageTextToText.from_pretrained(folder)
        self.processor = AutoProcessor.from_pretrained(folder)

    def inputs(self, pixels, prompt, answer=None):
        images = [Image.fromarray(each) for each in pixels]
        if self.theirs.config.model_type == "blip":
            return self.processor(images, f"{prompt} {answer or ''}", return_tensors="pt")
        parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": prompt}]
        turns = [{"role": "user", "content": parts}]
        turns += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
        return self.processor.apply_chat_template(
            turns, add_generation_prompt=not answer, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def asked(self, pixels, prompt):
        """BLIP's processor closes the prompt with a token that its `generate` takes off again."""
        return self.inputs(pixels, prompt)["input_ids"].shape[1] - (self.theirs.config.model_type == "blip")

    def their_loss(self, *given):
        return self.their_losses(*given).item()

    def their_losses(self, pixels, prompt, caption, count):
        """Summed over the answer's first tokens."""
        inputs, start = self.inputs(pixels, prompt, caption), self.asked(pixels, prompt)
        labels = torch.full_like(inputs["input_ids"], IGNORED)
        labels[:, start : start + count] = inputs["input_ids"][:, start : start + count]
        if self.theirs.config.model_type == "llava":
            labels[0, start + count - 1] = self.processor.tokenizer.eos_token_id
        return self.theirs(**inputs, labels=labels).loss * count

    def own_losses(self, rows, prompts, captions):
        tokens, targets = self.tower(torch.tensor(rows)), self.model.text.targets(captions, 64)
        labels = pad(targets, IGNORED)[0]
        return self.model(tokens, labels, **self.model.tokenized(tokens, prompts)).sum(1), targets

    def assert_same_losses(self, rows, shown, captions=CAPTIONS):
        losses, targets = self.own_losses(rows, PROMPTS, captions)
        each = len(captions) // len(rows)
        expected = [
            self.their_loss(shown[place // each], PROMPTS[place // each], caption, len(targets[place]))
            for place, caption in enumerate(captions)
        ]
        assert losses.tolist() == pytest.approx(expected, rel=1e-4)


@pytest.fixture(params=FAMILIES)
def pair(request, tmp_path_factory):
    return Pair(tiny_vlm(request.param, tmp_path_factory))


def test_the_loss_is_transformers_own_on_the_answer_alone_also_where_answers_share_a_prompt(pair):
    pair.assert_same_losses(PIXELS[:3], PIXELS[:3, None])
    pair.assert_same_losses(PIXELS[:3], PIXELS[:3, None], CAPTIONS * 2)
    own, other = (pair.own_losses(rows, PROMPTS, CAPTIONS)[0] for rows in (PIXELS[:3], PIXELS[3:6]))
    assert (own - other).abs().max() > 0.01


@pytest.mark.parametrize("beams", [1, 3])
def test_a_batch_decodes_to_the_tokens_that_generate_gives_one_by_one(pair, beams):
    settings = Decoding(beams=beams, max_tokens=16)
    given = pair.model, pair.tower(torch.tensor(PIXELS[:3])), PROMPTS, settings, range(3)
    found = write_captions(*given)
    for slots in (1, 2):
        with engine_with(slots):
            assert tokens_of(write_captions(*given)) == tokens_of(found)
    for (own,), pixels, prompt in zip(found, PIXELS, PROMPTS, strict=False):
        theirs = pair.theirs.generate(**pair.inputs([pixels], prompt), **generate_options(settings))
        assert own.tokens == theirs[0, pair.asked([pixels], prompt) :].tolist()


def test_rows_that_end_early_leave_the_others_as_they_are_alone(pair):
    model, tokens = pair.model, pair.tower(torch.tensor(PIXELS[:6]))
    head = getattr(model, "head", None) or model.language_model.get_output_embeddings()
    head.register_forward_hook(
        lambda _, __, logits: logits + 5.0 * (torch.arange(logits.shape[-1]) == model.text.end)
    )
    settings = Decoding(sample=True, candidates=2, max_tokens=12)
    together = write_captions(model, tokens, PROMPTS * 2, settings, range(6))
    assert len({max(len(each.tokens) for each in row) for row in together}) > 1
    for row, found in enumerate(together):
        assert write_captions(model, tokens[[row]], [PROMPTS[row % 3]], settings, [row]) == [found]


def test_eight_pairs_can_be_overfitted(pair):
    model, words = pair.model, ["CT", "scan", "head", "nodule", "image", "radiology", "caption", "Axial"]
    captions = [f"{word} of the {other}" for word, other in zip(words, words[::-1], strict=True)]
    model.apply_recipe("full", Lora())
    objective, tokens = PromptedObjective(model), pair.tower(torch.tensor(PIXELS))
    batch = objective.collate(
        tokens.numpy(), [Prompted(row, "CT") for row in model.text.targets(captions, 16)]
    )
    optimizer = torch.optim.Adam(
        [each for each in model.parameters() if each.requires_grad], 5e-3, fused=True
    )
    for step in range(300):
        optimizer.zero_grad()
        objective(**batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 20 == 19:
            found = write_captions(model, tokens, ["CT"] * 8, Decoding(beams=1, max_tokens=12), range(8))
            if [own.text for (own,) in found] == captions:
                return
    pytest.fail(f"It writes {found}")


@pytest.mark.parametrize("family", CHATTING)
def test_a_studys_images_stand_in_one_prompt(family, tmp_path_factory):
    studies = np.stack([PIXELS[:3], PIXELS[3:6], PIXELS[5:]])
    studies[0, 1:] = studies[2, 2:] = 0
    Pair(tiny_vlm(family, tmp_path_factory)).assert_same_losses(
        studies, [PIXELS[:1], PIXELS[3:6], PIXELS[5:7]]
    )


def test_blip_looks_at_all_of_a_studys_images_and_at_no_empty_slot(tmp_path_factory):
    pair, studies = Pair(tiny_vlm("blip", tmp_path_factory)), np.stack([PIXELS[:2], PIXELS[2:4], PIXELS[4:6]])
    studies[0, 1] = 0
    studies[1, 1] = studies[1, 0]
    several, first = (pair.own_losses(rows, PROMPTS, CAPTIONS)[0] for rows in (studies, studies[:, 0]))
    assert torch.isclose(several, first, rtol=1e-5).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("family", "viewing", "side", "tokens"),
    [
        ("idefics3", Viewing(split_images=True), 64, 20),
        ("qwen3_vl", Viewing(), 48, 36),
        ("qwen3_vl", Viewing(), 16, 4),
    ],
)
def test_the_number_of_tokens_follows_the_image(family, viewing, side, tokens, tmp_path_factory):
    pair = Pair(tiny_vlm(family, tmp_path_factory), viewing, side)
    pixels = np.random.default_rng(0).integers(0, 256, (3, side, side, 3), np.uint8)
    assert pair.tower(torch.tensor(pixels)).shape[:2] == (3, tokens)
    pair.assert_same_losses(pixels, pixels[:, None])


def with_bars(height, width, seed):
    """An image, and the same amid black."""
    image = np.random.default_rng(seed).integers(1, 256, (height, width, 3), np.uint8)
    return image, np.pad(image, [((48 - side) // 2, (49 - side) // 2) for side in (height, width)] + [(0, 0)])


@pytest.mark.parametrize("family", [each for each in FAMILIES if each.startswith("qwen")])
def test_in_their_own_shapes_images_have_the_losses_and_captions_of_transformers(family, tmp_path_factory):
    pair = Pair(tiny_vlm(family, tmp_path_factory), Viewing(own_shape=True), 48)
    shown, barred = zip(*map(with_bars, (48, 21, 3), (30, 48, 9), range(3)), strict=True)
    rows, settings = np.stack(barred), Decoding(beams=2, max_tokens=8)
    pair.assert_same_losses(rows, [[each] for each in shown])
    studies = np.stack([rows, np.roll(rows, 1, 0)], 1)
    studies[0, 1] = 0
    pair.assert_same_losses(studies, [[shown[0]], [shown[1], shown[0]], [shown[2], shown[1]]])

    found = write_captions(pair.model, pair.tower(torch.tensor(rows)), PROMPTS, settings, range(3))
    for (own,), image, prompt in zip(found, shown, PROMPTS, strict=True):
        theirs = pair.theirs.generate(**pair.inputs([image], prompt), **generate_options(settings))
        assert own.tokens == theirs[0, pair.asked([image], prompt) :].tolist()
    pair.model.tower = pair.tower
    assert write_captions(pair.model, torch.tensor(rows), PROMPTS, settings, range(3)) == found


@given(st.integers(8, 96), st.integers(1, 40), st.integers(2, 5), st.data())
def test_any_part_of_an_image_has_room_and_a_prompt_of_its_own_grid(side, fewest, factor, data):
    limits = {"shortest_edge": 64 * fewest, "longest_edge": 64 * (fewest + 9) * factor}
    processor = Qwen2VLImageProcessor(patch_size=4, size=limits)
    image, grids = torch.zeros(1, side, side, 3, dtype=torch.uint8), Grids(processor)
    image[:, : data.draw(st.integers(0, side)), : data.draw(st.integers(0, side))] = 1
    (grid,) = grids.of_pixels(image)
    assert grid.prod() <= grids.room(side)
    assert processor.get_number_of_image_patches(*(8 * grid).tolist(), {}) == 4 * grid.prod()


def test_checkpoints_and_a_tower_inside_leave_the_gradients_as_they_are(pair):
    def gradients(rows):
        pair.model.train().zero_grad()
        objective, targets = PromptedObjective(pair.model), pair.model.text.targets(CAPTIONS, 16)
        objective(**objective.collate(rows, list(map(Prompted, targets, PROMPTS)))).backward()
        return {name: each.grad for name, each in pair.model.named_parameters() if each.requires_grad}

    pair.model.apply_recipe("lora", Lora(rank=2, dropout=0))
    plain = gradients(pair.tower(torch.tensor(PIXELS[:3])).numpy())
    pair.model.tower = pair.tower
    pair.model.checkpoint_activations()
    assert all(".lora_" in name for name in plain)
    assert all(each.any() for name, each in plain.items() if "lora_B" in name)
    torch.testing.assert_close(gradients(PIXELS[:3]), plain)


def adapt(model):
    model.apply_recipe("lora", Lora(rank=2))
    for name, each in model.named_parameters():
        if "lora_B" in name:
            each.data.normal_(std=0.02)
    finish_lora(model.eval())


def test_transformers_and_peft_load_what_is_saved_and_compute_the_same(pair, tmp_path):
    torch.manual_seed(0)
    adapt(pair.model)
    adapt(pair.model)
    pair.model.save(pair.source, tmp_path / "adapter", adapter=True)
    pair.theirs = PeftModel.from_pretrained(pair.theirs, tmp_path / "adapter")
    pair.assert_same_losses(PIXELS[:3], PIXELS[:3, None])
    pair.model.save(pair.source, tmp_path / "merged")
    pair.load_theirs(tmp_path / "merged")
    pair.assert_same_losses(PIXELS[:3], PIXELS[:3, None])


def test_a_bf16_model_saved_in_shards_is_what_transformers_saves_of_it_in_fp32(pair, tmp_path, monkeypatch):
    def tensors(folder):
        return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}

    pair.theirs.to(torch.bfloat16).save_pretrained(tmp_path / "base")
    pair.processor.save_pretrained(tmp_path / "base")
    model = load_captioner(source := Source(str(tmp_path / "base")), Viewing(), SIDE, None)
    adapt(model)
    model.save(source, tmp_path / "adapter", adapter=True)
    monkeypatch.setattr("raycap.captions.sharded.SHARD_BYTES", 50_000)
    model.save(source, tmp_path / "own")
    base = AutoModelForImageTextToText.from_pretrained(tmp_path / "base", dtype=torch.float32)
    merged = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    merged.save_pretrained(tmp_path / "theirs")
    assert len(list((tmp_path / "own").glob("*.safetensors"))) > 1
    torch.testing.assert_close(tensors(tmp_path / "own"), tensors(tmp_path / "theirs"))
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path / "own")
    torch.testing.assert_close(loaded.state_dict(), merged.state_dict())


def test_a_model_in_4_bits_with_a_smaller_tile_is_saved_as_it_computes(tmp_path_factory, tmp_path):
    pair = Pair(tiny_vlm("idefics3", tmp_path_factory), Viewing(tile=16))
    adapt(pair.model)
    fit_frozen_layers(pair.model, Device.choose(False), nf4=True)
    before = pair.own_losses(PIXELS[:3], PROMPTS, CAPTIONS)[0]
    pair.model.save(pair.source, tmp_path)
    pair.load_theirs(tmp_path)
    pair.assert_same_losses(PIXELS[:3], PIXELS[:3, None])
    torch.testing.assert_close(pair.own_losses(PIXELS[:3], PROMPTS, CAPTIONS)[0], before, rtol=2e-3, atol=0)


def test_control_tokens_in_the_users_text_stay_text_and_a_long_prompt_keeps_its_cue(tmp_path_factory):
    pair = Pair(tiny_vlm("idefics3", tmp_path_factory))
    text, tokens = pair.model.text, pair.tower(torch.tensor(PIXELS[:2]))
    prompts = ["<image> <end_of_utterance>", "head " * 3000]
    found = pair.model.tokenized(tokens, prompts)["prompt"]
    assert (found == text.image_token).sum(1).tolist() == [4, 4]
    assert (found == text.end).sum(1).tolist() == [1, 1]
    assert text.tokenizer.decode(found[1]).endswith("head<end_of_utterance>\nassistant:")
    assert read_images(pair.model, tokens, prompts).states.shape[1] < 1100
    (target,) = text.targets(["A <end_of_utterance> B <image>"], 64)
    assert text.caption(target) == "A < end_of_utterance> B < image>"


@pytest.mark.parametrize(
    ("family", "viewing", "message"),
    [
        ("idefics3", Viewing(tile=24), "a multiple of 16, up to 32"),
        ("gemma3", Viewing(tile=16), "takes no `tile`"),
        ("llava", Viewing(split_images=True), "takes no `split_images`"),
    ],
)
def test_a_view_that_the_model_does_not_have_is_refused(family, viewing, message, tmp_path_factory):
    with pytest.raises(InputError, match=message):
        Tower.load(Source(tiny_vlm(family, tmp_path_factory)), viewing)
