"""Plots and saves figures. A `plot_` function returns None for a sweep that lacks the runs it shows."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tta_bench.collect.figures import images, predictions, scores, search
from tta_bench.collect.figures.base import CaptionedFigure, list_adapting_algorithms
from tta_bench.collect.figures.ranks import plot_rank_diagrams
from tta_bench.collect.options import ReportOptions, resolve_metrics
from tta_bench.collect.reference import Reference
from tta_bench.collect.results import SweepResults
from tta_bench.core.file_io import open_atomic
from tta_bench.storage.sweep_index import AlgorithmGrid

__all__ = [
    "CaptionedFigure",
    "add_data_notice",
    "get_featured_algorithm",
    "plot_figures",
    "plot_rank_diagrams",
    "save_figures",
]


def get_featured_algorithm(results: SweepResults, preferred_name: str | None) -> AlgorithmGrid | None:
    """Return the first reported row of the registered name `preferred_name`, or else the last that adapts."""
    grids = list_adapting_algorithms(results)
    return next((grid for grid in grids if grid.algorithm == preferred_name), grids[-1] if grids else None)


def add_data_notice(figure: CaptionedFigure, results: SweepResults, reference: Reference | None) -> CaptionedFigure:
    """Append to the caption how the sweep's data differ from the reference's."""
    notice = reference.describe_data(results) if reference else ""
    return replace(figure, caption=f"{figure.caption} {notice}".strip())


def plot_figures(results: SweepResults, options: ReportOptions, reference: Reference | None) -> list[CaptionedFigure]:
    """Plot the figures that apply. Reports get shared, so real images appear only with `options.show_images`."""
    show_images = options.show_images or results.index.synthetic
    preferred_name = reference.featured_algorithm if reference and not options.algorithms else None
    featured = get_featured_algorithm(results, preferred_name)
    metric = resolve_metrics(options.metrics, results.index)[0]
    figures = [
        scores.plot_gains(results, options),
        scores.plot_transfer_matrices(results, options),
        predictions.plot_stream_accuracy(results),
        search.plot_sensitivity(results, metric),
        search.plot_search_budget(results, metric),
        *(reference.plot_figures(results) if reference else ()),
        images.plot_site_samples(results, show_images),
        images.plot_corrected_errors(results, featured) if featured and show_images else None,
        predictions.plot_accuracy_by_confidence(results, featured) if featured else None,
        predictions.plot_confusion_matrices(results, featured) if featured else None,
        predictions.plot_reliability_diagram(results),
        predictions.plot_class_distributions(results),
    ]
    return [add_data_notice(figure, results, reference) for figure in figures if figure]


def save_figures(figures: Iterable[CaptionedFigure], directory: Path) -> None:
    """Write each figure as PDF and PNG. A repeated name gets the suffix `-2`."""
    used_names: set[str] = set()
    for figure in figures:
        name = figure.name
        while name in used_names:
            name += "-2"
        used_names.add(name)
        for extension in ("pdf", "png"):
            with open_atomic(directory / f"{name}.{extension}") as file:
                figure.save(file, extension)
