"""Each model gives a study what it gives that study's images one by one, whatever slots are left empty."""

import numpy as np
import pytest
import timm
import torch

from raycap.captions.captioner import Captioner
from raycap.captions.instructblip.tower import Tower
from raycap.concepts.settings import Augment, SequenceShape
from raycap.concepts.taggers.augment import augmented
from raycap.concepts.taggers.cnn import CnnTagger
from raycap.concepts.taggers.multilabel import Scorer
from raycap.concepts.taggers.onnx_export import exported
from raycap.concepts.taggers.onnx_scorer import OnnxScorer
from raycap.concepts.taggers.sequence import SequenceTagger
from raycap.models.devices import Device
from raycap.models.views import pooled

COUNTS = (1, 3, 2)


@pytest.fixture
def studies():
    rows = np.random.default_rng(0).integers(0, 256, (3, 4, 32, 32, 3), np.uint8)
    for row, count in zip(rows, COUNTS, strict=True):
        row[count:] = 0
    return torch.tensor(rows)


def one_by_one(model, studies):
    return [model(row[:count]) for row, count in zip(studies, COUNTS, strict=True)]


@pytest.fixture
def tagger():
    torch.manual_seed(0)
    return CnnTagger(timm.create_model("test_resnet", num_classes=0), 5).eval()


@torch.no_grad()
def test_torch_and_onnx_give_the_highest_score_of_any_image(tagger, studies):
    wanted = torch.stack([each.amax(0) for each in one_by_one(tagger, studies)]).sigmoid()
    on_onnx = OnnxScorer(exported(tagger, 32))
    plain = Scorer(tagger, Device(torch.device("cpu"), torch.float32))
    for score in (on_onnx, plain, lambda rows: tagger(torch.tensor(rows)).sigmoid()):
        np.testing.assert_allclose(score(studies.numpy()), wanted, atol=1e-5)


def test_empty_slots_stay_out_of_batch_norm_and_of_augmentation(tagger, studies):
    shown = []
    tagger.backbone.bn1.register_forward_pre_hook(lambda _, inputs: shown.append(len(inputs[0])))
    changed = augmented(studies, Augment(rotate=1, light=1, contrast=1))
    tagger.train()(changed).sum().backward()
    assert shown == [sum(COUNTS)] and not torch.equal(changed, studies.float())
    assert all(each.grad.isfinite().all() for each in tagger.parameters() if each.grad is not None)


def test_the_mean_is_of_the_images_that_there_are_and_a_black_one_counts(studies):
    def brightness(images):
        return images.float().mean((1, 2)) + 1

    studies[0] = 0
    wanted = torch.stack([each.mean(0) for each in one_by_one(brightness, studies)])
    torch.testing.assert_close(pooled(brightness, studies, "mean"), wanted)


@torch.no_grad()
def test_the_sequence_tagger_pools_its_memory(studies):
    encoder = SequenceTagger(5, SequenceShape()).eval().encoder
    wanted = torch.stack([each.amax(0) for each in one_by_one(encoder, studies)])
    torch.testing.assert_close(encoder(studies), wanted)


@torch.no_grad()
def test_instructblip_attends_to_the_tokens_of_all_images_and_to_no_empty_slot(tiny, studies):
    tower = Tower.load(tiny["t5"], torch.float32, "float32")
    model = Captioner.load(tiny["t5"], torch.float32).eval()

    def prefix(tokens):
        return model.prefix(tokens, **model.text.prompts(["Describe this image."] * len(tokens)))[0]

    wanted = torch.cat([prefix(each.flatten(0, 1)[None]) for each in one_by_one(tower, studies)])
    torch.testing.assert_close(prefix(tower(studies)), wanted, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(wanted[1], prefix(tower(studies[1, :1]))[0], atol=1e-5, rtol=1e-4)
