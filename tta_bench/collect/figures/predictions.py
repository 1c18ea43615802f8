"""Figures of predictions at the default settings, on the last backbone and the first stream."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr
lazy from sklearn.metrics import confusion_matrix

from tta_bench.collect.figures.base import (
    COLORS,
    MAX_PLOTTED_TARGETS,
    CaptionedFigure,
    add_caption,
    add_legend,
    create_panels,
    get_line_style,
    get_plotted_columns,
    list_adapting_algorithms,
)
from tta_bench.collect.figures.scores import draw_heat_map
from tta_bench.collect.report.classes import MAX_DISPLAYED_CLASS_COUNT
from tta_bench.collect.results import Column, SweepResults
from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.records import Predictions
from tta_bench.storage.sweep_index import AlgorithmGrid, SiteSummary

_QUANTILES = np.linspace(0.1, 1, 10)
_RELIABILITY_BIN_COUNT = 10
_WINDOWS_PER_STREAM = 5
_MAX_CURVE_POINTS = 200


def load_default_predictions(results: SweepResults, grid: AlgorithmGrid, column: Column) -> list[Predictions]:
    """Return the predictions of each seed whose default settings succeeded."""
    entries = results.get_entries(results.index.backbones[-1], results.index.streams[0], grid.label)
    keys = [entry.key for entry in entries if (entry.source, entry.target) == (column.source, column.target)]
    loaded = filter(None, map(results.load_predictions, keys))
    return [predictions for predictions in loaded if np.isfinite(predictions.probabilities[grid.default]).all()]


def _load_by_column(results: SweepResults, grid: AlgorithmGrid) -> dict[Column, list[Predictions]]:
    columns, _ = get_plotted_columns(results)
    return {column: seeds for column in columns if (seeds := load_default_predictions(results, grid, column))}


def _compute_moving_accuracy(probabilities: list[FloatArray], seeds: list[Predictions]) -> pd.Series:
    """Return the mean over seeds of the accuracy in a trailing window, indexed by the number of images seen."""
    is_correct = [
        scores.argmax(axis=1) == predictions.labels for scores, predictions in zip(probabilities, seeds, strict=True)
    ]
    image_count = min(map(len, is_correct))
    accuracies = pd.Series(
        100 * np.mean([mask[:image_count] for mask in is_correct], axis=0), range(1, image_count + 1)
    )
    moving = accuracies.rolling(max(image_count // _WINDOWS_PER_STREAM, 1)).mean().dropna()
    return moving.iloc[:: max(len(moving) // _MAX_CURVE_POINTS, 1)]


def plot_stream_accuracy(results: SweepResults) -> CaptionedFigure | None:
    """Plot each algorithm's moving accuracy against the number of images seen."""
    columns, omission_note = get_plotted_columns(results)
    curves: dict[Column, list[tuple[pd.Series, dict[str, Any]]]] = {}
    for column in columns:
        for grid_index, grid in enumerate(list_adapting_algorithms(results)):
            if seeds := load_default_predictions(results, grid, column):
                if column not in curves:
                    source_curve = _compute_moving_accuracy([predictions.unadapted for predictions in seeds], seeds)
                    curves[column] = [(source_curve, {"label": "Source", "color": "black", "linestyle": ":"})]
                curve = _compute_moving_accuracy(
                    [predictions.probabilities[grid.default] for predictions in seeds], seeds
                )
                curves[column].append((curve, {"label": grid.title, **get_line_style(grid_index)}))
    if not curves:
        return None
    figure, panels = create_panels(len(curves), 3, 3.4, 2.7)
    for axes, (column, styled_curves) in zip(panels, curves.items(), strict=True):
        for curve, style in styled_curves:
            axes.plot(curve.index, curve, linewidth=1.2, **style)
        axes.set(title=column.title, xlabel="images seen", ylabel="accuracy, %")
    add_legend(figure, panels)
    description = (
        f"Accuracy in a moving window of one fifth of the {results.index.streams[0]} stream, on "
        f"{results.index.backbones[-1]} at default settings; means over seeds.{omission_note}"
    )
    return add_caption(results, "stream", figure, description)


def _compute_accuracy_by_quantile(probabilities: FloatArray, labels: IntArray) -> FloatArray:
    order = np.argsort(entr(probabilities).sum(axis=1), kind="stable")
    is_correct = (probabilities.argmax(axis=1) == labels)[order]
    counts = np.ceil(_QUANTILES * len(labels) - 1e-9).astype(int)
    accuracies: FloatArray = 100 * is_correct.cumsum()[counts - 1] / counts
    return accuracies


