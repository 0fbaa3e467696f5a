import numpy as np
import pytest
import torch
from timm.loss import AsymmetricLossMultiLabel
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from raycap.steps.concepts.train_probe import TrainProbe

TARGETS = [[0], [0, 1], [0, 2], [0], [0, 1], []]
PRESENT = torch.tensor([[float(concept in row) for concept in range(4)] for row in TARGETS])
LOGITS = torch.tensor(np.random.default_rng(0).normal(-1, 3, PRESENT.shape), dtype=torch.float32)


def loss_of(**settings):
    step = TrainProbe(use="train_probe", embeddings="vectors", **settings)
    return step.loss_function({"vocabulary": list("abcd")}, TARGETS)


@pytest.mark.parametrize(
    ("settings", "oracle"),
    [
        ({"loss": "focal"}, lambda *pair: sigmoid_focal_loss(*pair, alpha=-1, gamma=2, reduction="sum")),
        ({"loss": "asymmetric"}, lambda *pair: 6 * AsymmetricLossMultiLabel(4, 0, 0.05)(*pair)),
        (
            {"loss": "asymmetric", "focus": {"present": 1, "absent": 2, "margin": 0}},
            lambda *pair: 6 * AsymmetricLossMultiLabel(2, 1, 0)(*pair),
        ),
        (
            {"positive_weight": 4},
            lambda *pair: functional.binary_cross_entropy_with_logits(
                *pair, pos_weight=torch.tensor([1, 2, 4, 4]), reduction="sum"
            ),
        ),
    ],
    ids=["focal", "asymmetric", "no margin", "weights"],
)
def test_a_loss_and_its_gradient_equal_a_librarys(settings, oracle):
    logits = LOGITS.clone().requires_grad_()
    ours, theirs = loss_of(**settings)(logits, PRESENT, None), oracle(logits, PRESENT)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (ours, theirs)))


@pytest.mark.parametrize("loss", ["focal", "asymmetric"])
def test_a_sure_model_has_a_finite_gradient_and_a_masked_concept_has_none(loss):
    logits, counted = (LOGITS * 1e3).requires_grad_(), torch.tensor([1.0, 1, 1, 0]).expand(6, 4)
    loss_of(loss=loss, focus={"focal": 0.5, "present": 0.5, "absent": 0.5})(
        logits, PRESENT, counted
    ).backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[:, :3].any()
    assert not logits.grad[:, 3].any()
