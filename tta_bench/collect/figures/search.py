"""Figures of a hyperparameter search: sensitivity to each setting, and the expected best score by budget."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tta_bench.collect.aggregation import compute_expected_maximum
from tta_bench.collect.figures.base import (
    COLORS,
    CaptionedFigure,
    add_caption,
    add_legend,
    create_panels,
    get_line_style,
    list_adapting_algorithms,
)
from tta_bench.collect.results import SweepResults
from tta_bench.collect.scores import build_scores, compute_run_metric
from tta_bench.metrics import METRICS
from tta_bench.storage.sweep_index import AlgorithmGrid

_MAX_CATEGORY_COUNT = 6
_LOG_SCALE_RATIO = 50


def get_first_stream_scores(results: SweepResults) -> pd.DataFrame:
    """Return the rows of `build_scores` on the reported targets and the first stream."""
    scores = build_scores(results)
    scores = scores[(scores["role"] == "target") & (scores["stream"] == results.index.streams[0])]
    columns = [(column.source, column.target) for column in results.columns]
    return scores[pd.MultiIndex.from_frame(scores[["source", "target"]]).isin(columns)]


def _load_values(results: SweepResults, metric: str) -> pd.DataFrame:
    """Return `get_first_stream_scores` with `metric` as the column `value`."""
    scores = get_first_stream_scores(results)
    return scores.assign(value=compute_run_metric(results, scores, metric))


def _pivot_means(scores: pd.DataFrame, backbone: str, grid: AlgorithmGrid) -> pd.DataFrame:
    """Return the mean `value` over seeds as settings by targets, NaN where a seed failed."""
    runs = scores[(scores["backbone"] == backbone) & (scores["algorithm"] == grid.label) & scores["is_searched"]]
    means = runs.groupby(["settings_index", "source", "target"], as_index=False)[["value"]].mean(skipna=False)
    return means.pivot(index="settings_index", columns=["source", "target"], values="value").dropna(axis=1, how="all")


def _plot_setting(axes: Axes, values: Sequence[Any], means: pd.Series, is_sampled: bool) -> None:
    distinct_values = list({repr(value): value for value in values}.values())
    is_numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
    if is_numeric and (is_sampled or len(distinct_values) > _MAX_CATEGORY_COUNT):
        axes.scatter(values, means, s=12, color=COLORS[0])
        if min(values) > 0 and max(values) > _LOG_SCALE_RATIO * min(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        return
    categories = sorted(distinct_values) if is_numeric else distinct_values
    positions = np.array([categories.index(value) for value in values])
    axes.scatter(positions, means, s=12, color=COLORS[0])
    category_means = means.groupby(positions).mean()
    axes.plot(category_means.index, category_means, color=COLORS[1])
    axes.set_xticks(range(len(categories)), [f"{value:.3g}" if is_numeric else str(value) for value in categories])
    axes.margins(x=0.15)


def plot_sensitivity(results: SweepResults, metric: str = "auc") -> CaptionedFigure | None:
    """Plot the mean of `metric` against each setting that an algorithm's search varies."""
    backbone, scores, series = results.index.backbones[-1], _load_values(results, metric), []
    metric_title = METRICS[metric].title
    for grid in list_adapting_algorithms(results):
        means = _pivot_means(scores, backbone, grid).mean(axis="columns", skipna=False).dropna()
        settings = [grid.settings[settings_index] for settings_index in means.index]
        for name in dict.fromkeys(*trial for trial in settings):
            values = [trial.get(name, "default") for trial in settings]
            if len(set(map(repr, values))) > 1:
                series.append((grid, name, values, means))
    if not series:
        return None
    figure, panels = create_panels(len(series), 4, 2.7, 2.2)
    for axes, (grid, name, values, means) in zip(panels, series, strict=True):
        _plot_setting(axes, values, means, is_sampled=grid.search == "random")
        axes.set(title=grid.title, xlabel=name, ylabel=f"{metric_title}, %")
        axes.ticklabel_format(axis="y", useOffset=False)
    description = (
        f"{metric_title} of {backbone} against each searched setting, as a mean over targets and seeds. A dot is one "
        "set of settings, and on a grid the line joins their means. Settings that failed are left out."
    )
    return add_caption(results, "sensitivity", figure, description)


def plot_search_budget(results: SweepResults, metric: str = "auc") -> CaptionedFigure | None:
    """Plot each algorithm's expected best value of `metric` against the number of trials."""
    grids, metric_title, sign = list_adapting_algorithms(results), METRICS[metric].title, METRICS[metric].sign
    if not any(grid.searched > 1 for grid in grids) or (scores := _load_values(results, metric)).empty:
        return None
    figure, panels = create_panels(len(results.index.backbones), 2, 4.5, 3.4)
    for axes, backbone in zip(panels, results.index.backbones, strict=True):
        for grid_index, grid in enumerate(grids):
            means = sign * _pivot_means(scores, backbone, grid)
            if means.empty:
                continue
            trials = means.fillna(means.min()).loc[grid.trial_indices or means.index]
            expected = sign * np.mean([compute_expected_maximum(target) for target in trials.to_numpy().T], axis=0)
            trial_counts, style = np.arange(1, len(expected) + 1), get_line_style(grid_index)
            axes.plot(trial_counts, expected, label=grid.title, marker="o", markevery=[-1], markersize=4, **style)
        runs = scores[scores["backbone"] == backbone].drop_duplicates(["source", "target", "seed"])
        unadapted = runs.assign(value=compute_run_metric(results, runs, metric, unadapted=True))
        source_score = unadapted.groupby(["source", "target"])["value"].mean().mean()
        axes.axhline(source_score, color="black", linestyle=":", linewidth=1, label="Source")
        axes.set(title=backbone, xlabel="trials", ylabel=f"expected best {metric_title}, %")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, panels)
    description = (
        f"The expected best {metric_title} of that many trials, sampled without replacement from those that ran and "
        "chosen with each target's labels; means over targets. A curve ends at its method's budget, where it equals "
        "the oracle that chooses by this metric. A failed trial counts as the worst one."
    )
    return add_caption(results, "budget", figure, description)
