"""`raycap caption`, against transformers' `generate`."""

import numpy as np
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from transformers import AutoModelForImageTextToText, AutoProcessor

import raycap
from raycap.errors import InputError
from tests.cli.test_commands import as_json
from tests.tiny_vlms import SIDE, tiny_vlm

PROMPT = "Describe this image."


def generated(folder, image, **options):
    processor, model = (
        AutoProcessor.from_pretrained(folder),
        AutoModelForImageTextToText.from_pretrained(folder),
    )
    content = [{"type": "image"}, {"type": "text", "text": PROMPT}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    with torch.no_grad():
        tokens = model.generate(**inputs, do_sample=False, **options)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(("family", "height", "beams"), [("llava", SIDE, 1), ("qwen3_vl", SIDE // 2, 2)])
def test_caption_writes_what_generate_does(direct, family, height, beams, tmp_path_factory, tmp_path):
    model, random = tiny_vlm(family, tmp_path_factory), np.random.default_rng(0)
    images = {key: Image.fromarray(random.integers(1, 256, (height, SIDE, 3), np.uint8)) for key in "ab"}
    (folder := tmp_path / "images").mkdir()
    for key, image in images.items():
        image.save(folder / f"{key}.png")
    flags = ["--model", model, "--prompt", PROMPT, "--max-tokens", 6, "--min-tokens", 6, "--beams", beams]
    sized = ["--set", f"pixels.size={SIDE}"] * family.startswith("qwen")
    outcome = as_json("caption", folder, *flags, *sized, "--out", tmp_path / "run")
    written = {
        row["ID"]: row["caption"].split() for row in parquet.read_table(outcome["predictions"]).to_pylist()
    }
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": beams}
    assert written == {key: generated(model, image, **options).split() for key, image in images.items()}


def test_a_misspelt_decoding_setting_is_refused(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'beams'"):
        raycap.caption(tmp_path, beems=2)
