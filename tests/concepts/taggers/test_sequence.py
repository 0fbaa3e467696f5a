from itertools import permutations

import numpy as np
import pytest
import torch
from torch.nn import functional

from raycap.concepts.settings import Augment, SequenceLoss, SequenceShape
from raycap.concepts.taggers.sequence import END, PAD, SPECIAL, START, SequenceTagger, write_concepts
from raycap.concepts.taggers.sequence_loss import SequenceObjective

PIXELS = (
    np.random.default_rng(0).integers(0, 256, (4, 40, 40, 3)) // np.array([1, 2, 4, 8])[:, None, None, None]
)
PIXELS = PIXELS.astype(np.uint8)
TARGETS = [[2], [0, 3, 1, 2], [], [1, 0]]


def tagger(seed=0, concepts=4):
    torch.manual_seed(seed)
    return SequenceTagger(concepts, SequenceShape(dropout=0))


def test_at_the_papers_size_it_is_under_a_megabyte_with_four_memory_tokens():
    model = tagger(concepts=2479).eval()
    assert model.head.out_features == 2483
    assert 4 * sum(each.numel() for each in model.parameters()) < 2**20
    assert model.encoder(torch.zeros((1, 512, 512, 3), dtype=torch.uint8)).shape == (1, 4, 16)


@pytest.mark.parametrize("fewest", range(4))
@torch.no_grad()
def test_a_wide_beam_finds_the_likeliest_sequence_without_repeats(fewest):
    model = tagger(seed=fewest).eval()
    model.head.weight *= 6
    found = write_concepts(model, torch.tensor(PIXELS), beams=64, fewest=fewest)
    for pixels, written in zip(torch.tensor(PIXELS), found, strict=True):

        def likelihood(concepts, pixels=pixels):
            tokens = torch.tensor([START, *(concept + SPECIAL for concept in concepts), END])
            logits = model(pixels[None], tokens[None, :-1])[0]
            logits[:, [PAD, START, 3]] = -torch.inf
            return -functional.cross_entropy(logits, tokens[1:], reduction="sum")

        assert tuple(written) == max(
            (each for size in range(fewest, 5) for each in permutations(range(4), size)), key=likelihood
        )


@pytest.mark.parametrize("loss", [{}, {"focal": 2}, {"smoothing": 0.2}, {"mask_below": 3}])
@torch.no_grad()
def test_each_loss_is_its_formula_over_real_tokens_only(loss):
    objective = SequenceObjective(tagger(), SequenceLoss(**loss), Augment()).eval()
    expected = 0
    for pixels, target in zip(torch.tensor(PIXELS), TARGETS, strict=True):
        gap = [PAD] * (3 - len(target)) if "mask_below" in loss else []
        tokens = [START, *(concept + SPECIAL for concept in target), *gap, END]
        steps = objective.model(pixels[None], torch.tensor([tokens[:-1]]))[0].log_softmax(-1)
        for logs, token in zip(steps, tokens[1:], strict=True):
            smoothing = loss.get("smoothing", 0)
            plain = -(1 - smoothing) * logs[token] - smoothing * logs.mean()
            expected += (token != PAD) * plain * (1 - logs[token].exp()) ** loss.get("focal", 0)
    assert objective(**objective.collate(PIXELS, TARGETS)).item() == pytest.approx(expected.item(), rel=1e-5)
    assert [objective.weight(target) for target in TARGETS] == [2, 5, 1, 3]


@pytest.mark.parametrize("mask_below", [0, 3])
def test_it_learns_sequences_in_order_and_the_masked_loss_lengthens_short_ones(mask_below):
    objective = SequenceObjective(tagger(), SequenceLoss(mask_below=mask_below), Augment())
    targets = [[2], [2, 3, 1], [0], [0, 3, 1]] if mask_below else TARGETS
    batch, optimizer = objective.collate(PIXELS, targets), torch.optim.Adam(objective.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        objective(**batch).backward()
        optimizer.step()
    written = write_concepts(objective.model.eval(), torch.tensor(PIXELS), beams=3)
    assert [len(each) for each in written] == [3] * 4 if mask_below else written == targets


def test_projected_vectors_are_unit_and_keep_near_concepts_near():
    model, rng = tagger(), np.random.default_rng(0)
    first, untouched = rng.standard_normal(500), model.tokens.weight[SPECIAL + 3].clone()
    model.start_from_vectors({0: first, 1: 5 * first + rng.standard_normal(500), 2: -first}, seed=0)
    rows = model.tokens.weight[SPECIAL:].detach()
    assert (rows[:3] @ rows[0]).tolist() == pytest.approx([1, 1, -1], abs=0.06)
    assert torch.equal(rows[3], untouched)
