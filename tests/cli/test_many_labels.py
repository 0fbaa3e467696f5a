"""A corpus may have 100,000 labels, and a machine too little memory for them."""

from unittest import mock

import pytest
import yaml

from raycap.engine.cluster.runtime import Runtime
from tests.cli.test_commands import as_json, invoke
from tests.corpus.saving import png, saved, table
from tests.corpus.test_patients import JOB

CPU_ALLOCATOR = "[enforce fail] DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"


@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("raycap.steps.scoring.score.score_columns", MemoryError()),
        ("raycap.steps.concepts.knn.neighbour_scores", MemoryError()),
        ("raycap.steps.concepts.knn.neighbour_scores", RuntimeError(CPU_ALLOCATOR)),
    ],
)
def test_running_out_of_memory_is_told_in_words(tmp_path, where, error):
    labels = table(("ID", "Labels"), ((f"i{n}", f"label {n % 3}") for n in range(40)))
    data = saved(tmp_path / "data", {f"i{n}.png": png(n) for n in range(40)} | {"all.csv": labels})
    (job := tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB))
    # Another test may have left Ray up, whose workers would not see the patch.
    here = mock.patch.multiple(Runtime, is_alone=True, is_own_machine=True, may_work_here=True, has_ray=False)
    with here, mock.patch(where, side_effect=error):
        failed = invoke("run", job, "--data", data, "--out", tmp_path / "run")
    assert failed.exit_code == 1 and "ran out of memory" in failed.output.lower()
    assert "Traceback" not in failed.output


def test_labels_that_each_image_has_to_itself_are_scored(tmp_path):
    for name, found in (("gold", 5), ("pred", 2)):
        rows = ((f"i{n}", "|".join(f"label {n}.{k}" for k in range(found))) for n in range(2000))
        saved(tmp_path, {f"{name}.csv": table(("ID", "Labels"), rows)})
    scores = as_json("score", "--gold", tmp_path / "gold.csv", "--pred", tmp_path / "pred.csv")
    assert (scores["macro_f1"], scores["micro_f1"]) == pytest.approx((2 / 5, 4 / 7))
