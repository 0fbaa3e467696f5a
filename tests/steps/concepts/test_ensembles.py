"""Ensembles of imported scores, and the sweeps that try them in memory."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

import raycap
from raycap.corpus.layouts.discover import open_corpus
from raycap.errors import InputError
from raycap.job.spec.files import overridden
from raycap.metrics.concept_f1 import f1, f1_secondary
from tests.corpus.reading import read_concepts
from tests.sweeping.test_sweep import table


@pytest.fixture(scope="module")
def members(phantoms, tmp_path_factory):
    """Three noisy models, each blind to one concept: their files, and their scores by ID and CUI."""
    folder, rng, corpus = tmp_path_factory.mktemp("members"), np.random.default_rng(0), open_corpus(phantoms)
    labels = {key: cuis for split in corpus.splits.values() for key, cuis in split.concepts.items()}
    found = {}
    for number, name in enumerate("abc"):
        ids, cuis = rng.permutation(list(labels)), rng.permutation(np.delete(sorted(corpus.names), number))
        truth = np.array([[cui in labels[key] for cui in cuis] for key in ids])
        scores = (0.35 * truth + 0.65 * rng.random(truth.shape)).astype(np.float32)
        np.savez(folder / f"{name}.npz", ids=ids, cuis=cuis, scores=scores)
        found[name] = {key: dict(zip(cuis, row, strict=True)) for key, row in zip(ids, scores, strict=True)}
    return folder, found


@pytest.fixture
def job(phantoms, members):
    steps = {name: {"use": "import_scores", "files": [str(members[0] / f"{name}.npz")]} for name in "abc"}
    steps |= {
        "mean": {"use": "blend", "of": ["a", "b"]},
        "first": {"use": "threshold", "scores": "mean", "value": 0.5},
        "second": {"use": "threshold", "scores": "b", "value": 0.5},
        "third": {"use": "threshold", "scores": "c", "value": 0.6},
        "final": {"use": "vote", "of": ["first", "second", "third"], "level": 2},
    }
    return {"data": str(phantoms), "shard_size": 10, "steps": steps}


def plain(scores, key, values):
    """The job above for one image, with dictionaries and sets."""
    a, b, c = (scores[name][key] for name in "abc")
    weight = values["mean.weights.a"]
    mean = {cui: (weight * a.get(cui, 0) + b.get(cui, 0)) / (weight + 1) for cui in {*a, *b}}
    cuts = {"first": (mean, values["first.value"]), "second": (b, values["second.value"]), "third": (c, 0.6)}
    sets = [
        {cui for cui, score in cuts[name][0].items() if score >= cuts[name][1]} for name in values["final.of"]
    ]
    enough = {
        cui
        for cui, votes in Counter(cui for each in sets for cui in each).items()
        if votes >= values["final.level"]
    }
    return (values["final.rule"] == "partial_intersection" and set.intersection(*sets)) or enough


@pytest.mark.parametrize("metric", [f1, f1_secondary])
def test_a_sweep_of_thresholds_levels_members_and_weights_equals_a_plain_loop(
    cluster, job, members, phantoms, tmp_path, metric, monkeypatch, capfd
):
    if on_ray := metric is f1:
        monkeypatch.setattr("raycap.sweeping.searcher.RAY_REPAYS_SECONDS", 0)
    space = {
        "mean.weights.a": {"uniform": [0, 3]},
        "first.value": {"uniform": [0.3, 0.7]},
        "second.value": [0.4, 0.55],
        "final.of": [["first", "second"], ["first", "second", "third"]],
        "final.level": {"integer": [1, 3]},
        "final.rule": ["at_least", "partial_intersection"],
    }
    job["sweep"] = {"space": space, "maximize": f"final.{metric.__name__}", "trials": 200}
    outcome = raycap.sweep(job, out=tmp_path)
    assert outcome["sweep"]["in_memory"]
    assert (" in a trial, " in capfd.readouterr().err) == on_ray
    gold = read_concepts(phantoms / ("valid_concepts.csv" if metric is f1 else "valid_concepts_manual.csv"))
    rows = [row | {"final.of": json.loads(row["final.of"])} for row in table(tmp_path)]
    assert len(rows) == 200
    for row in rows:
        if row["final.level"] > len(row["final.of"]):
            assert "can never reach" in row["error"]
        else:
            expected = metric([plain(members[1], key, row) for key in gold], list(gold.values())).mean()
            assert row["score"] == pytest.approx(expected)

    # The winner then ran as an ordinary job.
    assert outcome["metrics"]["valid"][metric.__name__] == pytest.approx(rows[0]["score"])
    for key, cuis in read_concepts(tmp_path / "concepts/submission.csv").items():
        assert set(cuis) == plain(members[1], key, rows[0])

    # As after a kill: one block's record is missing.
    before = table(tmp_path)
    max(tmp_path.glob("steps/sweep-*/*.json")).unlink()
    assert outcome["sweep"]["statuses"]["failed"] < raycap.sweep(job, out=tmp_path)["sweep"]["searched"] < 100
    assert table(tmp_path) == before


@pytest.mark.parametrize(
    ("step", "space", "search"),
    [
        ({"use": "threshold"}, {"first.search": ["exact", "grid", "per_label", "shrunk"]}, "grid"),
        ({"use": "expected_f1"}, {"first.power": {"uniform": [1, 8]}}, "optuna"),
    ],
)
def test_fitted_choices_score_in_memory_as_they_do_when_stored(direct, job, tmp_path, step, space, search):
    job["steps"] = {name: job["steps"][name] for name in ("a", "b", "mean")} | {
        "first": step | {"scores": "mean"}
    }
    job["resplit"] = {"valid": 0.3, "dev": 0.3}
    sweep = {"space": space | {"mean.weights.b": [0.5, 1]}, "maximize": "first.f1", "search": search}
    assert raycap.sweep(job | {"sweep": sweep}, out=tmp_path)["sweep"]["in_memory"]
    for row in table(tmp_path)[::3][:3]:
        stored = raycap.run(job, out=tmp_path, overrides={path: row[path] for path in sweep["space"]})
        assert stored["metrics"]["dev"]["f1"] == pytest.approx(row["score"])


def test_per_label_thresholds_are_not_compared_on_the_images_that_they_were_fitted_to(direct, job, tmp_path):
    job["sweep"] = {"space": {"first.search": ["exact", "per_label"]}, "maximize": "final.f1"}
    with pytest.raises(InputError, match="add `resplit`"):
        raycap.sweep(job, out=tmp_path, overrides={"first.value": None})


def test_members_that_are_valid_only_with_another_swept_level_are_loaded(direct, job, tmp_path):
    job["steps"] |= {"fourth": {"use": "threshold", "scores": "a", "value": 0.5}}
    job["steps"]["final"] |= {"of": ["second", "third", "second"], "level": 3}
    job["sweep"] = {
        "space": {"final.of": [["third", "fourth"]], "final.level": [1, 3]},
        "maximize": "final.f1",
    }
    assert raycap.sweep(job, out=tmp_path)["sweep"]["statuses"] == {"done": 1, "failed": 1}


def test_a_swept_file_may_be_relative_and_is_searched_again_when_it_changes(
    direct, job, members, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    job["sweep"] = {"space": {"b.files": [["mine.npz"]]}, "maximize": "second.f1"}
    job["steps"] = {name: job["steps"][name] for name in ("b", "second")}
    scores = []
    for name in "ac":
        shutil.copy(members[0] / f"{name}.npz", "mine.npz")
        outcome = raycap.sweep(job, out="run")
        scores.append(outcome["sweep"]["best"][0]["score"])
        assert scores[-1] == outcome["metrics"]["valid"]["f1"]
    assert scores[0] != scores[1]


def test_an_image_without_imported_scores_is_named(direct, job, tmp_path):
    (tmp_path / "few.csv").write_text("ID,C1\nphantom_valid_0.png,0.5\n")
    with pytest.raises(InputError, match="no scores for 23 images of 'valid': phantom_valid_1,"):
        raycap.run(overridden(job, {"a.files": [str(tmp_path / "few.csv")]}), out=tmp_path / "run")


def test_trials_that_use_ray_data_finish_with_one_on_every_cpu(cluster, job, tmp_path, capfd):
    job["steps"]["second"]["resources"] = {"workers": 1}
    job["steps"] = {name: job["steps"][name] for name in ("b", "second")}
    job["sweep"] = {"space": {"second.value": [0.3, 0.4, 0.5, 0.6]}, "maximize": "second.f1_masked"}
    outcome = raycap.sweep(job, out=tmp_path)["sweep"]
    assert (outcome["in_memory"], outcome["statuses"]) == (False, {"done": 4})
    assert "2 trials at once" in capfd.readouterr().err
