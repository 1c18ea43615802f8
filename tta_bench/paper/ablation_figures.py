"""The paper's Figures 3, 4 and 5: FunOTTA over its grid, its ensemble size and its filter."""

import numpy as np

from tta_bench.collect.figures.base import (
    COLORS,
    CaptionedFigure,
    add_caption,
    add_legend,
    build_first_stream_tables,
    create_subplots,
    get_line_style,
    get_plotted_columns,
)
from tta_bench.collect.figures.search import get_first_stream_scores
from tta_bench.collect.options import resolve_rules
from tta_bench.collect.report.captions import describe_selection
from tta_bench.collect.results import SweepResults
from tta_bench.metrics import METRICS
from tta_bench.records import RECORDED_METRICS
from tta_bench.storage.sweep_index import AlgorithmGrid

_BAR_WIDTH = 0.4


def _list_funotta_rows(results: SweepResults) -> list[AlgorithmGrid]:
    return [grid for grid in results.algorithm_grids if grid.algorithm in {"funotta", "funotta-equations"}]


def plot_grid_gains(results: SweepResults) -> CaptionedFigure | None:
    """Plot the distribution of FunOTTA's gain over its settings and seeds, on each target."""
    grid = next((grid for grid in _list_funotta_rows(results) if grid.searched > 1), None)
    if grid is None:
        return None
    backbones, (columns, omission_note) = results.index.backbones, get_plotted_columns(results)
    scores = get_first_stream_scores(results)
    scores = scores[(scores["algorithm"] == grid.label) & scores["is_searched"]]
    figure, axes_grid = create_subplots(len(backbones), 2, 1.5 + 0.75 * len(columns), 2.8)
    for backbone, panels in zip(backbones, axes_grid, strict=True):
        runs = scores[scores["backbone"] == backbone]
        for axes, metric in zip(panels, RECORDED_METRICS, strict=True):
            gains = runs[metric] - runs[f"unadapted_{metric}"]
            axes.boxplot(
                [
                    gains[(runs["source"] == column.source) & (runs["target"] == column.target)].dropna()
                    for column in columns
                ],
                tick_labels=[column.title for column in columns],
                patch_artist=True,
                boxprops={"facecolor": COLORS[5]},
                medianprops={"color": "black"},
            )
            axes.axhline(0, color="black", linewidth=0.8)
            axes.set(title=backbone, ylabel=f"change in {METRICS[metric].title}, points")
    description = f"{grid.title} against the source model, over {grid.searched} settings and all seeds.{omission_note}"
    return add_caption(results, "settings", figure, description)


def plot_ensemble_size(results: SweepResults) -> CaptionedFigure | None:
    """Plot FunOTTA's scores against its setting `members`, on each target."""
    grids = (
        grid for grid in _list_funotta_rows(results) if len({settings["members"] for settings in grid.settings}) > 1
    )
    if (grid := next(grids, None)) is None:
        return None
    backbone, (columns, omission_note) = results.index.backbones[-1], get_plotted_columns(results)
    scores = get_first_stream_scores(results)
    scores = scores[(scores["algorithm"] == grid.label) & (scores["backbone"] == backbone) & scores["is_searched"]]
    scores = scores.assign(members=[grid.settings[index]["members"] for index in scores["settings_index"]])
    sizes = sorted({settings["members"] for settings in grid.settings[: grid.searched]})
    figure, axes_grid = create_subplots(1, 2, 4.5, 3.2)
    for axes, metric in zip(axes_grid[0], RECORDED_METRICS, strict=True):
        for column_index, column in enumerate(columns):
            runs = scores[(scores["source"] == column.source) & (scores["target"] == column.target)]
            means = runs.groupby("members")[metric].mean().reindex(sizes)
            axes.plot(list(map(str, sizes)), means, marker="o", label=column.title, **get_line_style(column_index))
        axes.set(xlabel="ensemble size N", ylabel=f"{METRICS[metric].title}, %")
    add_legend(figure, axes_grid[0])
    return add_caption(
        results, "ensemble-size", figure, f"{grid.title} on {backbone}; means over seeds.{omission_note}"
    )


def plot_filter_comparison(results: SweepResults) -> CaptionedFigure | None:
    """Plot FunOTTA's scores with each of its filters, from two rows that differ in no other fixed setting."""
    grids = [grid for grid in _list_funotta_rows(results) if grid.changed.keys() <= {"filter"}]
    labels_by_filter = {
        grid.settings[grid.default]["filter"]: grid.label
        for grid in reversed(grids)
        if grid.algorithm == grids[0].algorithm
    }
    if len(labels_by_filter) < 2:
        return None
    table = build_first_stream_tables(results, resolve_rules((), results.index)[0])[-1]
    rows, (columns, omission_note) = {row.algorithm_grid.label: row for row in table.rows}, get_plotted_columns(results)
    figure, axes_grid = create_subplots(1, 2, 1.5 + 0.75 * len(columns), 3.2)
    for axes, metric in zip(axes_grid[0], RECORDED_METRICS, strict=True):
        for filter_index, (name, label) in enumerate(sorted(labels_by_filter.items())):
            cells = [rows[label].cells[column, metric] for column in columns]
            means, stds = np.array([(cell.mean, cell.std or 0) for cell in cells], dtype=float).T
            positions = np.arange(len(cells)) + _BAR_WIDTH * (filter_index - 0.5)
            axes.bar(positions, means, _BAR_WIDTH, yerr=stds, color=COLORS[filter_index], label=f"{name} filter")
        axes.set_xticks(range(len(columns)), [column.title for column in columns])
        axes.set(ylabel=f"{METRICS[metric].title}, %")
    add_legend(figure, axes_grid[0])
    description = f"FunOTTA on {table.backbone}; mean and standard deviation over seeds. {describe_selection(table)}"
    return add_caption(results, "filters", figure, description + omission_note)
