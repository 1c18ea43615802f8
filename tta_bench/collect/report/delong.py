"""DeLong's test of each algorithm's AUC against the baseline's, on each target of a two-class sweep."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tta_bench.collect.predictions import load_subgroup_predictions
from tta_bench.collect.report import captions
from tta_bench.collect.results import Column
from tta_bench.collect.score_table import ScoreCell, ScoreTable
from tta_bench.collect.significance import adjust_p_values_holm, compute_delong_test
from tta_bench.collect.table_layout import (
    MISSING_VALUE_TEXT,
    FormattedCell,
    Section,
    TableLayout,
    format_p_value,
    format_signed,
)
from tta_bench.storage.sweep_index import UPPER_BOUND


@dataclass
class DelongComparison:
    """The field names are keys of the JSON format. `difference` is in points, and `holm` is `p` after correction."""

    method: str
    other: str
    source: str
    target: str
    difference: float
    p: float
    holm: float | None = None


def _compare_cells(table: ScoreTable, cell: ScoreCell, other: ScoreCell) -> tuple[float, float] | None:
    """Return `compute_delong_test` on the seeds of both cells, or None unless they have the same independent images."""
    scores, images, labels = [], [], None
    for seed in sorted(cell.record_keys.keys() & other.record_keys.keys()):
        for compared_cell in (cell, other):
            predictions = load_subgroup_predictions(table.results, compared_cell.record_keys[seed], table.subgroup)
            if predictions is None or predictions.folds.any():
                return None
            if len(np.unique(predictions.groups)) < len(predictions.groups):
                return None
            order = np.argsort(predictions.images)
            scores.append(predictions.probabilities[compared_cell.settings_index, order, 1])
            images.append(predictions.images[order])
            labels = predictions.labels[order]
    if labels is None or not all(np.array_equal(file_hashes, images[0]) for file_hashes in images):
        return None
    return compute_delong_test(np.array(scores[::2]), np.array(scores[1::2]), labels)


def compute_delong_comparisons(table: ScoreTable) -> list[DelongComparison] | None:
    """Return the tests that are valid, or None unless a baseline was requested for the AUC of two classes."""
    baseline = table.baseline
    if not (table.options.baseline and baseline and "auc" in table.metrics and len(table.results.index.classes) == 2):
        return None
    comparisons = []
    for column in table.results.columns:
        family = []
        for row in table.rows:
            if row is baseline or row.algorithm_grid.algorithm == UPPER_BOUND:
                continue
            if result := _compare_cells(table, row.cells[column, "auc"], baseline.cells[column, "auc"]):
                labels = row.algorithm_grid.label, baseline.algorithm_grid.label
                family.append(DelongComparison(*labels, column.source, column.target, 100 * result[0], result[1]))
        adjusted_p_values = adjust_p_values_holm([comparison.p for comparison in family])
        for comparison, adjusted in zip(family, adjusted_p_values, strict=True):
            comparison.holm = adjusted
        comparisons += family
    return comparisons


def _format_cells(comparisons: Sequence[DelongComparison], label: str, column: Column) -> list[FormattedCell]:
    for comparison in comparisons:
        if (comparison.method, comparison.source, comparison.target) == (label, column.source, column.target):
            change = FormattedCell(format_signed(comparison.difference), comparison.difference)
            return [change, FormattedCell(format_p_value(comparison.holm), comparison.holm)]
    return [FormattedCell(MISSING_VALUE_TEXT)] * 2


def build_delong_layout(tables: Sequence[ScoreTable]) -> TableLayout | None:
    """Return algorithms by targets, with the change in AUC and its Holm-corrected p-value."""
    first, columns, sections = tables[0], tables[0].results.columns, []
    for table in tables:
        if (comparisons := compute_delong_comparisons(table)) is None:
            continue
        grids = [row.algorithm_grid for row in table.rows if row is not table.baseline]
        rows = [
            [FormattedCell(grid.title), *[*_format_cells(comparisons, grid.label, column) for column in columns]]
            for grid in grids
            if grid.algorithm != UPPER_BOUND
        ]
        if rows:
            sections.append(Section(table.title, rows))
    if not sections:
        return None
    description = (
        f"The change in AUC from {first.baseline_title} in points, with DeLong's test on the mean over seeds, "
        "corrected by Holm's method over the rows. It covers the sampling of images, not the variation between seeds."
    )
    note = (
        "The test requires independent images. It is left out for a target with several images of a patient or with "
        "duplicates (use --bootstrap there), or whose images differ between seeds."
    )
    header = [("", ["Method"]), *((column.title, ["Change", "p"]) for column in columns)]
    subtitle = f"DeLong's test against {first.baseline_title}"
    return captions.create_layout(first, header, sections, subtitle, description, [note])