def plot_accuracy_by_confidence(results: SweepResults, grid: AlgorithmGrid) -> CaptionedFigure | None:
    """Plot the accuracy on the images of lowest entropy, for one algorithm and the source model."""
    if not (seeds_by_column := _load_by_column(results, grid)):
        return None
    figure, panels = create_panels(len(seeds_by_column), 3, 3.2, 2.6)
    for axes, (column, seeds) in zip(panels, seeds_by_column.items(), strict=True):
        unadapted = [_compute_accuracy_by_quantile(predictions.unadapted, predictions.labels) for predictions in seeds]
        adapted = [
            _compute_accuracy_by_quantile(predictions.probabilities[grid.default], predictions.labels)
            for predictions in seeds
        ]
        axes.plot(_QUANTILES, np.mean(unadapted, axis=0), marker="o", color=COLORS[0], label="Source")
        axes.plot(_QUANTILES, np.mean(adapted, axis=0), marker="s", color=COLORS[1], label=grid.title)
        axes.set(title=column.title, xlabel="share with the lowest entropy", ylabel="accuracy, %")
    add_legend(figure, panels)
    description = (
        f"Accuracy by confidence quantile on {results.index.backbones[-1]}, at default settings; means over seeds."
        f"{get_plotted_columns(results)[1]}"
    )
    return add_caption(results, "confidence", figure, description)


def plot_confusion_matrices(results: SweepResults, grid: AlgorithmGrid) -> CaptionedFigure | None:
    """Plot one algorithm's confusion matrix on each target, as a percentage of each true class."""
    classes = results.index.classes
    if len(classes) > MAX_DISPLAYED_CLASS_COUNT or not (seeds_by_column := _load_by_column(results, grid)):
        return None
    side = 1.6 + 0.33 * len(classes)
    figure, panels = create_panels(len(seeds_by_column), 3, side + 0.07 * max(map(len, classes)), side)
    for axes, (column, seeds) in zip(panels, seeds_by_column.items(), strict=True):
        labels = np.concatenate([predictions.labels for predictions in seeds])
        predicted = np.concatenate([predictions.probabilities[grid.default].argmax(axis=1) for predictions in seeds])
        counts = pd.DataFrame(confusion_matrix(labels, predicted, labels=np.arange(len(classes))), classes, classes)
        draw_heat_map(axes, 100 * counts.div(counts.sum(axis="columns"), axis="index"), (0, 100), ".0f")
        axes.set(title=column.title.replace(" → ", "\n→ "), xlabel="predicted class", ylabel="true class")
    description = (
        f"Predictions of {grid.title} on {results.index.backbones[-1]} at default settings, in percent of each true "
        f"class, over all seeds.{get_plotted_columns(results)[1]}"
    )
    return add_caption(results, "confusion", figure, description)


def plot_reliability_diagram(results: SweepResults) -> CaptionedFigure | None:
    """Plot accuracy against confidence in bins of equal size, for each algorithm."""
    curves = []
    for grid in results.algorithm_grids:
        confidences, is_correct = [], []
        for predictions in (*load_default_predictions(results, grid, column) for column in results.columns):
            confidences.append(predictions.probabilities[grid.default].max(axis=1))
            is_correct.append(predictions.probabilities[grid.default].argmax(axis=1) == predictions.labels)
        if confidences:
            points = np.column_stack([np.concatenate(confidences), np.concatenate(is_correct)])
            points = points[np.argsort(points[:, 0], kind="stable")]
            bins = np.array_split(points, min(_RELIABILITY_BIN_COUNT, len(points)))
            curves.append((grid.title, np.array([bin_points.mean(axis=0) for bin_points in bins])))
    if not curves:
        return None
    figure, panels = create_panels(len(curves), 4, 2.3, 2.2)
    for axes, (title, curve) in zip(panels, curves, strict=True):
        axes.plot([0, 1], [0, 1], color="#999999", linewidth=0.8)
        axes.plot(*curve.T, marker="o", markersize=4)
        axes.set(title=title, xlabel="confidence", ylabel="accuracy")
    description = f"Reliability on {results.index.backbones[-1]} at default settings, in tenths of all images."
    return add_caption(results, "reliability", figure, description)


def list_plotted_sites(results: SweepResults) -> list[tuple[SiteSummary, bool]]:
    """Return the source sites, then the first reported targets, each with whether it is a source only."""
    sources = [site for site in results.sites.values() if site.name not in results.target_sites]
    targets = list(dict.fromkeys(column.target for column in results.columns))[:MAX_PLOTTED_TARGETS]
    return [*((site, True) for site in sources), *((results.target_sites[name], False) for name in targets)]


def plot_class_distributions(results: SweepResults) -> CaptionedFigure:
    """Plot each site's class counts."""
    classes, sites = results.index.classes, list_plotted_sites(results)
    figure, panels = create_panels(len(sites), 4, 2.8, 2.4)
    for axes, (site, is_source) in zip(panels, sites, strict=True):
        bars = axes.bar(range(len(classes)), site.class_counts, color=COLORS[0] if is_source else COLORS[1])
        if len(classes) <= MAX_DISPLAYED_CLASS_COUNT:
            axes.bar_label(bars, fontsize=8)
            axes.set_xticks(range(len(classes)), classes)
            if sum(map(len, classes)) > 24:
                axes.tick_params("x", labelrotation=40, labelrotation_mode="xtick")
        axes.set(title=f"{site.name} (source)" if is_source else site.name, ylabel="images")
        axes.margins(y=0.12)
    return add_caption(results, "classes", figure, f"Images in each class.{get_plotted_columns(results)[1]}")
