"""The paths that only a GPU takes, against the CPU's. They need no Ray."""

import numpy as np
import pytest
import torch

from benchmarks.taggers import draw_taggers, tagger
from raycap.concepts.taggers.multilabel import Scorer
from raycap.models.decoding.generators import stepper_for
from raycap.models.decoding.search import search
from raycap.models.decoding.settings import Decoding
from raycap.models.decoding.t5_graphed import GraphedT5Stepper
from raycap.models.devices import Device
from tests.models.decoding.test_search import END, ours, prompts, random_t5, tokens_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_batches_that_are_all_sent_before_any_is_awaited_come_back_whole():
    device, batches = Device.choose(True), np.random.default_rng(0).integers(0, 256, (40, 2**22), np.uint8)
    arriving = [device.take(255 - device.put(each)) for each in batches]
    assert np.array_equal(np.concatenate(arriving), 255 - batches.ravel())


@pytest.mark.parametrize(("precision", "compiled", "tolerance"), [("fp32", None, 5e-3), ("bf16", 16, 5e-2)])
def test_the_tagger_gives_the_cpus_scores(tmp_path, precision, compiled, tolerance):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), np.uint8)
    (weights,) = draw_taggers(tmp_path, 1, pixels, "test_resnet")
    expected = Scorer(tagger(weights, "test_resnet"), Device.choose(False))(pixels)
    scorer = Scorer(tagger(weights, "test_resnet"), Device.choose(True, precision), compiled)
    np.testing.assert_allclose(scorer(pixels), expected, atol=tolerance)


@pytest.mark.parametrize(
    "decoding", [Decoding(max_tokens=20), Decoding(sample=True, candidates=2, max_tokens=20)]
)
def test_a_cuda_graph_writes_the_cpus_tokens(decoding):
    model, (embeds, mask) = random_t5(0, 64, True), prompts(6)
    expected = tokens_of(ours(model, embeds, mask, decoding))
    stepper = stepper_for(
        model.cuda(), {"inputs_embeds": embeds.cuda(), "attention_mask": mask.cuda()}, [END]
    )
    assert tokens_of(search(stepper, decoding, range(6))) == expected
    assert isinstance(stepper, GraphedT5Stepper)
    assert stepper.replay is not None
