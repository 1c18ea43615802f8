"""`--report recalibration`: how much of each method's change is a temperature and a constant offset of the logits."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import log_softmax, softmax

from tta_bench.collect.report import captions
from tta_bench.collect.report.cells import get_table_fields
from tta_bench.collect.score_table import ScoreRow, ScoreTable
from tta_bench.collect.table_layout import MISSING_VALUE_TEXT, FormattedCell, Report, Section, format_signed
from tta_bench.core.arrays import FloatArray
from tta_bench.metrics import METRICS, compute_metric
from tta_bench.records import Predictions
from tta_bench.storage.sweep_index import UPPER_BOUND

_GROUPS = {  # field prefix: header, metrics
    "method": ("Adapted", ("auc", "f1", "pairwise-auc")),
    "recalibrated": ("Recalibrated source", ("auc", "f1")),
    "second_softmax": ("Second softmax", ("auc",)),
}
_FIELDS = {f"{group}_{metric}": (group, metric) for group, (_, metrics) in _GROUPS.items() for metric in metrics}
_DESCRIPTION = (
    "Changes from the source model in points, averaged over targets and seeds. The recalibrated source is the source "
    "model with the temperature and the constant logit offsets that best imitate the method's predictions on each "
    "target. It is fitted without labels, and its pairwise AUC is the source model's. The last column scores the "
    "method's probabilities after a second softmax, with the same settings."
)


def recalibrate(probabilities: FloatArray, reference: FloatArray) -> FloatArray:
    """Return softmax(scale * log(probabilities) + offsets), with the least cross-entropy to `reference`.

    Both arguments and the result have the shape [image_count, class_count]. The scale is not negative.
    """
    logits = np.log(probabilities.astype(np.float64).clip(np.finfo(np.float32).smallest_subnormal))
    class_count = logits.shape[1]

    def compute_log_probabilities(parameters: FloatArray) -> FloatArray:
        return np.asarray(log_softmax(parameters[0] * logits + parameters[1:], axis=1))

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        log_probabilities = compute_log_probabilities(parameters)
        residuals = np.exp(log_probabilities) * reference.sum(axis=1, keepdims=True) - reference
        gradient = np.append((residuals * logits).sum(), residuals.sum(axis=0))
        return float(-(reference * log_probabilities).sum() / len(logits)), gradient / len(logits)

    identity, bounds = np.append(1.0, np.zeros(class_count)), [(0, None), *[(None, None)] * class_count]
    parameters = minimize(compute_loss_and_gradient, identity, jac=True, method="L-BFGS-B", bounds=bounds).x
    # Normalizing again would break the ties between saturated float32 probabilities.
    return probabilities if np.array_equal(parameters, identity) else np.exp(compute_log_probabilities(parameters))


def _compute_run_changes(predictions: Predictions, settings_index: int) -> dict[str, float]:
    """Return one run's change from the source model in points, for each of `_FIELDS` that is defined."""
    probabilities = predictions.probabilities[settings_index]
    variants = {
        "method": probabilities,
        "recalibrated": recalibrate(predictions.unadapted, probabilities),
        "second_softmax": softmax(probabilities, axis=1),
    }
    changes = {}
    for field, (group, metric) in _FIELDS.items():
        score = compute_metric(metric, variants[group], predictions.labels)
        source_score = compute_metric(metric, predictions.unadapted, predictions.labels)
        if score is not None and source_score is not None:
            changes[field] = 100 * (score - source_score)
    return changes


def _compute_mean_changes(table: ScoreTable, row: ScoreRow) -> dict[str, float | None]:
    """Return the mean of each of `_FIELDS` over the runs in the row's average, or None if one of them is unreadable."""

    @cache
    def load_changes(key: str, settings_index: int) -> dict[str, float]:
        predictions = table.results.load_predictions(key)
        return _compute_run_changes(predictions, settings_index) if predictions else {}

    means: dict[str, float | None] = {}
    for field, (_, metric) in _FIELDS.items():
        table_metric = metric.removeprefix("pairwise-")  # both AUCs are defined on the same targets
        changes = [
            load_changes(key, cell.settings_index).get(field, math.nan)
            for cell in (row.cells[column, table_metric] for column in table.results.columns)
            for seed, key in cell.record_keys.items()
            if seed in row.cells[table.average_column, table_metric].values and cell.settings_index is not None
        ]
        mean = fmean(changes or [math.nan])
        means[field] = None if math.isnan(mean) else mean
    return means


def build_recalibration_report(tables: Sequence[ScoreTable]) -> Report:
    """Return algorithms by changes, for one stream and selection rule."""
    sections, records = [], []
    for table in tables:
        rows = []
        for row in table.rows:
            grid = row.algorithm_grid
            if grid.algorithm == UPPER_BOUND:
                continue
            changes = _compute_mean_changes(table, row)
            records.append(get_table_fields(table) | {"algorithm": grid.label} | changes)
            cells = (
                FormattedCell(MISSING_VALUE_TEXT if value is None else format_signed(value), value)
                for value in changes.values()
            )
            rows.append([FormattedCell(grid.title), *cells])
        sections.append(Section(table.title, rows))
    header = [
        ("", ["Method"]),
        *((title, [METRICS[name].title for name in names]) for title, names in _GROUPS.values()),
    ]
    notes = [*captions.list_excluded_runs(table) for table in tables]
    if len(tables[0].results.index.classes) == 2:
        notes.append("With two classes, recalibration moves only the threshold, so it changes the F1 and not the AUC.")
    return Report([captions.create_layout(tables[0], header, sections, "recalibration", _DESCRIPTION, notes)], records)
