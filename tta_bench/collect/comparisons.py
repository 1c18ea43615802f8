"""The paired tests between the rows of a score table."""

from collections.abc import Sequence

import pandas as pd

from tta_bench.collect.bootstrap import compute_confidence_interval
from tta_bench.collect.score_table import ScoreRow, ScoreTable
from tta_bench.collect.significance import (
    Comparison,
    adjust_p_values_holm,
    compare_algorithms,
    get_star_count,
    pivot_values,
)
from tta_bench.metrics import METRICS
from tta_bench.storage.sweep_index import UPPER_BOUND


def add_comparisons(table: ScoreTable) -> None:
    """Fill `table.best_against_second` and `table.against_baseline`, and add stars to the best averages."""
    for metric in table.metrics:
        matrix = pivot_values(table.runs[table.runs["metric"] == metric])
        table.best_against_second += _test_best_against_second(table, matrix, metric)
        table.against_baseline += _test_against_baseline(table, matrix, metric)


def _compare_rows(
    table: ScoreTable, matrix: pd.DataFrame, metric: str, rows: Sequence[ScoreRow], other: ScoreRow
) -> list[Comparison]:
    averages = {row.algorithm_grid.label: row.cells[table.average_column, metric] for row in rows}
    other_average = other.cells[table.average_column, metric]
    comparisons = compare_algorithms(matrix, metric, list(averages), other.algorithm_grid.label)
    for comparison in comparisons:
        if table.backbone in table.results.index.one_model:
            comparison.p_pairs = None  # the seeds would count one model several times
        average = averages[comparison.method]
        if (
            average.bootstrap_samples is not None
            and other_average.bootstrap_samples is not None
            and average.values.keys() == other_average.values.keys()
        ):
            differences = average.bootstrap_samples - other_average.bootstrap_samples
            comparison.interval = compute_confidence_interval(differences)
    return comparisons


def _test_best_against_second(table: ScoreTable, matrix: pd.DataFrame, metric: str) -> list[Comparison]:
    sign = METRICS[metric].sign
    ranked_rows = [row for row in table.rows if row.cells[table.average_column, metric].rank]
    if len(ranked_rows) < 2:
        return []
    best, second, *_ = sorted(ranked_rows, key=lambda row: row.cells[table.average_column, metric].rank or 0)
    comparisons = _compare_rows(table, matrix, metric, [best], second)
    for comparison in comparisons:
        if sign * comparison.difference > 0:  # with runs missing, the common pairs can favor the second best
            best.cells[table.average_column, metric].star_count = get_star_count(comparison.p_pairs)
    return comparisons


def _test_against_baseline(table: ScoreTable, matrix: pd.DataFrame, metric: str) -> list[Comparison]:
    if table.baseline is None:
        return []
    rows = [row for row in table.rows if row is not table.baseline and row.algorithm_grid.algorithm != UPPER_BOUND]
    comparisons = _compare_rows(table, matrix, metric, rows, table.baseline)
    holm_pairs = adjust_p_values_holm([comparison.p_pairs for comparison in comparisons])
    holm_targets = adjust_p_values_holm([comparison.p_targets for comparison in comparisons])
    for comparison, *adjusted in zip(comparisons, holm_pairs, holm_targets, strict=True):
        comparison.holm_pairs, comparison.holm_targets = adjusted
    return comparisons
