"""Significance tests: paired t-tests with Holm's correction, DeLong's test, and Friedman's test.

The t-test is in every report, so it uses `scipy.special`: importing `scipy.stats` takes another half second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from scipy import stats
lazy from scipy.special import stdtr

from tta_bench.core.arrays import FloatArray, IntArray

SIGNIFICANCE_LEVEL = 0.05
_ZERO_TOLERANCE = 1e-12


@dataclass
class Comparison:
    """Paired t-tests of the row `method` against the row `other`. The field names are keys of the JSON format.

    Attributes:
        difference: The mean over targets of `method` minus `other`, in points.
        pairs: The number of (site, seed) pairs that both rows have.
        p_pairs: The test on those pairs. It rejects too often, because the seeds of one site are not independent.
        targets: The number of sites that both rows have.
        p_targets: The test on the sites' means.
        holm_pairs: `p_pairs` after Holm's correction.
        holm_targets: `p_targets` after Holm's correction.
        interval: The 95% bootstrap interval of `difference`.
    """

    metric: str
    method: str
    other: str
    difference: float
    pairs: int
    p_pairs: float | None
    targets: int
    p_targets: float | None
    holm_pairs: float | None = None
    holm_targets: float | None = None
    interval: tuple[float, float] | None = None


def compute_paired_p_value(differences: FloatArray) -> float | None:
    """Return the two-sided p-value of a paired t-test, or None for fewer than two differences."""
    if len(differences) < 2:
        return None
    if np.ptp(differences) < _ZERO_TOLERANCE:  # the t statistic would be a ratio of rounding errors, or infinite
        return 1.0 if abs(differences[0]) < _ZERO_TOLERANCE else 0.0
    statistic = differences.mean() / differences.std(ddof=1) * math.sqrt(len(differences))
    return float(2 * stdtr(len(differences) - 1, -abs(statistic)))


def pivot_values(values: pd.DataFrame) -> pd.DataFrame:
    """Return one table's values of one metric with a column for each algorithm, for `compare_algorithms`."""
    return values.pivot(index=["site", "source", "target", "seed"], columns="algorithm", values="value")


def compare_algorithms(matrix: pd.DataFrame, metric: str, labels: Sequence[str], other: str) -> list[Comparison]:
    """Test each of `labels` against `other` on the runs that both have, omitting a row that has none.

    Columns that score the same site (its corruptions, or its runs from several sources) have the same patients, so
    their differences are averaged before either test.

    Args:
        matrix: The result of `pivot_values`.
        metric: The name of the metric in `matrix`.
        labels: The rows to test.
        other: The row to test them against.
    """
    if other not in matrix:
        return []
    differences = matrix.reindex(columns=list(labels)).sub(matrix[other], axis="index")
    by_pair = differences.groupby(level=["site", "seed"]).mean()
    by_column = differences.groupby(level=["site", "source", "target"]).mean()
    by_site = by_column.groupby(level="site").mean()
    comparisons = []
    for label in labels:
        pairs, sites = (frame[label].dropna().to_numpy() for frame in (by_pair, by_site))
        if len(pairs):
            tests = len(pairs), compute_paired_p_value(pairs), len(sites), compute_paired_p_value(sites)
            comparisons.append(Comparison(metric, label, other, float(by_column[label].mean()), *tests))
    return comparisons


def adjust_p_values_holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's step-down correction to the p-values that are not None."""
    ordered = sorted((p_value, index) for index, p_value in enumerate(p_values) if p_value is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    running_maximum = 0.0
    for rank, (p_value, index) in enumerate(ordered):
        running_maximum = max(running_maximum, (len(ordered) - rank) * p_value)
        adjusted[index] = min(running_maximum, 1.0)
    return adjusted


def get_star_count(p_value: float | None) -> int:
    """Return 2 for p ≤ 0.01, 1 for p ≤ 0.05, and otherwise 0."""
    if p_value is None or p_value > SIGNIFICANCE_LEVEL:
        return 0
    return 2 if p_value <= 0.01 else 1


def _compute_placements(scores: FloatArray, labels: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return, for each positive and each negative image, the mean over seeds of its share of concordant pairs."""
    ranks, is_positive = stats.rankdata(scores, axis=1), labels == 1
    lower_negatives = ranks[:, is_positive] - stats.rankdata(scores[:, is_positive], axis=1)
    lower_positives = ranks[:, ~is_positive] - stats.rankdata(scores[:, ~is_positive], axis=1)
    return lower_negatives.mean(axis=0) / (~is_positive).sum(), 1 - lower_positives.mean(axis=0) / is_positive.sum()


def compute_delong_test(scores: FloatArray, other_scores: FloatArray, labels: IntArray) -> tuple[float, float] | None:
    """Test the difference between two mean AUCs on the same independent images, by DeLong's method.

    Args:
        scores: The positive class's scores, shape [seed_count, image_count].
        other_scores: The same for the other algorithm.
        labels: 0 or 1, shape [image_count].

    Returns:
        The difference of the AUCs, each a mean over seeds, and its two-sided p-value. None if a class has fewer than
        two images.
    """
    if np.bincount(labels, minlength=2).min() < 2:
        return None
    placements = zip(_compute_placements(scores, labels), _compute_placements(other_scores, labels), strict=True)
    positive_differences, negative_differences = (first - second for first, second in placements)
    difference = float(positive_differences.mean())
    standard_error = math.hypot(stats.sem(positive_differences), stats.sem(negative_differences))
    if standard_error < _ZERO_TOLERANCE:
        return difference, 1.0 if abs(difference) < _ZERO_TOLERANCE else 0.0
    return difference, float(2 * stats.norm.sf(abs(difference) / standard_error))


def compute_friedman_test(ranks: FloatArray) -> tuple[float, float] | None:
    """Return Friedman's chi-squared statistic and its p-value for `ranks` [block_count, algorithm_count].

    The result is None with fewer than two blocks or three algorithms, or if every block is completely tied.
    """
    block_count, algorithm_count = ranks.shape
    if block_count < 2 or algorithm_count < 3 or not np.ptp(ranks, axis=1).any():
        return None
    result = stats.friedmanchisquare(*ranks.T)
    return float(result.statistic), float(result.pvalue)


def compute_critical_difference(block_count: int, algorithm_count: int) -> float:
    """Return the smallest difference of mean ranks that is significant in Nemenyi's test."""
    quantile = stats.studentized_range.ppf(1 - SIGNIFICANCE_LEVEL, algorithm_count, np.inf)
    return float(quantile * math.sqrt(algorithm_count * (algorithm_count + 1) / (12 * block_count)))
