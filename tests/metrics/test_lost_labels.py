"""Labels that a run cannot predict are named, and earn no score."""

import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import raycap
from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import read_job
from tests.corpus.saving import saved, table
from tests.corpus.test_jobs import TAGGER
from tests.metrics.test_named_labels_in_jobs import IDS, LABELS, SCORES, SPLITS, TEST, TRUE, job  # noqa: F401


def said(outcome, *words):
    return any(all(word in each for word in words) for each in outcome["warnings"])


def test_labels_below_min_count_are_named_and_left_out_of_the_averages(job, tmp_path):  # noqa: F811
    least = int(TRUE[SPLITS == "train", 0].sum())
    outcome = raycap.run(job | {"steps": TAGGER}, out=tmp_path / "run", overrides={"model.min_count": least})
    assert said(outcome, "min_count", *LABELS[1:]) and said(outcome, "macro_auroc", *LABELS[1:])
    areas = [outcome["metrics"]["labels"]["test"][label]["auroc"] for label in LABELS]
    assert areas == [pytest.approx(outcome["metrics"]["test"]["macro_auroc"]), None, None]


def without_a_label(job, folder):  # noqa: F811
    rows = ([key, *own[:2]] for key, own in zip(IDS, SCORES, strict=True))
    file = saved(folder, {"fewer.csv": table(["ID", *LABELS[:2]], rows)}) / "fewer.csv"
    return raycap.run(job, out=folder / "fewer", overrides={"scores.files": [str(file)]})


def test_the_baseline_and_comparisons_keep_to_the_labels_that_have_scores(job, tmp_path):  # noqa: F811
    metrics, true, scores = without_a_label(job, tmp_path)["metrics"], TRUE[TEST, :2], SCORES[TEST, :2]
    assert metrics["test"]["macro_auroc"] == pytest.approx(roc_auc_score(true, scores))
    assert metrics["test"]["macro_average_precision"] == pytest.approx(average_precision_score(true, scores))
    blind = metrics["blind"]["concepts"]["scores"]["test"]
    assert blind["macro_average_precision"] == pytest.approx(true.mean())
    assert not said(raycap.run(job, out=tmp_path / "all"), "macro_auroc")
    left_out = raycap.compare(tmp_path / "fewer", tmp_path / "all")["left_out"]
    assert left_out == ["macro_auroc", "macro_average_precision"]


@pytest.mark.parametrize("lacks_one", [True, False])
def test_a_stored_score_is_computed_again_if_it_counted_such_a_label(job, tmp_path, monkeypatch, lacks_one):  # noqa: F811
    from raycap.steps.scoring import score

    def run():
        return without_a_label(job, tmp_path) if lacks_one else raycap.run(job, out=tmp_path / "run")

    with monkeypatch.context() as earlier:
        columns = score.score_columns
        earlier.setattr(score.Score, "corrections", ())
        earlier.setattr(
            score, "score_columns", lambda *given: {LABELS[2]: np.zeros(len(given[2]))} | columns(*given)
        )
        run()
    assert run()["computed"] == ["concepts:score"] * lacks_one


@pytest.mark.parametrize("score_on", [["valid", "test"], ["valid"]])
def test_a_threshold_above_every_score_is_told(job, tmp_path, capsys, score_on):  # noqa: F811
    assert not said(raycap.run(job, out=tmp_path / "run"), "predicts nothing")
    outcome = raycap.run(
        job | {"score_on": score_on}, out=tmp_path / "run", overrides={"concepts.value": 1.5}
    )
    assert (
        said(outcome, "predicts nothing", "valid or test") and "predicts nothing" in capsys.readouterr().err
    )


def test_the_jobs_that_the_hospital_guide_extends_mirror_no_image():
    for name in ("demo", "quick", "instructblip"):
        assert "flip" not in json.dumps(read_job(BUNDLED / f"{name}.yaml"))


def test_mirroring_is_told_where_a_label_names_a_side(job, tmp_path):  # noqa: F811
    data = shutil.copytree(job["data"], tmp_path / "sided")
    saved(data, {"labels.csv": (data / "labels.csv").read_text().replace("Pleural", "Left")})
    outcome = raycap.run(
        {"steps": TAGGER}, data=data, out=tmp_path / "run", overrides={"model.augment.flip": 0.5}
    )
    assert said(outcome, "mirrors", "Left Effusion")
