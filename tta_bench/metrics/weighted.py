"""Metrics for many bootstrap resamples at once.

Each takes `probabilities` [image_count, class_count], `labels` [image_count] and `weights` [resample_count,
image_count], and returns shape [resample_count], NaN where the metric is undefined. An integer weight is the number of
times that an image was drawn, so all resamples share one sort. Memory is linear in `class_count`.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.arrays import FloatArray, IntArray

type BoolArray = NDArray[np.bool_]
type WeightedMetric = Callable[[FloatArray, IntArray, FloatArray], FloatArray]

CALIBRATION_BIN_COUNT = 15
MAX_FALSE_POSITIVE_RATE = 0.05
_LOG_RATIO_BOUND = 1e4
"""Exceeds the magnitude of every finite log ratio of two float64 probabilities."""


def get_scored_classes(class_count: int) -> list[int]:
    """Return the classes that a one-vs-rest metric averages over: class 1 of two, or all of them."""
    return [1] if class_count == 2 else list(range(class_count))


def divide_or_nan(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Divide elementwise, with NaN where `denominator` is not positive."""
    ratio = np.full(numerator.shape, np.nan)
    np.divide(numerator, denominator, out=ratio, where=denominator > 0)
    return ratio


def compute_defined_mean(values: FloatArray, weights: FloatArray | float = 1.0) -> FloatArray:
    """Return the weighted mean along the last axis, ignoring NaN values."""
    defined_weights = np.where(np.isnan(values), 0.0, weights)
    return divide_or_nan((np.nan_to_num(values) * defined_weights).sum(axis=-1), defined_weights.sum(axis=-1))


def _sum_by_index(indices: IntArray, weights: FloatArray, length: int) -> FloatArray:
    """Return the total weight of each index, shape [resample_count, length]."""
    return np.array([np.bincount(indices, row, minlength=length) for row in weights], dtype=np.float64)


