from io import BytesIO

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from raycap.captions.captioner import Captioner
from raycap.concepts.taggers.cnn import CnnTagger
from raycap.corpus.images.decode import decode
from raycap.explain.cam import activations
from raycap.explain.frames import frame_of, picture_of, size_of
from raycap.explain.heat import SIDE, region_of, smoothed, unpacked
from raycap.explain.qformer import attributions, with_lead_in
from raycap.explain.regions import WHOLE, regions_in, stored
from raycap.explain.terms import Term

CYST = Term("cyst", None, "C5")
SWIN = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {}),
        ("test_efficientnet", {}),
        ("test_convnext", {}),
        ("test_vit", {}),
        ("swin_tiny_patch4_window7_224", SWIN),
    ],
)
def test_the_last_grid_shares_out_the_logit_and_the_batch_does_not_matter(name, options):
    torch.manual_seed(0)
    model = CnnTagger(timm.create_model(name, num_classes=0, **options), 4).eval().requires_grad_(False)
    pixels, concepts = torch.randint(0, 256, (3, 64, 64, 3), dtype=torch.uint8), [[2, 0], [], [3]]
    found, logits = activations(model, pixels, concepts), model(pixels)
    assert [len(row) for row in found] == [2, 0, 1]
    for row, own in enumerate(concepts):
        for concept, each in zip(own, found[row], strict=True):
            assert each.probability == pytest.approx(logits[row, concept].sigmoid().item(), abs=1e-5)
            assert each.grids[-1].sum() == pytest.approx(
                float(logits[row, concept] - model.head.bias[concept]), abs=1e-3
            )
            assert len(each.grids) > 2 and all(grid.shape[0] == grid.shape[1] for grid in each.grids)
    heat, alone = found[2][0].heat(), activations(model, pixels[2:], [[3]])[0][0].heat()
    assert np.allclose(heat, alone, atol=1e-2 * heat.max())


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_efficientnet", {}), ("test_efficientnet", {"pad_type": "same"}), ("test_convnext", {})],
)
def test_a_cell_is_placed_at_the_centre_of_what_it_sees(name, options):
    model = CnnTagger(timm.create_model(name, num_classes=0, **options), 1).eval()
    shift = activations(model, torch.zeros((1, 256, 256, 3), dtype=torch.uint8), [[0]])[0][0].shifts[-1]

    def centre(side):
        """Of the last map's cell (4, 4), through the same convolutions with even weights and nothing else."""
        image = signal = torch.zeros(1, 1, side, side, requires_grad=True)
        for layer in model.backbone.modules():
            if isinstance(layer, torch.nn.Conv2d) and layer.stride[0] > 1:
                layer.weight, layer.bias = torch.nn.Parameter(torch.ones(1, 1, *layer.kernel_size)), None
                layer.groups = 1
                signal = layer(signal)
        seen = torch.autograd.grad(signal[0, 0, 4, 4], image)[0][0, 0].sum(0)
        return float((seen * (torch.arange(side) + 0.5)).sum() / seen.sum()) / side

    assert 4.5 / 8 + shift == pytest.approx(centre(256), abs=1e-5)


