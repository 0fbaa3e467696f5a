"""The metrics that are taken label by label, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score, precision_recall_fscore_support, roc_auc_score

from raycap.metrics import by_label
from raycap.metrics.controls.blind import blind_labels

LABELS = np.array(["Edema", "Mass", "Pleural Effusion"])


def drawn(seed, images=60):
    """Scores with many ties, and the gold."""
    rng = np.random.default_rng(seed)
    true = rng.random((images, 3)) < [0.5, 0.2, 0.3]
    return (rng.normal(true, 0.8) * 4).round() / 4, true


def sets(flags):
    return [LABELS[row].tolist() for row in flags]


def shares_of(scores, true):
    columns, predicted, gold = dict(zip(LABELS, scores.T, strict=True)), sets(scores > 0.6), sets(true)
    return [
        by_label.macro_f1(predicted, gold),
        by_label.micro_f1(predicted, gold),
        by_label.macro_auroc(columns, gold),
        by_label.macro_average_precision(columns, gold),
    ]


def wanted(scores, true, weights=None):
    return np.array(
        [
            *(f1_score(true, scores > 0.6, average=how, sample_weight=weights) for how in ("macro", "micro")),
            roc_auc_score(true, scores, sample_weight=weights),
            average_precision_score(true, scores, sample_weight=weights),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_means_are_scikit_learns_and_each_share_is_the_images_influence(seed):
    scores, true = drawn(seed)
    shares, whole = np.array(shares_of(scores, true)), wanted(scores, true)
    assert shares.mean(1) == pytest.approx(whole)
    for image in (true[:, 1].argmax(), true[:, 0].argmin()):
        nudged = wanted(scores, true, 1 + 1e-6 * (np.arange(len(true)) == image))
        assert shares[:, image] - whole == pytest.approx((nudged - whole) / 1e-6 * len(true), abs=1e-4)


def test_each_labels_figures_and_delongs_interval():
    scores, true = drawn(7)
    table = by_label.label_table(sets(scores > 0.6), sets(true), dict(zip(LABELS, scores.T, strict=True)))
    counted = np.transpose(precision_recall_fscore_support(true, scores > 0.6))
    for label, own, has, expected in zip(LABELS, scores.T, true.T, counted, strict=True):
        row = table[label]
        assert [row[name] for name in ("precision", "recall", "f1", "support")] == pytest.approx(expected)
        assert row["auroc"] == pytest.approx(roc_auc_score(has, own))
        assert row["average_precision"] == pytest.approx(average_precision_score(has, own))
        wins = (np.sign(own[has, None] - own[~has]) + 1) / 2
        error = np.sqrt(wins.mean(1).var(ddof=1) / has.sum() + wins.mean(0).var(ddof=1) / (~has).sum())
        assert row["auroc_interval"] == pytest.approx(
            np.clip(wins.mean() + 1.96 * error * np.r_[-1, 1], 0, 1), 1e-3
        )


def test_labels_that_cannot_be_ranked_or_that_the_model_lacks():
    gold, predicted = [["always", "unknown"], ["always"]], [["always", "never"], []]
    columns = {"always": np.array([0.9, 0.1]), "never": np.array([0.9, 0.1])}
    table = by_label.label_table(predicted, gold, columns)
    assert {label: row["auroc"] for label, row in table.items()} == {
        "always": None,
        "never": None,
        "unknown": None,
    }
    assert table["never"]["recall"] is None and table["unknown"]["precision"] is None
    assert by_label.macro_f1(predicted, gold).mean() == pytest.approx((2 / 3 + 0) / 2)
    assert by_label.micro_f1(predicted, gold).mean() == pytest.approx(2 / 5)
    assert np.isnan([by_label.macro_f1([[]], [[]]), by_label.micro_f1([[]], [[]])]).all()


def test_no_fixed_set_beats_the_blind_ones():
    gold = sets(drawn(1)[1])
    every = sets(np.arange(8)[:, None] >> np.arange(3) & 1 > 0)
    for name, blind in blind_labels(gold).items():
        scores = [getattr(by_label, name)([own] * len(gold), gold).mean() for own in (blind, *every)]
        assert scores[0] == pytest.approx(max(scores))
