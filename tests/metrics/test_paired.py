import numpy as np
import pytest
from scipy import stats

from raycap.metrics.paired import p_value, paired_test


def test_few_images_get_scipys_exact_p_value():
    differences = np.random.default_rng(0).integers(-2, 5, 12) / 10
    exact = stats.permutation_test((differences,), np.mean, permutation_type="samples")
    assert p_value(differences) == pytest.approx(exact.pvalue)


@pytest.mark.parametrize("gain", [0, 0.004, -0.01])
def test_many_images_agree_with_the_paired_t_test(gain):
    rng = np.random.default_rng(1)
    a = rng.random(600)
    b = a + gain + rng.normal(0, 0.1, 600)
    test, expected = paired_test(np.append(a, np.nan), np.append(b, 1)), stats.ttest_rel(b, a)
    assert (test["images"], test["difference"]) == (600, pytest.approx((b - a).mean()))
    assert test["p_value"] == pytest.approx(expected.pvalue, abs=0.015)
    assert test["interval"] == pytest.approx(expected.confidence_interval(), abs=1e-3)


def test_the_extremes():
    scores = np.linspace(0, 1, 50)
    same = paired_test(scores, scores)
    assert (same["p_value"], same["interval"]) == (1, [0, 0])
    assert 0 < paired_test(scores, scores + 0.1)["p_value"] < 1e-3
    assert paired_test(scores * np.nan, scores)["difference"] is None
