"""Point estimates of the metrics, mostly from scikit-learn.

Each takes `probabilities` [image_count, class_count] and `labels` [image_count], and returns a fraction, NaN where it
is undefined. Four use `weighted` with unit weights: the pairwise AUC and the calibration error, which scikit-learn
lacks, and AUC and F1, which a sweep computes for every run. scikit-learn takes a second to import and milliseconds to
validate each call, so it is imported lazily, and a worker never needs it.
"""

import math
from collections.abc import Iterable

import numpy as np
lazy from sklearn import metrics as sklearn_metrics

from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.metrics import weighted
from tta_bench.metrics.weighted import MAX_FALSE_POSITIVE_RATE, divide_or_nan, get_scored_classes

_COLLAPSED_SHARE = 0.98


def compute_defined_mean(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there is none."""
    return float(weighted.compute_defined_mean(np.fromiter(values, np.float64)))


def _compute_with_unit_weights(metric: weighted.WeightedMetric, probabilities: FloatArray, labels: IntArray) -> float:
    return float(metric(probabilities, labels, np.ones((1, len(labels))))[0])


def _list_separable_classes(labels: IntArray, class_count: int) -> list[int]:
    """Return the scored classes that have both positive and negative images."""
    counts = np.bincount(labels, minlength=class_count)
    return [label for label in get_scored_classes(class_count) if 0 < counts[label] < len(labels)]


def compute_roc_auc(probabilities: FloatArray, labels: IntArray) -> float:
    """Return the AUC of class 1 of two, or the unweighted one-vs-rest mean over the classes present."""
    return _compute_with_unit_weights(weighted.compute_roc_auc, probabilities, labels)


def compute_sensitivity(probabilities: FloatArray, labels: IntArray) -> float:
    """Return the highest sensitivity at a specificity of at least 95%, averaged as in `compute_roc_auc`."""
    by_class = []
    for label in _list_separable_classes(labels, probabilities.shape[1]):
        false_positive_rates, true_positive_rates, _ = sklearn_metrics.roc_curve(
            labels == label, probabilities[:, label], drop_intermediate=False
        )
        by_class.append(true_positive_rates[false_positive_rates <= MAX_FALSE_POSITIVE_RATE + 1e-12].max())
    return compute_defined_mean(by_class)


def compute_specificity_by_class(probabilities: FloatArray, labels: IntArray) -> FloatArray:
    """Return each class's one-vs-rest true-negative rate, shape [class_count]."""
    matrices = sklearn_metrics.multilabel_confusion_matrix(
        labels, probabilities.argmax(axis=1), labels=np.arange(probabilities.shape[1])
    )
    return divide_or_nan(matrices[:, 0, 0], matrices[:, 0].sum(axis=1))


def compute_specificity(probabilities: FloatArray, labels: IntArray) -> float:
    """Return the true-negative rate of class 1 of two, or the unweighted one-vs-rest mean."""
    by_class = compute_specificity_by_class(probabilities, labels)
    return compute_defined_mean(by_class[get_scored_classes(len(by_class))])


def compute_f1(probabilities: FloatArray, labels: IntArray) -> float:
    """Return the F1 of class 1 of two, or the mean over classes weighted by their image counts."""
    return _compute_with_unit_weights(weighted.compute_f1, probabilities, labels)


def compute_macro_f1(probabilities: FloatArray, labels: IntArray) -> float:
    return float(sklearn_metrics.f1_score(labels, probabilities.argmax(axis=1), average="macro"))


def compute_accuracy(probabilities: FloatArray, labels: IntArray) -> float:
    return float(sklearn_metrics.accuracy_score(labels, probabilities.argmax(axis=1)))


def compute_balanced_accuracy(probabilities: FloatArray, labels: IntArray) -> float:
    predicted = probabilities.argmax(axis=1)
    return float(sklearn_metrics.recall_score(labels, predicted, labels=np.unique(labels), average="macro"))


def compute_quadratic_kappa(probabilities: FloatArray, labels: IntArray) -> float:
    predicted, classes = probabilities.argmax(axis=1), np.arange(probabilities.shape[1])
    if len(np.union1d(labels, predicted)) == 1:
        return math.nan
    return float(sklearn_metrics.cohen_kappa_score(labels, predicted, labels=classes, weights="quadratic"))


def compute_brier_score(probabilities: FloatArray, labels: IntArray) -> float:
    """Return the mean squared error of class 1 of two, or its sum over the classes."""
    classes = get_scored_classes(probabilities.shape[1])
    one_hot, scores = (labels[:, None] == classes).astype(np.float64), probabilities[:, classes].astype(np.float64)
    return len(classes) * float(sklearn_metrics.mean_squared_error(one_hot, scores))


def compute_pairwise_auc(probabilities: FloatArray, labels: IntArray) -> float:
    return _compute_with_unit_weights(weighted.compute_pairwise_auc, probabilities, labels)


def compute_calibration_error(probabilities: FloatArray, labels: IntArray) -> float:
    return _compute_with_unit_weights(weighted.compute_calibration_error, probabilities, labels)


def is_collapsed(largest_predicted_share: float, largest_true_share: float = 0) -> bool:
    """Return whether nearly all images are assigned one class, although the labels are not that uniform."""
    return largest_predicted_share >= _COLLAPSED_SHARE and 1 - largest_predicted_share < (1 - largest_true_share) / 2
