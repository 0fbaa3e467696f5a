import numpy as np
import torch

from raycap.concepts.taggers.cnn import CnnTagger, load_backbone
from raycap.concepts.taggers.specialise import AlternatingObjective, grow_head

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), dtype=np.uint8)


@torch.no_grad()
def test_a_grown_head_keeps_each_known_concepts_logit():
    model = CnnTagger(load_backbone("test_resnet"), 2).eval()
    before = model(torch.tensor(PIXELS))
    grow_head(model, ["C2", "C4"], ["C1", "C2", "C3", "C4"], [[0], [0, 2]])
    after = model(torch.tensor(PIXELS))
    assert after.shape == (2, 4)
    assert torch.allclose(after[:, [1, 3]], before, atol=1e-6)


def test_each_subset_teaches_only_the_labels_that_occur_in_it():
    targets = [[0, 1], [2, 3], [0, 3], [2]]
    objective = AlternatingObjective(CnnTagger(load_backbone("test_resnet"), 5), 0, targets, freeze_norm=True)
    assert objective.arrange([2, 3, 0, 1], targets) == [3, 1, 2, 0]
    for rows, taught in (([0, 2], [0, 1, 3]), ([1, 3], [2, 3])):
        objective.zero_grad()
        objective(**objective.collate(PIXELS, [targets[row] for row in rows])).backward()
        assert objective.model.head.bias.grad.nonzero().flatten().tolist() == taught


def test_turns_spread_the_modality_over_the_epoch_and_a_common_concept_is_never_masked():
    targets = [[0, 1], [0], [2], [2], [2, 3], [2]]
    objective = AlternatingObjective(
        CnnTagger(load_backbone("test_resnet"), 4), 0, targets, 2, 2, freeze_norm=True
    )
    assert objective.arrange(list(range(6)), targets) == [2, 4, 0, 3, 5, 1]
    assert objective.collate(PIXELS, [[0], [2]])["counted"].tolist() == [[1, 1, 1, 0], [1, 0, 1, 1]]