def _count_by_score(scores: FloatArray, is_positive: BoolArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the weight of the positives and of the negatives at each distinct score, highest score first."""
    order = np.argsort(-scores)
    start_indices = np.flatnonzero(np.diff(scores[order], prepend=np.inf))
    sorted_weights = weights[:, order]
    positives = np.add.reduceat(sorted_weights * is_positive[order], start_indices, axis=1)
    return positives, np.add.reduceat(sorted_weights, start_indices, axis=1) - positives


def _compute_binary_auc(scores: FloatArray, is_positive: BoolArray, weights: FloatArray) -> FloatArray:
    order = np.argsort(-scores)
    positive_indices, negative_indices = order[is_positive[order]], order[~is_positive[order]]
    cumulative = np.zeros((len(positive_indices) + 1, len(weights)))
    np.cumsum(weights.T[positive_indices], axis=0, out=cumulative[1:])
    negatives = weights.T[negative_indices]
    # Each negative is counted with the positives above it, and again with those at or above it: a tie counts half.
    counts = (np.searchsorted(-scores[positive_indices], -scores[negative_indices], side) for side in ("left", "right"))
    area = np.mean([np.einsum("ij,ij->j", negatives, cumulative[count]) for count in counts], axis=0)
    return divide_or_nan(area, cumulative[-1] * negatives.sum(axis=0))


def _compute_binary_sensitivity(scores: FloatArray, is_positive: BoolArray, weights: FloatArray) -> FloatArray:
    positives, negatives = _count_by_score(scores, is_positive, weights)
    negative_count = negatives.sum(axis=1)
    is_allowed = negatives.cumsum(axis=1) <= MAX_FALSE_POSITIVE_RATE * negative_count[:, None] + 1e-9
    sensitivity = divide_or_nan((positives * is_allowed).sum(axis=1), positives.sum(axis=1))
    return np.where(negative_count > 0, sensitivity, np.nan)


def _make_one_vs_rest_metric(
    compute_binary: Callable[[FloatArray, BoolArray, FloatArray], FloatArray],
) -> WeightedMetric:
    def compute_one_vs_rest(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
        classes = get_scored_classes(probabilities.shape[1])
        by_class = [compute_binary(probabilities[:, label], labels == label, weights) for label in classes]
        return compute_defined_mean(np.stack(by_class, axis=1))

    return compute_one_vs_rest


compute_roc_auc = _make_one_vs_rest_metric(_compute_binary_auc)
compute_sensitivity = _make_one_vs_rest_metric(_compute_binary_sensitivity)


def compute_pairwise_auc(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    """Return the mean, over pairs (i, j) of classes present, of the AUC of log p_i - log p_j on their images.

    If one probability is 0, the log ratio is infinite. If both are, it is undefined: it lies between the infinite
    ratios and ties with every finite one. Substituting a finite value in either case would make the result depend on
    the temperature and the logit offsets.
    """
    indices_by_class = {label: np.flatnonzero(labels == label) for label in np.unique(labels)}
    total, pair_count = np.zeros((2, len(weights)))
    for first, second in combinations(indices_by_class, 2):
        indices = np.concatenate([indices_by_class[first], indices_by_class[second]])
        with np.errstate(divide="ignore", invalid="ignore"):
            log_probabilities = np.log(probabilities[indices[:, None], [first, second]].astype(np.float64))
            log_ratios = (log_probabilities[:, 0] - log_probabilities[:, 1]).clip(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)
        # Ranking the undefined ratios once below and once above the finite ones counts each such pair as half.
        substitutes = [-_LOG_RATIO_BOUND / 2, _LOG_RATIO_BOUND / 2] if np.isnan(log_ratios).any() else [0]
        areas = [
            _compute_binary_auc(np.nan_to_num(log_ratios, nan=value), labels[indices] == first, weights[:, indices])
            for value in substitutes
        ]
        area = np.mean(areas, axis=0)
        total += np.nan_to_num(area)
        pair_count += ~np.isnan(area)
    return divide_or_nan(total, pair_count)


def _count_by_class(
    probabilities: FloatArray, labels: IntArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the true-positive, actual and predicted counts, each of shape [resample_count, class_count]."""
    class_count, predicted = probabilities.shape[1], probabilities.argmax(axis=1)
    # The weights are summed once for each occupied cell of the confusion matrix.
    cells = labels.astype(np.int64) * class_count + predicted
    order = np.argsort(cells)
    start_indices = np.flatnonzero(np.diff(cells[order], prepend=-1))
    cell_weights = np.add.reduceat(weights.T[order], start_indices, axis=0)
    actual_classes, predicted_classes = np.divmod(cells[order[start_indices]], class_count)
    counts = np.zeros((3, class_count, len(weights)))
    is_correct = actual_classes == predicted_classes
    counts[0, actual_classes[is_correct]] = cell_weights[is_correct]
    np.add.at(counts[1], actual_classes, cell_weights)
    np.add.at(counts[2], predicted_classes, cell_weights)
    true_positives, actual, predicted_counts = np.ascontiguousarray(counts.transpose(0, 2, 1))
    return true_positives, actual, predicted_counts


def compute_f1(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    true_positives, actual, predicted = _count_by_class(probabilities, labels, weights)
    classes = get_scored_classes(probabilities.shape[1])
    return compute_defined_mean(divide_or_nan(2 * true_positives, actual + predicted)[:, classes], actual[:, classes])


def compute_macro_f1(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    true_positives, actual, predicted = _count_by_class(probabilities, labels, weights)
    return compute_defined_mean(divide_or_nan(2 * true_positives, actual + predicted))


def compute_accuracy(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    return compute_defined_mean((probabilities.argmax(axis=1) == labels).astype(np.float64), weights)


def compute_balanced_accuracy(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    true_positives, actual, _ = _count_by_class(probabilities, labels, weights)
    return compute_defined_mean(divide_or_nan(true_positives, actual))


def compute_specificity(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    true_positives, actual, predicted = _count_by_class(probabilities, labels, weights)
    by_class = 1 - divide_or_nan(predicted - true_positives, weights.sum(axis=1, keepdims=True) - actual)
    return compute_defined_mean(by_class[:, get_scored_classes(probabilities.shape[1])])


def compute_quadratic_kappa(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    actual, predicted = labels.astype(np.float64), probabilities.argmax(axis=1).astype(np.float64)
    total = weights.sum(axis=1)
    observed = total * (weights @ (actual - predicted) ** 2)
    # The sum of w_a w_b (actual_a - predicted_b)² over all pairs of images, expanded into moments.
    expected = total * (weights @ (actual**2 + predicted**2)) - 2 * (weights @ actual) * (weights @ predicted)
    return 1 - divide_or_nan(observed, expected)


def compute_calibration_error(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    confidences = probabilities.max(axis=1).astype(np.float64)
    bin_indices = np.clip(np.ceil(confidences * CALIBRATION_BIN_COUNT).astype(int) - 1, 0, CALIBRATION_BIN_COUNT - 1)
    errors = confidences - (probabilities.argmax(axis=1) == labels)
    error_by_bin = _sum_by_index(bin_indices, weights * errors, CALIBRATION_BIN_COUNT)
    return divide_or_nan(np.abs(error_by_bin).sum(axis=1), weights.sum(axis=1))


def compute_brier_score(probabilities: FloatArray, labels: IntArray, weights: FloatArray) -> FloatArray:
    classes = get_scored_classes(probabilities.shape[1])
    errors = probabilities[:, classes].astype(np.float64) - (labels[:, None] == classes)
    return compute_defined_mean((errors**2).sum(axis=1), weights)
