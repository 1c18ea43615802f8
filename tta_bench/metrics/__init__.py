"""The metric registry, and scoring by metric name."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.metrics import classification, weighted

GRADE_COUNT = 5
FIRST_REFERABLE_GRADE = 2


@dataclass(frozen=True)
class Metric:
    """A score of predicted probabilities against labels.

    Attributes:
        title: The column header.
        compute: The point estimate; see `classification`.
        compute_weighted: The same metric for many bootstrap resamples at once; see `weighted`.
        lower_is_better: The direction in which selection and ranking order the values.
        is_ordinal: Whether the class indices must be in order of severity.
        is_referable: Whether the grades are first merged into non-referable and referable.
    """

    title: str
    compute: Callable[[FloatArray, IntArray], float]
    compute_weighted: weighted.WeightedMetric
    lower_is_better: bool = False
    is_ordinal: bool = False
    is_referable: bool = False

    @property
    def sign(self) -> int:
        """The factor that makes a higher value better."""
        return -1 if self.lower_is_better else 1

    def get_inapplicable_reason(self, class_count: int, has_severity_order: bool) -> str | None:
        """Return why the metric is undefined for such a dataset, or None if it applies."""
        if self.is_referable and class_count != GRADE_COUNT:
            return f"it requires the five grades of diabetic retinopathy, and the dataset has {class_count} classes"
        if self.is_ordinal and not has_severity_order and class_count > 2:
            return "the severity order of the classes is unknown; list them, least severe first, under dataset.grades"
        return None

    def map_classes(self, probabilities: FloatArray, labels: IntArray) -> tuple[FloatArray, IntArray]:
        """Return the probabilities and labels in the classes that `compute` expects."""
        if self.is_referable:
            probabilities = np.add.reduceat(probabilities.astype(np.float64), [0, FIRST_REFERABLE_GRADE], axis=1)
            labels = (labels >= FIRST_REFERABLE_GRADE).astype(int)
        return probabilities, labels


def _make_referable_metric(title: str, metric: Metric) -> Metric:
    return Metric(title, metric.compute, metric.compute_weighted, is_ordinal=True, is_referable=True)


METRICS = {
    "auc": Metric("AUC", classification.compute_roc_auc, weighted.compute_roc_auc),
    "f1": Metric("F1", classification.compute_f1, weighted.compute_f1),
    "pairwise-auc": Metric("Pairwise AUC", classification.compute_pairwise_auc, weighted.compute_pairwise_auc),
    "accuracy": Metric("Accuracy", classification.compute_accuracy, weighted.compute_accuracy),
    "macro-f1": Metric("Macro F1", classification.compute_macro_f1, weighted.compute_macro_f1),
    "balanced-accuracy": Metric(
        "Bal. acc.", classification.compute_balanced_accuracy, weighted.compute_balanced_accuracy
    ),
    "kappa": Metric("Kappa", classification.compute_quadratic_kappa, weighted.compute_quadratic_kappa, is_ordinal=True),
    "ece": Metric(
        "ECE", classification.compute_calibration_error, weighted.compute_calibration_error, lower_is_better=True
    ),
    "brier": Metric("Brier", classification.compute_brier_score, weighted.compute_brier_score, lower_is_better=True),
    "sensitivity": Metric("Sens. at 95% spec.", classification.compute_sensitivity, weighted.compute_sensitivity),
    "specificity": Metric("Specificity", classification.compute_specificity, weighted.compute_specificity),
}
METRICS |= {
    "referable-auc": _make_referable_metric("Ref. AUC", METRICS["auc"]),
    "referable-f1": _make_referable_metric("Ref. F1", METRICS["f1"]),
    "referable-sensitivity": _make_referable_metric("Ref. sens. at 95% spec.", METRICS["sensitivity"]),
    "referable-specificity": _make_referable_metric("Ref. specificity", METRICS["specificity"]),
}


def compute_metric(
    name: str,
    probabilities: FloatArray,
    labels: IntArray,
    folds: IntArray | None = None,
) -> float | None:
    """Return a metric as a fraction, or None where it is undefined.

    Args:
        name: A key of `METRICS`.
        probabilities: Shape [image_count, class_count].
        labels: Class indices, shape [image_count].
        folds: Fold indices, shape [image_count]. Each fold is scored separately, and the defined scores are averaged.
    """
    metric = METRICS[name]
    probabilities, labels = metric.map_classes(probabilities, labels)
    if not np.isfinite(probabilities).all():
        return None
    masks = _make_fold_masks(np.zeros_like(labels) if folds is None else folds)
    value = classification.compute_defined_mean([metric.compute(probabilities[mask], labels[mask]) for mask in masks])
    return None if np.isnan(value) else value


def compute_weighted_metric(
    name: str,
    probabilities: FloatArray,
    labels: IntArray,
    weights: FloatArray,
    folds: IntArray,
) -> FloatArray:
    """Return `compute_metric` for each row of `weights` [resample_count, image_count], NaN where it is undefined."""
    metric = METRICS[name]
    probabilities, labels = metric.map_classes(probabilities, labels)
    by_fold = [
        metric.compute_weighted(probabilities[mask], labels[mask], weights[:, mask]) for mask in _make_fold_masks(folds)
    ]
    return weighted.compute_defined_mean(np.stack(by_fold, axis=1))


def _make_fold_masks(folds: IntArray) -> list[weighted.BoolArray]:
    return [folds == fold for fold in np.unique(folds)]
