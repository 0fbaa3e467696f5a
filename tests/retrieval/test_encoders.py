import json

import pytest
import timm
import torch
import transformers as hf

from raycap.concepts.taggers.cnn import CnnTagger, TaggerObjective, load_backbone
from raycap.errors import InputError
from raycap.pretrained import resolve
from raycap.retrieval.encoders import load_encoder

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SHAPE | {"image_size": 32, "patch_size": 8}
CASES = {
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**VISION)), lambda model, x: model(x).pooler_output),
    "classifier": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)),
        lambda model, x: model.vit(x).last_hidden_state[:, 0],
    ),
    "resnet": (
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        lambda model, x: model(x).pooler_output.flatten(1),
    ),
    "clip": (
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=SHAPE, vision_config=VISION, projection_dim=8)),
        lambda model, x: model.visual_projection(model.vision_model(x).pooler_output),
    ),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_transformers_encoder_gives_its_own_embedding(case, tmp_path):
    build, embed = CASES[case]
    model, pixels = build().eval(), torch.randint(0, 256, (2, 32, 32, 3), dtype=torch.uint8)
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3])
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = embed(model, processor(list(pixels.numpy()), return_tensors="pt")["pixel_values"])
    assert torch.allclose(load_encoder(resolve(str(tmp_path))).eval()(pixels), expected, atol=1e-5)
    assert load_encoder(resolve(str(tmp_path)), "mean").eval()(pixels).shape == (2, 16)
    if case != "clip":
        parts = [
            load_encoder(resolve(str(tmp_path)), each).eval()(pixels) for each in ("model", "mean", "both")
        ]
        assert torch.allclose(
            torch.cat([each / each.norm(dim=1, keepdim=True) for each in parts[:2]], 1), parts[2]
        )


@pytest.mark.parametrize("case", CASES)
def test_a_transformers_encoder_trains_as_a_taggers_backbone(case, tmp_path):
    model, pixels = CASES[case][0]().eval(), torch.randint(0, 256, (2, 32, 32, 3), dtype=torch.uint8)
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3])
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    vision = getattr(model, "vision_model", model.base_model)
    states = vision(processor(list(pixels.numpy()), return_tensors="pt")["pixel_values"]).last_hidden_state
    tagger = CnnTagger(load_backbone(resolve(str(tmp_path))), 3).eval()
    patches = states.flatten(2).mT if case == "resnet" else states[:, 1:]
    assert torch.allclose(tagger.feature_map(pixels), patches, atol=1e-5)

    objective = TaggerObjective(tagger, freeze_norm=True)
    objective(**objective.collate(pixels.numpy(), [[0], [1, 2]])).backward()
    # DeepSpeed would wait for a gradient that never comes.
    assert all(each.requires_grad == (each.grad is not None) for each in tagger.parameters())
    assert sum(each.requires_grad for each in tagger.backbone.parameters()) > 10


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@torch.no_grad()
def test_a_timm_encoder_gives_its_own_embedding(name, tmp_path):
    model, pixels = timm.create_model(name).eval(), torch.randint(0, 256, (2, 160, 160, 3), dtype=torch.uint8)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    features = model.forward_features(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))
    source = resolve(str(tmp_path))
    assert torch.allclose(load_encoder(source).eval()(pixels), model.forward_head(features, True), atol=1e-5)
    mean = features[:, 1:].mean(1) if features.ndim == 3 else features.mean((2, 3))
    assert torch.allclose(load_encoder(source, "mean").eval()(pixels), mean, atol=1e-5)


@pytest.mark.parametrize("name", ["nobody/no-such-model", "./no-such-folder", "no_such_architecture"])
def test_a_missing_model_is_named(name):
    with pytest.raises(InputError, match=name):
        resolve(name)


@pytest.mark.parametrize(
    "vision", [{"layers": 1, "width": 64, "patch_size": 32}, {"timm_model_name": "test_vit"}]
)
@torch.no_grad()
def test_an_open_clip_encoder_gives_its_own_embedding(vision, tmp_path):
    import open_clip

    # The second is laid out as BiomedCLIP is: a timm tower with a linear projection.
    config = {
        "embed_dim": 8,
        "vision_cfg": vision | {"image_size": 160, "timm_pool": "", "timm_proj": "linear"},
        "text_cfg": {"layers": 1, "width": 16, "heads": 2, "vocab_size": 50},
    }
    statistics = {"mean": [0.5] * 3, "std": [0.25] * 3}
    (tmp_path / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": statistics})
    )
    with pytest.raises(InputError, match="no weights"):
        load_encoder(resolve(str(tmp_path)))
    model, pixels = (
        open_clip.CLIP(**config).eval(),
        torch.randint(0, 256, (2, 160, 160, 3), dtype=torch.uint8),
    )
    torch.save(model.state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    expected = model.encode_image((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    assert torch.allclose(load_encoder(resolve(str(tmp_path))).eval()(pixels), expected, atol=1e-5)
