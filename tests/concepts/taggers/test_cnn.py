import numpy as np
import pytest
import timm
import torch

from raycap.concepts.settings import Augment
from raycap.concepts.taggers.augment import augmented
from raycap.concepts.taggers.cnn import CnnTagger, GeM, TaggerObjective, load_backbone
from raycap.concepts.taggers.multilabel import Scorer
from raycap.models.devices import Device
from raycap.pretrained import resolve

CPU = Device.choose(gpu=False)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), dtype=np.uint8)


def test_gem_is_the_generalised_mean_of_each_channel():
    features, pool = torch.rand(2, 9, 3) * 50, GeM(3)
    pool.exponent.data = torch.tensor([1.0, 3.0, 500.0])
    expected = [
        features[..., 0].mean(1),
        features[..., 1].pow(3).mean(1).pow(1 / 3),
        features[..., 2].amax(1),
    ]
    assert torch.allclose(pool(features), torch.stack(expected, 1), rtol=5e-3)


@pytest.mark.parametrize("name", ["efficientnet_b0", "densenet121", "convnext_tiny", "test_vit"])
def test_each_backbone_trains_throughout_and_scores_alike_in_any_batch(name):
    torch.manual_seed(0)
    objective = TaggerObjective(CnnTagger(load_backbone(name), 4), freeze_norm=False).train()
    objective(**objective.collate(PIXELS, [[0], [1, 2], [], [3], [0, 3]])).backward()
    trained = [each for each in objective.parameters() if each.requires_grad]
    assert all(each.grad is not None for each in trained)
    assert len(trained) >= len(list(objective.parameters())) - 2

    model = objective.model.eval()
    with torch.no_grad():
        alone = torch.cat([model(torch.tensor(image[None])).sigmoid() for image in PIXELS])
    np.testing.assert_allclose(Scorer(model, CPU)(PIXELS), alone, atol=1e-5)


def test_the_compiled_tagger_gives_the_eager_scores_and_pads_no_batch():
    torch.manual_seed(0)
    model = CnnTagger(load_backbone("test_resnet"), 4)
    expected = Scorer(model, CPU)(PIXELS)
    scorer = Scorer(model, CPU, compiles=True)
    for _ in range(2):
        np.testing.assert_allclose(scorer(PIXELS), expected, atol=1e-4)
    assert scorer.compiled is not None and scorer.compiled_sizes == {len(PIXELS)}
    # After running out of memory the batch is halved, which helps only if it stays that small.
    sizes = []
    model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    np.testing.assert_allclose(scorer(PIXELS[:2]), expected[:2], atol=1e-4)
    assert sizes == [2]


def test_a_backbone_loads_from_a_folder(tmp_path):
    saved = timm.create_model("test_resnet")
    timm.models.save_for_hf(saved, tmp_path, safe_serialization=True)
    assert torch.equal(load_backbone(resolve(str(tmp_path))).conv1[0].weight, saved.conv1[0].weight)


def test_augmentation_changes_images_with_the_given_chance():
    torch.manual_seed(0)
    pixels = torch.tensor(PIXELS[:1, :16, :16]).expand(400, -1, -1, -1)
    flipped = augmented(pixels, Augment(flip=0.25))
    mirrored = (flipped - pixels.flip(2)).abs().amax((1, 2, 3)) < 0.01
    assert torch.allclose(flipped[~mirrored], pixels[~mirrored].float(), atol=0.01)
    assert mirrored.float().mean().item() == pytest.approx(0.25, abs=0.06)
    for change in ("rotate", "crop", "light", "contrast", "sharpen"):
        changed = (augmented(pixels, Augment(**{change: 0.5})) - pixels).abs().amax((1, 2, 3)) > 0.01
        assert changed.float().mean().item() == pytest.approx(0.5, abs=0.08)
