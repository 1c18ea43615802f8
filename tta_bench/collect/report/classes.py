"""`--report classes`: per-class scores and confusion matrices."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
lazy from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from tta_bench.collect.predictions import load_subgroup_predictions
from tta_bench.collect.report import captions
from tta_bench.collect.report.cells import get_table_fields
from tta_bench.collect.score_table import ScoreCell, ScoreTable
from tta_bench.collect.table_layout import FormattedCell, Report, Section, format_number_cell
from tta_bench.metrics import compute_metric
from tta_bench.metrics.classification import compute_specificity_by_class
from tta_bench.records import Predictions

MAX_DISPLAYED_CLASS_COUNT = 20
"""With more classes, a confusion matrix is in CSV and JSON only."""
_SCORE_TITLES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "f1": "F1",
    "auc": "AUC",
}


def compute_class_scores(predictions: Predictions, settings_index: int, classes: Sequence[str]) -> pd.DataFrame:
    """Return a row for each true class: `images`, the one-vs-rest scores in percent, and `predicted_<class>` counts."""
    probabilities, labels = predictions.probabilities[settings_index], predictions.labels
    predicted, class_indices = probabilities.argmax(axis=1), np.arange(len(classes))
    precision, sensitivity, f1, image_counts = precision_recall_fscore_support(
        labels, predicted, labels=class_indices, average=None, zero_division=np.nan
    )
    areas = [
        compute_metric("auc", np.stack([1 - scores, scores], axis=1), (labels == index).astype(int), predictions.folds)
        for index, scores in enumerate(probabilities.T)
    ]
    specificity = compute_specificity_by_class(probabilities, labels)
    fractions = np.array([sensitivity, specificity, precision, f1, areas], dtype=float).T
    matrix = confusion_matrix(labels, predicted, labels=class_indices)
    columns = ["images", *_SCORE_TITLES, *(f"predicted_{name}" for name in classes)]
    return pd.DataFrame(np.column_stack([image_counts, 100 * fractions, matrix]), index=list(classes), columns=columns)


def compute_mean_class_scores(table: ScoreTable, cell: ScoreCell) -> pd.DataFrame | None:
    """Return the mean of `compute_class_scores` over a cell's seeds, or None if it has no predictions."""
    loaded = (load_subgroup_predictions(table.results, key, table.subgroup) for key in cell.record_keys.values())
    if cell.settings_index is None or not (seeds := list(filter(None, loaded))):
        return None
    by_seed = [
        compute_class_scores(predictions, cell.settings_index, table.results.index.classes) for predictions in seeds
    ]
    return pd.concat(by_seed).groupby(level=0, sort=False).mean()


def build_class_report(tables: Sequence[ScoreTable]) -> Report:
    """Return a section for each backbone and target, with a row for each algorithm and true class."""
    classes = tables[0].results.index.classes
    matrix_classes = classes if len(classes) <= MAX_DISPLAYED_CLASS_COUNT else []
    displayed = [*_SCORE_TITLES, *(f"predicted_{name}" for name in matrix_classes)]
    sections, records = [], []
    for table, column in product(tables, tables[0].results.columns):
        rows = []
        for row in table.rows:
            grid, cell = row.algorithm_grid, row.cells[column, table.metrics[0]]
            if (scores := compute_mean_class_scores(table, cell)) is None:
                continue
            fields = get_table_fields(table) | {
                "source": column.source,
                "algorithm": grid.label,
                "target": column.target,
            }
            for name, values in zip(classes, scores.to_dict("records"), strict=True):
                records.append(
                    fields
                    | {"class": name, "n": len(cell.values)}
                    | {str(field): value for field, value in values.items()}
                )
                names = FormattedCell(grid.title), FormattedCell(name), format_number_cell(values["images"], 0)
                rows.append([*names, *(format_number_cell(values[field]) for field in displayed)])
        if rows:
            sections.append(Section(f"{table.title}: {column.title}", rows))
    header = [("", ["Method", "Class", "Images"]), ("One against the rest", list(_SCORE_TITLES.values()))]
    if matrix_classes:
        header.append(("Predicted as", matrix_classes))
    description = (
        "Each true class's scores in percent, and its row of the confusion matrix in images; means over seeds. All but "
        "the AUC are of the most probable class."
    )
    notes = [*captions.list_excluded_runs(table) for table in tables]
    return Report([captions.create_layout(tables[0], header, sections, "by class", description, notes)], records)
