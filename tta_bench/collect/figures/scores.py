"""Figures of selected scores: gains over the source model, and the source-by-target heat map."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from tta_bench.collect.figures.base import (
    COLORS,
    CaptionedFigure,
    add_caption,
    add_legend,
    build_first_stream_tables,
    create_panels,
    create_subplots,
    list_adapting_algorithms,
)
from tta_bench.collect.options import ReportOptions, resolve_metrics, resolve_rules
from tta_bench.collect.report.captions import describe_selection
from tta_bench.collect.results import SweepResults
from tta_bench.collect.score_table import ScoreTable
from tta_bench.collect.scores import compute_run_metric
from tta_bench.collect.table_builder import build_table_groups
from tta_bench.core.arrays import FloatArray
from tta_bench.metrics import METRICS

_RULE_LABELS = {
    "default": "default settings",
    "source-val": "chosen on the source's validation images",
    "leave-one-out": "chosen with the other targets' labels",
    "oracle": "chosen with the target's labels",
}
_BAR_GROUP_HEIGHT = 0.8
_MAX_GAIN_METRICS = 2
_MAX_ANNOTATED_CELLS = 400


def _pivot_gains(table: ScoreTable, label: str, metric: str) -> pd.DataFrame:
    """Return an algorithm's gains over the source model on the same images, as targets by seeds."""
    runs = table.runs[(table.runs["algorithm"] == label) & (table.runs["metric"] == metric)]
    unadapted = compute_run_metric(table.results, runs, metric, unadapted=True)
    gains = runs.assign(gain=runs["value"] - unadapted).dropna(subset="gain")
    return gains.pivot(index=["source", "target"], columns="seed", values="gain")


def _plot_gain_bars(
    axes: Axes, gains: list[pd.DataFrame], positions: FloatArray, height: float, color: str, label: str
) -> None:
    by_target = [matrix.mean(axis="columns") for matrix in gains]
    axes.barh(positions, [means.mean() for means in by_target], height, color=color, label=label)
    for position, matrix, means in zip(positions, gains, by_target, strict=True):
        axes.scatter(means, np.full(len(means), position), s=7, color="#333333", alpha=0.6, linewidths=0, zorder=3)
        by_seed = matrix.dropna(axis="columns").mean()
        if len(by_seed) > 1:
            half_width = stats.t.ppf(0.975, len(by_seed) - 1) * stats.sem(by_seed.to_numpy())
            axes.errorbar(by_seed.mean(), position, xerr=half_width, color="black", linewidth=0.8, capsize=2)


def plot_gains(results: SweepResults, options: ReportOptions | None = None) -> CaptionedFigure | None:
    """Plot each algorithm's mean gain over the source model, under `options.rules` or else `default` and `oracle`."""
    options = options or ReportOptions()
    grids = list_adapting_algorithms(results)
    if not grids or not results.records:
        return None
    has_search = any(grid.searched > 1 for grid in grids)
    rules = resolve_rules(options.rules or ["default", "oracle"], results.index) if has_search else ["default"]
    metrics = resolve_metrics(options.metrics, results.index)[:_MAX_GAIN_METRICS]
    tables_by_rule = [build_first_stream_tables(results, rule, options.criterion, metrics) for rule in rules]
    bar_height = _BAR_GROUP_HEIGHT / max(len(rules), 2)
    figure, axes_grid = create_subplots(len(tables_by_rule[0]), len(metrics), 4, 0.9 + 0.3 * len(grids), sharey=True)
    for rule_index, tables in enumerate(tables_by_rule):
        positions = np.arange(len(grids)) + bar_height * (rule_index - (len(rules) - 1) / 2)
        for table, panels in zip(tables, axes_grid, strict=True):
            for axes, metric in zip(panels, metrics, strict=True):
                gains = [_pivot_gains(table, grid.label, metric) for grid in grids]
                _plot_gain_bars(axes, gains, positions, bar_height, COLORS[rule_index], _RULE_LABELS[table.rule])
                axes.axvline(0, color="black", linewidth=0.8)
                title = f"{table.backbone}: change in {METRICS[metric].title}"
                axes.set(title=title, xlabel="points over the source model")
                axes.set_yticks(range(len(grids)), [grid.title for grid in grids])
    axes_grid[0, 0].invert_yaxis()
    add_legend(figure, axes_grid[0])
    description = f"Means over targets and seeds, on the {tables_by_rule[0][0].stream} stream. Dots are the targets."
    if rules != ["default"]:
        criterion = "each metric" if options.criterion == "each" else METRICS[options.criterion].title
        description += f" Settings are chosen by {criterion}."
    if len(results.index.seeds) > 1:
        description += " Whiskers are 95% t intervals of the mean, over seeds."
    return add_caption(results, "gains", figure, description)


def draw_heat_map(axes: Axes, matrix: pd.DataFrame, limits: tuple[float, float], number_format: str) -> None:
    """Draw `matrix` with its index and columns as tick labels, and with each value as text."""
    values = matrix.to_numpy(dtype=float)
    axes.imshow(values, cmap="Blues", vmin=limits[0], vmax=limits[1], aspect="auto")
    axes.set_yticks(range(len(matrix.index)), matrix.index)
    has_long_labels = sum(map(len, matrix.columns)) > 20
    axes.set_xticks(range(len(matrix.columns)), matrix.columns)
    if has_long_labels:
        axes.tick_params("x", labelrotation=40, labelrotation_mode="xtick")
    for (row_index, column_index), value in np.ndenumerate(values):
        if np.isfinite(value) and values.size <= _MAX_ANNOTATED_CELLS:
            color = "white" if value > (limits[0] + 2 * limits[1]) / 3 else "black"
            text = format(value, number_format)
            axes.text(column_index, row_index, text, ha="center", va="center", fontsize=8, color=color)


def plot_transfer_matrices(results: SweepResults, options: ReportOptions) -> CaptionedFigure | None:
    """Plot each algorithm's first metric as a source-by-target heat map, for the scheme `all-pairs`."""
    if results.index.scheme != "all-pairs" or not results.records:
        return None
    rules = resolve_rules(options.rules, results.index)[:1]
    table_options = ReportOptions(rules, options.criterion, options.metrics, average_over=options.average_over)
    table = build_table_groups(results, table_options)[0][-1]
    metric = table.metrics[0]
    matrices = {}
    for row in table.rows:
        means = [(column.source, column.target, row.cells[column, metric].mean) for column in table.target_columns]
        frame = pd.DataFrame(means, columns=["source", "target", "mean"]).astype({"mean": float})
        matrices[row.algorithm_grid.label] = frame.pivot(index="source", columns="target", values="mean")
    stacked = pd.concat(matrices.values())
    limits = stacked.min().min(), stacked.max().max()
    source_count, target_count = next(iter(matrices.values())).shape
    figure, panels = create_panels(len(matrices), 3, 1.6 + 0.5 * target_count, 1.5 + 0.35 * source_count)
    for axes, row, matrix in zip(panels, table.rows, matrices.values(), strict=True):
        draw_heat_map(axes, matrix, limits, ".1f")
        axes.set(title=row.algorithm_grid.title, xlabel="target", ylabel="source")
    description = (
        f"{METRICS[metric].title} of {table.backbone} in percent; means over seeds. {describe_selection(table)}"
    )
    return add_caption(results, "matrix", figure, description)
