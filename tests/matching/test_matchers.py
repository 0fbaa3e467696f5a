import datetime

import pytest
import torch
import transformers as hf
from torch.nn.functional import normalize

from raycap.errors import InputError
from raycap.matching.models import load_matcher
from raycap.models.devices import Device
from raycap.pretrained import Source, resolve
from tests.matching import checkpoints

TEXTS = ["Axial CT of the chest.", "", "cyst " * 2000, "MRI", "..."]


@pytest.mark.parametrize("layout", ["clip", "siglip", "biomedclip", "medclip", "medimageinsight"])
@torch.no_grad()
def test_a_batch_gets_the_vectors_that_the_model_gives_each_text_alone(layout, tmp_path):
    torch.manual_seed(0)
    oracle = getattr(checkpoints, layout)(tmp_path)
    matcher = load_matcher(resolve(str(tmp_path)))
    pixels = torch.randint(0, 256, (2, matcher.size, matcher.size, 3), dtype=torch.uint8)
    images, texts = zip(*(oracle(pixels[: 1 if text else 2], text) for text in TEXTS), strict=True)
    assert torch.allclose(matcher.images(pixels), normalize(images[1]), atol=1e-4)
    exact = matcher.texts(TEXTS)
    assert torch.allclose(exact, normalize(torch.cat(texts)), atol=1e-5)
    assert matcher.texts([]).shape == (0, exact.shape[1])

    Device.choose(False, "bf16").serve(matcher)
    assert (matcher.texts(TEXTS) * exact).sum(1).min() > 0.98
    assert matcher.images(pixels[:, :20, :20]).norm(dim=1).tolist() == pytest.approx([1, 1], abs=1e-5)


def test_an_end_token_in_a_caption_does_not_end_it(tmp_path):
    checkpoints.clip(tmp_path)
    first, second = load_matcher(resolve(str(tmp_path))).texts(
        ["ct <|endoftext|> cyst", "ct <|endoftext|> rib"]
    )
    assert not torch.allclose(first, second, atol=1e-3)


def test_a_checkpoint_that_is_not_the_model_is_refused(tmp_path):
    checkpoints.medclip(tmp_path)
    file, source = tmp_path / "pytorch_model.bin", resolve(str(tmp_path))
    weights = torch.load(file)
    assert load_matcher(resolve(str(file))).size == 224
    for content, message in [
        (
            {name: each for name, each in weights.items() if "layer.3.output" not in name},
            "lacks these weights",
        ),
        ({"vision_model.model.conv1.weight": torch.zeros(1)}, "not MedCLIP's ViT checkpoint"),
        (weights | {"saved": datetime.date(2020, 1, 1)}, "holds more than weights"),
    ]:
        torch.save(content, file)
        with pytest.raises(InputError, match=message):
            load_matcher(source, "medclip")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        load_matcher(source)
    with pytest.raises(InputError, match="not MedImageInsight's folder"):
        load_matcher(source, "medimageinsight")


def test_a_model_with_one_tower_is_refused(tmp_path):
    hf.ViTModel(hf.ViTConfig(**checkpoints.VISION)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="does not match images with texts"):
        load_matcher(resolve(str(tmp_path)))


def test_a_cached_repository_without_a_config_is_pinned_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    cache, commit = tmp_path / "models--someone--MedImageInsights", "a" * 40
    (cache / "refs").mkdir(parents=True)
    (cache / "refs/main").write_text(commit)
    checkpoints.medimageinsight(cache / "snapshots" / commit)
    source = resolve("someone/MedImageInsights")
    assert (
        source == resolve(f"someone/MedImageInsights@{commit}") == Source("someone/MedImageInsights", commit)
    )
    assert load_matcher(source).size == 64


def test_a_place_without_a_checkpoint_is_no_model(tmp_path):
    (tmp_path / "notes.txt").write_text("")
    for place in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="checkpoint"):
            resolve(str(place))
    (tmp_path / "AlignScore-base.ckpt").write_text("")
    assert resolve(str(tmp_path)).is_folder
    assert resolve(str(tmp_path / "AlignScore-base.ckpt")).is_file