@pytest.mark.parametrize("language", ["t5", "llama"])
@torch.no_grad()
def test_hiding_a_window_is_masking_it_in_the_qformer(language, tiny):
    torch.manual_seed(0)
    model, tokens = Captioner.load(tiny[language], torch.float32).eval(), torch.randn(3, 65, 32)
    captions = ["Axial CT scan of the chest showing a bright solid nodule on the left.", "A cyst.", ""]
    found = attributions(model, tokens, ["Describe this image"] * len(captions), captions)
    prompt, forward = model.text.prompts(["Describe this image"]), model.qformer.forward

    def losses(row, mask):
        model.qformer.forward = lambda **inputs: forward(**inputs | {"encoder_attention_mask": mask[None]})
        return model(tokens[row : row + 1], torch.tensor(model.text.targets([captions[row]], 99)), **prompt)[
            0, :-1
        ]

    assert found[0].windows.shape == (49, 8, 8) and found[0].windows.any(0).all()
    for row, window, (top, left) in ((0, 9, (1, 2)), (1, 48, (6, 6))):
        grid = torch.ones(8, 8, dtype=torch.long)
        grid[top : top + 2, left : left + 2] = 0
        rises = losses(row, functional.pad(grid.flatten(), (1, 0), value=1)) - losses(
            row, torch.ones(65).long()
        )
        assert rises.abs().max() > 1e-3
        assert np.allclose(found[row].rises[window], rises, atol=1e-4)

    at = captions[0].index("nodule")
    assert captions[0][slice(*with_lead_in(captions[0], (at, at + 6)))] == "bright solid nodule"
    assert with_lead_in("A rib. Left cyst", (12, 16)) == (7, 16)
    # Only "nodule", the eleventh token, depends on the window whose corner is at row 1 and column 5.
    planted = np.zeros_like(found[0].rises)
    planted[12, 10] = np.log(4)
    heat, confidence = found[0]._replace(rises=planted).of((at, at + 6))
    assert region_of(CYST, heat, WHOLE, "qformer", confidence, 0.5).peak == pytest.approx(
        (6 / 8, 2 / 8), abs=0.04
    )
    assert confidence == pytest.approx(0.75)
    assert found[0]._replace(rises=planted).of((0, at - 1))[1] == 0


@pytest.mark.parametrize("fit", ["stretch", "pad", "shrink"])
@pytest.mark.parametrize(("size", "turn"), [((300, 150), 1), ((90, 200), 1), ((100, 60), 6)])
def test_a_box_is_in_shares_of_the_original_however_it_was_decoded(fit, size, turn):
    image, content = Image.new("L", size), BytesIO()
    image.paste(
        255, tuple(round(edge * side) for edge, side in zip((0.6, 0.1, 0.9, 0.5), size * 2, strict=True))
    )
    image.getexif()[0x0112] = turn
    image.save(content, "PNG", exif=image.getexif())
    upright, content = ImageOps.exif_transpose(image), content.getvalue()
    heat = smoothed(decode(content, 128, fit)[..., 0].astype(float))
    region = region_of(CYST, heat, frame_of(size_of(content), 128, fit), "cam", 0.9, 0.5)
    assert region.box == pytest.approx(np.divide(upright.getbbox(), upright.size * 2), abs=0.03)
    assert upright.getpixel(tuple(np.multiply(region.peak, upright.size).astype(int).tolist())) == 255
    assert not region.uncertain and regions_in(stored([region])) == [region]
    assert np.asarray(unpacked(region.heat))[int(region.peak[1] * SIDE), int(region.peak[0] * SIDE)] == 255
    picture, original = picture_of(content, 100)
    assert original == upright.size and picture.size == tuple(
        round(100 * side / max(size)) for side in original
    )


def test_a_box_is_uncertain_when_its_model_is_unsure_or_its_map_is_scattered_or_blank():
    one, many = np.zeros((16, 16)), np.zeros((16, 16))
    one[2, 2] = 1
    many[2::5, 2::5] = 0.9
    cases = [(one, 0.6), (one, 0.4), (np.maximum(one, many), 0.9), (-one, 0.9)]
    regions = [region_of(CYST, smoothed(cells), WHOLE, "cam", confidence, 0.5) for cells, confidence in cases]
    assert [region.uncertain for region in regions] == [False, True, True, True]
    assert max(regions[2].box) < 0.3
    assert (regions[3].box, regions[3].peak) == (WHOLE, None)


def test_a_region_stored_without_the_later_fields_still_opens():
    (region,) = regions_in(['{"term": "CT", "box": [0, 0, 1, 1], "modality": true}'])
    assert region.modality and region.heat is None
