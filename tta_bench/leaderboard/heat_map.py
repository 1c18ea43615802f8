"""The heat map of algorithms by shifts."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from tta_bench.collect.figures.base import CaptionedFigure, make_figure_name
from tta_bench.collect.table_layout import format_number, format_signed
from tta_bench.leaderboard import captions, ranking
from tta_bench.leaderboard.results import BackboneResults
from tta_bench.leaderboard.tasks import TASKS

_COLOR_LIMIT = 10
"""In points. It is fixed, so that the figures of different runs can be compared."""
_CELL_WIDTH_INCHES, _CELL_HEIGHT_INCHES = 0.5, 0.22


def plot_heat_map(results: BackboneResults, stream: str, notes: Sequence[str]) -> CaptionedFigure:
    """Plot each algorithm's change of AUC on each shift, with a panel for each task and the rows in order of rank."""
    runs = ranking.select_runs(results, stream)
    changes = ranking.average_seeds(runs, "change_auc")
    ranks = ranking.rank_algorithms(changes)
    changes, source_scores = changes.loc[ranks.index], ranking.average_source_scores(runs, "auc")
    summary = ranking.summarize_shifts(changes)[["mean", "worst"]].where(ranks.notna(), axis="index")
    panels = [("All shifts", summary, ["Mean", "Worst"])]
    for task_name, group in groupby(changes.columns, lambda shift: shift[0]):
        shifts = list(group)
        labels = [f"{shift[2]}\nAUC {format_number(source_scores[shift])}" for shift in shifts]
        panels.append((f"{TASKS[task_name].title}\nfrom {shifts[0][1]}", changes[shifts], labels))

    widths = [len(labels) for _, _, labels in panels]
    size = max(_CELL_WIDTH_INCHES * sum(widths) + 2.6, 7), _CELL_HEIGHT_INCHES * len(ranks) + 2.3
    figure = Figure(size, layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)[0]
    images = [_draw_panel(axes, *panel) for axes, panel in zip(all_axes, panels, strict=True)]
    row_labels = [
        results.algorithm_grids[label].title + (" (not ranked)" if math.isnan(rank) else "")
        for label, rank in zip(ranks.index, ranks, strict=True)
    ]
    all_axes[0].set_yticks(range(len(ranks)), row_labels, fontsize=8.5)
    shrink = min(1, 15 / len(ranks))
    color_bar = figure.colorbar(images[0], ax=all_axes, extend="both", shrink=shrink, aspect=25, pad=0.015)
    color_bar.ax.tick_params(labelsize=8)
    figure.suptitle(f"Change of AUC from the source model, in points: {results.backbone}", fontweight="bold")
    caption = (
        f"Means over seeds, on the {stream} stream. Blue is a gain. Each target's label gives the source model's AUC "
        f"on it. {captions.describe_protocol(results)}"
    )
    name = make_figure_name("heat-map", results.backbone, *([] if stream == "shuffled" else [stream]))
    return CaptionedFigure(name, " ".join([caption, *notes]), figure)


def _draw_panel(axes: Axes, title: str, changes: pd.DataFrame, labels: list[str]) -> AxesImage:
    values = changes.to_numpy(dtype=float)
    image = axes.imshow(values, cmap="RdBu", norm=Normalize(-_COLOR_LIMIT, _COLOR_LIMIT), aspect="auto")
    for (row_index, column_index), value in np.ndenumerate(values):
        if not math.isnan(value):
            color = "white" if abs(value) > 0.6 * _COLOR_LIMIT else "black"
            axes.text(
                column_index,
                row_index,
                format_signed(value),
                ha="center",
                va="center",
                size=7.5,
                color=color,
                in_layout=False,
            )
    axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
    axes.set_title(title, fontsize=8.5)
    axes.tick_params(length=0)
    axes.spines[:].set_color("#bbbbbb")
    return image
