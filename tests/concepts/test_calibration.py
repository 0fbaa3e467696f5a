"""Calibration, and thresholds for a target sensitivity."""

import json

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.calibration import _SigmoidCalibration

import raycap
from raycap.api.refit import final_job
from raycap.concepts.calibration import calibrated, fit_curves, margin_of
from raycap.concepts.matrices import Gold
from raycap.concepts.thresholds import sensitive_thresholds
from raycap.errors import InputError


def case(seed, images=400, labels=4):
    """Each label's scores are too sure or not sure enough, and too high or too low."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-1, 2, (images, labels))
    scores = expit(logits * rng.uniform(0.3, 1.5, labels) + rng.normal(0, 1, labels)).astype(np.float32)
    return scores, rng.random(logits.shape) < expit(logits)


def fitted(scores, true, unknown=None):
    margin = margin_of(scores)
    return calibrated(scores, fit_curves(scores, Gold(true, true.sum(1), unknown), margin, 10)[0], margin)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("are_logits", [False, True])
def test_the_probabilities_are_scikit_learns_on_the_known_cells(seed, are_logits):
    scores, true = case(seed)
    unknown, logits = np.random.default_rng(seed + 9).random(true.shape) < 0.2, logit(scores.astype(float))
    found = fitted(logits if are_logits else scores, true & ~unknown, unknown)
    for own, given, present, known in zip(found.T, logits.T, true.T, ~unknown.T, strict=True):
        expected = _SigmoidCalibration().fit(given[known], present[known]).predict(given)
        assert own == pytest.approx(expected, abs=1e-5)


def test_no_curve_changes_the_order_of_the_images():
    """The labels are: reversed, seen once at the lowest score, never seen, and perfectly parted."""
    scores, true = case(0)
    scores = scores.round(1)
    true[:, 0], true[:, 1:3], true[:, 3] = scores[:, 0] < 0.3, False, scores[:, 3] > 0.5
    true[scores[:, 1].argmin(), 1] = True
    found = fitted(scores, true)
    for before, after in zip(scores.T, found.T, strict=True):
        assert (np.unique(before, return_inverse=True)[1] == np.unique(after, return_inverse=True)[1]).all()
    assert found[:, 0].mean() == pytest.approx(true[:, 0].mean(), abs=0.01) and found[:, 1].mean() < 0.01


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("target", [0.1, 0.55, 0.9, 1.0])
def test_a_target_sensitivity_is_the_first_point_of_the_roc_curve_to_reach_it(seed, target):
    scores, true = case(seed, 80)
    scores = scores.round(2)
    for limit, own, present in zip(
        sensitive_thresholds(scores, true, None, target), scores.T, true.T, strict=True
    ):
        needed = min(1, target * (present.sum() + 1) / present.sum()) - 1e-9
        _, sensitivities, cuts = metrics.roc_curve(present, own, drop_intermediate=False)
        assert ((own >= np.float32(limit)) == (own >= cuts[np.argmax(sensitivities >= needed)])).all()


def test_new_images_reach_the_target_on_average():
    """Of uniform scores, a threshold t finds 1 - t."""
    scores = np.random.default_rng(0).random((14, 2000))
    thresholds = sensitive_thresholds(scores, np.ones_like(scores, bool), None, 0.9)
    assert 0.9 < 1 - thresholds.mean() < 0.95


def test_a_job_fits_both_on_valid_and_a_refit_keeps_them(tmp_path, direct):
    (scores, true), names = case(0, 600), ["Cyst", "Edema", "Mass", "Rare"]
    true[:, 3] = np.arange(600) % 100 == 0
    (data := tmp_path / "data").mkdir()
    for file, rows, values in [
        (data / "train_concepts.csv", range(200), true.astype(int)),
        (data / "valid_concepts.csv", range(200, 400), true.astype(int)),
        (data / "test_concepts.csv", range(400, 600), true.astype(int)),
        (tmp_path / "scores.csv", range(600), scores),
    ]:
        lines = (",".join([f"i{row}", *map(str, values[row])]) for row in rows)
        file.write_text("\n".join([",".join(["ID", *names]), *lines]))
    steps = {
        "raw": {"use": "import_scores", "files": [str(tmp_path / "scores.csv")]},
        "scores": {"use": "calibrate", "scores": "raw"},
        "concepts": {"use": "threshold", "scores": "scores", "sensitivity": 0.9},
    }
    outcome = raycap.run({"steps": steps}, data=data, out=(run := tmp_path / "run"))
    assert list(outcome["metrics"]["steps"]["concepts"]) == ["test"]
    assert any(each.endswith("sensitivity of 0.9 on new ones: Rare.") for each in outcome["warnings"])
    for column, name in enumerate(names[:3]):
        given = logit(scores[:, column].astype(float))
        curve = _SigmoidCalibration().fit(given[200:400], true[200:400, column])
        own = raycap.read_rows(run, "scores")[name].to_numpy()
        assert own == pytest.approx(curve.predict(given[400:]), abs=1e-5)
        chosen = curve.predict(given[200:400]) >= outcome["thresholds"]["concepts"][column]
        assert 0.9 <= metrics.recall_score(true[200:400, column], chosen) < 0.95

    final = json.loads(json.dumps(final_job(run)))
    raycap.run(final, out=tmp_path / "final")
    assert raycap.read_rows(tmp_path / "final", "concepts") == raycap.read_rows(run, "concepts")
    with pytest.raises(InputError, match="leave out `value` and `search`"):
        raycap.run({"steps": steps}, data=data, out=run, overrides={"concepts.search": "grid"})
