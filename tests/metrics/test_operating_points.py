"""The clinical figures are scikit-learn's and SciPy's, and intervals by patient cover the truth."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr
from sklearn import calibration, metrics

from raycap.corpus.columnar.unknown import partly_known
from raycap.metrics import by_label
from raycap.metrics.intervals import allowance_for, bootstrap_interval, wilson_interval
from raycap.metrics.operating_points import auroc_intervals, operating_points
from raycap.metrics.paired import paired_test
from raycap.metrics.scoring import interval_of


def sets(flags, unknown=None):
    unknown = np.zeros_like(flags) if unknown is None else unknown
    return [
        partly_known([*map(str, np.flatnonzero(row & ~gaps))], map(str, np.flatnonzero(gaps)))
        for row, gaps in zip(flags, unknown, strict=True)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_every_figure_is_the_librarys(seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(60, 400)), 3)
    true, unknown = rng.random(shape) < 0.35, rng.random(shape) < 0.1 * (seed % 2)
    scores = ndtr(rng.normal(size=shape) + true - 0.5).round(1 + seed % 3)
    columns = {str(at): column for at, column in enumerate(scores.T)}
    table = operating_points(sets(scores >= 0.5), sets(true, unknown), columns)
    assert table.keys() == columns.keys()
    for label, figures in table.items():
        gold, own = (each[~unknown[:, int(label)], int(label)] for each in (true, scores))
        (tn, fp), (fn, tp) = metrics.confusion_matrix(gold, own >= 0.5).tolist()
        assert (figures["positives"], figures["negatives"]) == (tp + fn, tn + fp)
        counts = {"sensitivity": (tp, fn), "specificity": (tn, fp), "ppv": (tp, fp), "npv": (tn, fn)}
        for name, (right, wrong) in counts.items():
            expected = stats.binomtest(right, right + wrong)
            assert figures[name] == pytest.approx(expected.statistic)
            assert figures["intervals"][name] == pytest.approx(
                expected.proportion_ci(method="wilson"), abs=1e-6
            )
        whole = np.stack(metrics.roc_curve(gold, own, drop_intermediate=False)[:2], 1).round(9).tolist()
        curve = np.stack(list(figures["roc"].values()), 1).round(9).tolist()
        assert curve == (whole if len(whole) <= 64 else [point for point in whole if point in curve])
        assert np.trapezoid(*np.transpose(curve)[::-1]) == pytest.approx(
            metrics.roc_auc_score(gold, own), abs=0.01
        )
        observed, predicted = calibration.calibration_curve(gold, own, n_bins=10)
        assert figures["calibration"]["observed"] == pytest.approx(observed)
        assert figures["calibration"]["predicted"] == pytest.approx(predicted)


def test_what_is_undefined_is_none():
    figures = operating_points([[], []], [["a"], ["a"]], {"a": np.array([-2.0, 3.0])})["a"]
    assert [figures[name] for name in ("sensitivity", "specificity", "ppv", "npv")] == [0, None, None, 0]
    assert figures["roc"] is figures["calibration"] is figures["intervals"]["ppv"] is None
    assert bootstrap_interval(np.array([0.2, 0.4]), np.zeros(2, int)) is None


@pytest.mark.parametrize("count", [12, 300, 6000])
def test_the_interval_by_patient_is_scipys_bootstrap_of_patients(count):
    rng = np.random.default_rng(count)
    patients = rng.permutation(np.repeat(np.arange(count), rng.integers(1, 5, count)))
    scores = rng.normal(size=count)[patients] + rng.normal(size=len(patients))
    sums, sizes = np.bincount(patients, scores), np.bincount(patients)
    expected = stats.bootstrap(
        (sums, sizes),
        lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
        paired=True,
        method="percentile",
        n_resamples=2000,
        batch=200,
        rng=0,
    ).confidence_interval
    stretched = scores.mean() + (np.array(expected) - scores.mean()) * allowance_for(sizes)
    assert bootstrap_interval(scores, patients) == pytest.approx(stretched, abs=0.06 * np.ptp(stretched))
    assert allowance_for(np.ones(count)) == pytest.approx(
        stats.t.ppf(0.975, count - 1) / stats.norm.ppf(0.975) * np.sqrt(count / (count - 1))
    )


def test_the_paired_test_swaps_whole_patients_as_scipy_does():
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(10), 3)
    a = rng.random(30)
    b = a + rng.normal(0.05, 0.1, 10)[patients]
    exact = stats.permutation_test((np.bincount(patients, b - a),), np.sum, permutation_type="samples")
    assert paired_test(a, b, patients)["p_value"] == pytest.approx(exact.pvalue)
    assert paired_test(a, b)["p_value"] < exact.pvalue


def test_ten_patients_that_are_all_right_prove_no_more_than_ten():
    patients, lowest = np.repeat(np.arange(10), 3), stats.binomtest(10, 10).proportion_ci(method="wilson")
    assert interval_of("f1", np.ones(30), patients) == pytest.approx(lowest, abs=1e-6)
    assert interval_of("f1", np.ones(10)) == pytest.approx(lowest, abs=1e-6)
    assert wilson_interval(np.ones(30, bool), patients) == pytest.approx(lowest, abs=1e-6)


def test_a_perfect_auroc_proves_no_more_than_the_patients_with_the_label():
    patients = np.repeat(np.arange(100), 3)
    true = np.stack([patients < 4, patients < 1], 1)
    found = auroc_intervals({"0": true[:, 0] * 1.0, "1": true[:, 1] * 1.0}, sets(true), patients)
    assert found["0"] == pytest.approx(stats.binomtest(4, 4).proportion_ci(method="wilson"), abs=1e-6)
    assert found["1"] is None


def cohort(rng, count):
    """Patients with one to several studies, whose findings and errors correlate by 0.6."""
    patients = np.repeat(np.arange(count), rng.geometric(1 / 3, count))

    def alike():
        return 0.6**0.5 * rng.normal(size=(count, 3))[patients] + 0.4**0.5 * rng.normal(
            size=(len(patients), 3)
        )

    true = alike() > 0.3
    return patients, true, alike() + 1.3 * true


def figures_of(patients, true, scores, with_intervals=True):
    gold, predicted, columns = (
        sets(true),
        sets(scores > 0.6),
        {str(at): each for at, each in enumerate(scores.T)},
    )
    chosen, rival = scores > 0.6, scores > 0
    f1, other = (
        (2 * (each & true).sum(1) + ~(each | true).any(1)) / np.maximum(each.sum(1) + true.sum(1), 1)
        for each in (chosen, rival)
    )
    shares = {
        "f1": f1,
        "macro_f1": by_label.macro_f1(predicted, gold),
        "micro_f1": by_label.micro_f1(predicted, gold),
    }
    shares |= {"macro_auroc": by_label.macro_auroc(columns, gold)}
    shares |= {
        "macro_average_precision": by_label.macro_average_precision(columns, gold),
        "difference": other - f1,
    }
    point = operating_points(predicted, gold, None, patients).get("0", {"intervals": {}})
    if not with_intervals:
        area = metrics.roc_auc_score(true[:, 0], scores[:, 0])
        return point | {name: each.mean() for name, each in shares.items()} | {"auroc": area}
    found = {name: interval_of(name, each, patients) for name, each in shares.items()}
    return found | point["intervals"] | {"auroc": auroc_intervals(columns, gold, patients).get("0")}


def coverage(count, trials):
    rng, covered, given = np.random.default_rng(count), Counter(), Counter()
    truth = figures_of(*cohort(rng, 100_000), with_intervals=False)
    for _ in range(trials):
        for name, interval in figures_of(*cohort(rng, count)).items():
            if interval:
                given[name] += 1
                covered[name] += interval[0] <= truth[name] <= interval[1]
    return {name: round(float(covered[name] / given[name]), 3) for name in given}


@pytest.mark.slow
@pytest.mark.parametrize(("count", "most"), [(10, 0.99), (30, 0.974), (100, 0.974)])
def test_the_intervals_cover_the_truth_though_a_patients_studies_are_alike(count, most):
    """Ten patients get intervals that err on the wide side."""
    found = coverage(count, 3000)
    print(count, found)
    # The aim is 93% to 97%, and so many trials have a standard error of 0.4%.
    assert {name: share for name, share in found.items() if not 0.926 <= share <= most} == {}
