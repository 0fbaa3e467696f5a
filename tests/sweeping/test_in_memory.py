"""Sweeps in memory, against ordinary runs of the same configurations."""

import json
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raycap
from raycap.concepts.cells import Cells
from raycap.concepts.thresholds import f1_curve, mean_f1
from raycap.engine.cluster.runtime import Runtime
from raycap.errors import InputError
from raycap.job.spec.schema import Sweep
from raycap.metrics.concept_f1 import SECONDARY_CONCEPTS
from raycap.sweeping import searcher
from raycap.sweeping.in_memory.layers import Layers
from raycap.sweeping.space import configurations
from tests.corpus.reading import read_concepts
from tests.sweeping.test_sweep import table

pytestmark = pytest.mark.usefixtures("direct")


def ensemble(folder, concepts):
    """Two members, whose scores are coarse so that many are equal."""
    rng, ids = np.random.default_rng(0), np.array([f"image{row}" for row in range(14)])
    cuis = np.array(sorted([*SECONDARY_CONCEPTS, *(f"C{n:07}" for n in range(20, 4000 * concepts, 4000))]))
    gold = rng.random((len(ids), len(cuis))) < 0.2
    (folder / "data").mkdir()
    rows = "".join(f"{key},{';'.join(cuis[row])}\n" for key, row in zip(ids, gold, strict=True))
    for name in ("valid_concepts.csv", "valid_concepts_manual.csv"):
        (folder / "data" / name).write_text("ID,CUIs\n" + rows)
    steps = {}
    for name in "ab":
        scores = (0.2 * gold + 0.8 * rng.random(gold.shape)).round(1).astype(np.float32)
        np.savez(folder / f"{name}.npz", ids=ids, cuis=cuis, scores=scores)
        steps[name] = {"use": "import_scores", "files": [str(folder / f"{name}.npz")]}
        steps[f"cut_{name}"] = {"use": "threshold", "scores": name, "value": 0.5}
    steps["final"] = {"use": "vote", "of": ["cut_a", "cut_b"], "level": 1}
    return {"data": str(folder / "data"), "shard_size": 8, "steps": steps}


@pytest.mark.parametrize(
    ("concepts", "aim"), [(200, "final.f1"), (200, "cut_a.f1_secondary"), (30, "final.f1_secondary")]
)
def test_scores_equal_those_of_runs_below_and_above_the_limit_of_concepts(tmp_path, concepts, aim):
    job, (step, metric) = ensemble(tmp_path, concepts), aim.split(".")
    space = {"cut_a.value": [0.2, 0.7]} | ({"final.weights.cut_b": [0.5, 2]} if step == "final" else {})
    out = tmp_path / "run"
    assert raycap.sweep(job | {"sweep": {"space": space, "maximize": aim}}, out=out)["sweep"]["in_memory"]
    for row in table(out):
        run = raycap.run(job, out=out, overrides={path: row[path] for path in space})
        assert run["metrics"]["steps"][step]["valid"][metric] == pytest.approx(row["score"], abs=1e-12)


@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
def test_forks_find_the_scores_and_failures_of_one_process(tmp_path, monkeypatch):
    space = {"final.level": [1, 2, 3], "cut_a.value": [0.3, 0.5, 0.7], "cut_b.value": [0.4, 0.6]}
    job = ensemble(tmp_path, 30) | {"sweep": {"space": space, "maximize": "final.f1"}}
    raycap.sweep(job, out=tmp_path / "alone")
    monkeypatch.setattr(Runtime, "is_alone", True)
    monkeypatch.setattr(searcher, "FORKS_REPAY_SECONDS", -1)
    monkeypatch.setattr(searcher.local, "cores", lambda: 3)
    with mock.patch("os.fork", wraps=os.fork) as fork:
        raycap.sweep(job, out=tmp_path / "forked")
    assert fork.call_count == 3
    assert table(tmp_path / "forked") == table(tmp_path / "alone")
    assert {row["status"] for row in table(tmp_path / "forked")} == {"done", "failed"}


@given(st.integers(0, 2**32), st.booleans())
def test_layers_give_the_f1_of_sets_with_empty_hopeless_and_unscored_images(seed, counts_all):
    rng = np.random.default_rng(seed)
    possible, gold, chosen = (rng.random((6, 4)) < rng.random() for _ in range(3))
    counted, scored = counts_all | (rng.random(4) < 0.6), np.append(True, rng.random(5) < 0.8)
    gold &= counted
    images, columns = possible.nonzero()
    layers = Layers(Cells(images, gold[possible], counted[columns], gold.sum(1), scored, 4, {}))
    rows = zip((chosen & possible & counted)[scored], gold[scored], strict=True)
    pairs = [[set(np.flatnonzero(each)) for each in row] for row in rows]
    expected = np.mean(
        [2 * len(own & true) / (len(own) + len(true)) if own | true else 1 for own, true in pairs]
    )
    assert layers.f1([chosen[possible][layers.order]]) == pytest.approx([expected])


