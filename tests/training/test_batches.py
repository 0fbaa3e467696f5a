from types import SimpleNamespace

import pytest

from raycap.training.batches import cut, epoch_order, shares
from raycap.training.objective import Examples


@pytest.mark.parametrize(("rows", "size", "passes"), [(101, 16, 1), (100, 33, 3), (101, 1, 2)])
def test_ranks_make_the_same_passes_and_learn_each_row_once(rows, size, passes):
    objective = SimpleNamespace(weight=lambda target: target % 7 + 1, collate=lambda inputs, targets: targets)
    examples, steps = Examples(list(range(rows)), list), cut(epoch_order(rows, 0, 0), size)
    ranks = [list(shares(objective, examples, steps, passes, rank, 2)) for rank in range(2)]
    for own in ranks:
        assert [len(share.passes) for share in own] == [passes] * -(-rows // size)
    batches = [batch for own in ranks for share in own for batch, counts in share.passes if counts]
    assert sorted(row for batch in batches for row in batch) == list(range(rows))
