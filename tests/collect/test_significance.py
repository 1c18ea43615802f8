from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from tta_bench.collect.aggregation import compute_expected_maximum
from tta_bench.collect.significance import (
    adjust_p_values_holm,
    compare_algorithms,
    compute_critical_difference,
    compute_delong_test,
    compute_friedman_test,
    compute_paired_p_value,
    get_star_count,
    pivot_values,
)


@pytest.mark.parametrize("pair_count", [2, 5, 30])
def test_paired_p_value_matches_scipy_stats(pair_count):
    first, second = np.random.default_rng(0).normal(size=(2, pair_count))
    assert compute_paired_p_value(first - second) == pytest.approx(stats.ttest_rel(first, second).pvalue)


def test_paired_p_value_matches_closed_form():
    # t = 2 / (1 / sqrt 3), and with two degrees of freedom p = 1 - t / sqrt(t² + 2).
    assert compute_paired_p_value(np.array([1.0, 2, 3])) == pytest.approx(1 - (12 / 14) ** 0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("differences", "expected"), [([1], None), ([0, 0], 1), ([1e-14, 2e-14], 1), ([3, 3], 0)])
def test_paired_p_value_handles_degenerate_differences(differences, expected):
    assert compute_paired_p_value(np.array(differences, dtype=float)) == expected


def test_holm_adjustment_skips_missing_p_values():
    assert adjust_p_values_holm([0.04, None, 0.01, 0.03]) == pytest.approx([0.06, None, 0.03, 0.06])


def test_star_count_thresholds_are_inclusive():
    assert [get_star_count(p_value) for p_value in (None, 0.051, 0.05, 0.01)] == [0, 0, 1, 2]


def test_comparison_pairs_runs_by_target_and_seed():
    scores = {
        "x": {("A", 0): 10, ("A", 1): 22, ("A", 2): 99, ("B", 1): 43},
        "y": {("B", 1): 40, ("B", 0): 0, ("A", 1): 20, ("A", 0): 9},
    }
    values = pd.DataFrame(
        {"algorithm": label, "source": "Home", "site": target, "target": target, "seed": seed, "value": value}
        for label, by_run in scores.items()
        for (target, seed), value in by_run.items()
    )
    (comparison,) = compare_algorithms(pivot_values(values), "auc", ["x", "absent"], "y")
    assert (comparison.pairs, comparison.targets, comparison.difference) == (3, 2, 2.25)
    assert comparison.p_pairs == pytest.approx(stats.ttest_rel([10, 22, 43], [9, 20, 40]).pvalue)
    assert comparison.p_targets == pytest.approx(stats.ttest_1samp([1.5, 3], 0).pvalue)


@pytest.mark.parametrize("seed_count", [1, 3])
def test_delong_test_matches_covariance_matrix_formula(seed_count):
    rng = np.random.default_rng(0)
    labels = (np.arange(50) < 18).astype(int)
    scores = (rng.normal(size=(2 * seed_count, 50)) + rng.normal(size=50) + labels).round(1)  # correlated, with ties
    # DeLong et al. (1988): the kernel on every (positive, negative) pair, and a contrast of the AUCs.
    kernel = (np.sign(scores[:, labels == 1, None] - scores[:, None, labels == 0]) + 1) / 2
    covariance = np.cov(kernel.mean(axis=2)) / 18 + np.cov(kernel.mean(axis=1)) / 32
    contrast = np.repeat([1, -1], seed_count) / seed_count
    difference = contrast @ [roc_auc_score(labels, each) for each in scores]
    expected = difference, stats.chi2.sf(difference**2 / (contrast @ covariance @ contrast), 1)
    assert compute_delong_test(scores[:seed_count], scores[seed_count:], labels) == pytest.approx(expected)


def test_delong_test_handles_equal_scores_and_a_single_positive():
    scores = np.random.default_rng(0).random((1, 10))
    assert compute_delong_test(scores, scores, np.arange(10) % 2) == (0, 1)
    assert compute_delong_test(scores, 1 - scores, (np.arange(10) == 0).astype(int)) is None


def test_friedman_test_matches_closed_form():
    ranks = np.array([[1, 2, 3], [1, 3, 2], [1, 2, 3], [2, 1, 3]], dtype=float)
    statistic = 12 * 4 / (3 * 4) * ((ranks.mean(axis=0) ** 2).sum() - 3 * 4**2 / 4)
    assert compute_friedman_test(ranks) == pytest.approx((statistic, np.exp(-statistic / 2)))


@pytest.mark.parametrize("ranks", [[[1, 2, 3]], [[1, 2], [2, 1]], [[2, 2, 2], [2, 2, 2]]])
def test_friedman_test_is_undefined_without_enough_variation(ranks):
    assert compute_friedman_test(np.array(ranks, dtype=float)) is None


@pytest.mark.parametrize(("algorithm_count", "quantile"), [(2, 1.960), (4, 2.569), (10, 3.164)])
def test_critical_difference_matches_tabulated_nemenyi_quantiles(algorithm_count, quantile):
    expected = quantile * (algorithm_count * (algorithm_count + 1) / (6 * 14)) ** 0.5
    assert compute_critical_difference(14, algorithm_count) == pytest.approx(expected, rel=3e-4)


def test_expected_maximum_equals_mean_over_all_subsets():
    scores = np.array([3, 9, 1, 4, 4, 7.5])
    expected = [np.mean([max(subset) for subset in combinations(scores, size)]) for size in range(1, 7)]
    assert compute_expected_maximum(scores) == pytest.approx(expected)