def test_a_configuration_fails_alone_with_the_message_of_a_run(tmp_path):
    job = ensemble(tmp_path, 5)
    space = {"final.level": [1, 3], "cut_a.value": [0.3, 0.6], "final.rule": ["at_least", "union"]}
    raycap.sweep(job | {"sweep": {"space": space, "maximize": "final.f1"}}, out=tmp_path / "run")
    with pytest.raises(InputError) as refusal:
        raycap.run(job, out=tmp_path / "other", overrides={"final.level": 3})
    for row in table(tmp_path / "run"):
        impossible = (row["final.level"], row["final.rule"]) == (3, "at_least")
        assert row["error"] == (str(refusal.value) if impossible else None)


@pytest.mark.parametrize(("concepts", "again"), [(200, 2), (30, 0)])
def test_a_record_that_ignored_the_limit_is_searched_again_only_if_it_could_matter(tmp_path, concepts, again):
    job = ensemble(tmp_path, concepts) | {
        "sweep": {"space": {"cut_a.value": [0.2, 0.7]}, "maximize": "cut_a.f1"}
    }
    raycap.sweep(job, out=tmp_path / "run")
    for file in tmp_path.glob("run/steps/sweep-*/0*.json"):
        file.write_text(
            json.dumps({key: json.loads(file.read_text())[key] for key in ("format", "outcomes")})
        )
    assert [raycap.sweep(job, out=tmp_path / "run")["sweep"]["searched"] for _ in range(2)] == [again, 0]


def test_random_draws_are_those_of_one_value_after_another():
    space = {"a": ["x", "y", "z"], "b": {"integer": [5, 2**40]}, "c": [None], "d": {"integer": [-2, 2]}}
    rng = np.random.default_rng(3)
    expected = [
        {
            "a": "xyz"[rng.integers(3)],
            "b": 5 + rng.integers(2**40 - 4),
            "c": [None][rng.integers(1)],
            "d": rng.integers(5) - 2,
        }
        for _ in range(50)
    ]
    assert (
        configurations(Sweep(space=space, maximize="a.f1", search="random", trials=50, seed=3), "random")
        == expected
    )


def test_a_grid_of_thresholds_has_the_f1_of_each():
    rng, grid = np.random.default_rng(0), [0.1, 0.3, 0.35, 0.7, 0.95]
    scores, gold = (0.9 * rng.random((40, 9))).round(1).astype(np.float32), rng.random((40, 9)) < 0.2
    sizes = gold.sum(1) + rng.integers(2, size=40)
    expected = [mean_f1(scores >= np.float32(cut), gold, sizes) for cut in grid]
    assert f1_curve(scores, gold, sizes, grid) == expected


@pytest.mark.parametrize("value", [0.95, None])
def test_a_threshold_that_is_never_empty_adds_the_likeliest_concept_in_a_sweep_as_in_a_run(tmp_path, value):
    job, out = ensemble(tmp_path, 30), tmp_path / "run"
    job["steps"]["cut_a"] |= {"value": value}
    sweep = {"space": {"cut_a.never_empty": [False, True]}, "maximize": "cut_a.f1"}
    assert raycap.sweep(job | {"sweep": sweep}, out=out)["sweep"]["in_memory"]
    (swept,) = (row["score"] for row in table(out) if row["cut_a.never_empty"])
    run = raycap.run(job, out=out, overrides={"cut_a.never_empty": True})

    stored, gold = np.load(tmp_path / "a.npz"), read_concepts(tmp_path / "data/valid_concepts.csv")

    def plain(limit):
        sets = [{*stored["cuis"][row >= limit], stored["cuis"][row.argmax()]} for row in stored["scores"]]
        pairs = zip(sets, map(gold.get, stored["ids"]), strict=True)
        return np.mean([2 * len(own.intersection(true)) / (len(own) + len(true)) for own, true in pairs])

    expected = max(map(plain, [value] if value else np.unique(stored["scores"])))
    assert [swept, run["metrics"]["steps"]["cut_a"]["valid"]["f1"]] == pytest.approx([expected] * 2)
