"""Figures that show images. They read the files from the paths at which the sweep found them."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from tta_bench.collect.figures.base import CaptionedFigure, add_caption, create_subplots, get_plotted_columns
from tta_bench.collect.figures.predictions import list_plotted_sites, load_default_predictions
from tta_bench.collect.predictions import find_site_indices
from tta_bench.collect.results import SweepResults
from tta_bench.core.arrays import ImageArray
from tta_bench.core.errors import InputError
from tta_bench.data.images.preprocess import BACKGROUND_THRESHOLD, Preprocessing
from tta_bench.storage.site_files import read_site_file
from tta_bench.storage.sweep_index import AlgorithmGrid

_HISTOGRAM_IMAGE_COUNT = 32
_SHOWN_IMAGE_COUNT = 4
_THUMBNAIL_SIZE = 160
_CHANNEL_COLORS = ("#D55E00", "#009E73", "#0072B2")


def _load_thumbnails(paths: Iterable[str]) -> list[ImageArray]:
    """Return the images, or an empty list if one cannot be read."""
    try:
        return list(map(Preprocessing(size=_THUMBNAIL_SIZE, fit="pad"), map(str, paths)))
    except InputError:
        return []


def _plot_channel_histograms(axes: Axes, images: list[ImageArray]) -> None:
    pixels = np.concatenate([image.reshape(-1, 3) for image in images])
    foreground = pixels[pixels.mean(axis=1) > BACKGROUND_THRESHOLD]
    pixel_count, bin_edges = max(len(foreground), 1), np.arange(0, 257, 8)
    for channel, color in zip(foreground.T, _CHANNEL_COLORS, strict=True):
        axes.stairs(np.histogram(channel, bin_edges)[0] / pixel_count, bin_edges, color=color)
    means = " / ".join(f"{mean:.0f}" for mean in foreground.sum(axis=0) / pixel_count)
    axes.set(yticks=[], xticks=[0, 128, 255], xlabel=f"mean {means}")


def plot_site_samples(results: SweepResults, show_images: bool) -> CaptionedFigure | None:
    """Plot each uncorrupted site's color histograms, and with `show_images` four of its images."""
    images_by_site = {}
    for site, _ in list_plotted_sites(results):
        if not site.corruption:  # its files are the uncorrupted images
            site_file = read_site_file(results.output_directory, site.key)
            # A site is sorted by file hash, so its first images are a random sample.
            images_by_site[site.name] = _load_thumbnails(site_file.paths[:_HISTOGRAM_IMAGE_COUNT] if site_file else ())
    if not images_by_site or not all(images_by_site.values()):
        return None
    figure, axes_grid = create_subplots(2 if show_images else 1, len(images_by_site), 2.1, 2.1)
    for panels, (name, images) in zip(axes_grid.T, images_by_site.items(), strict=True):
        _plot_channel_histograms(panels[-1], images)
        if show_images:
            shown = (images * _SHOWN_IMAGE_COUNT)[:_SHOWN_IMAGE_COUNT]
            panels[0].imshow(np.vstack([np.hstack(shown[:2]), np.hstack(shown[2:])]))
            panels[0].axis("off")
        panels[0].set_title(name, fontsize=11)
    description = (
        f"Red, green and blue of up to {_HISTOGRAM_IMAGE_COUNT} random images a site, before preprocessing, without "
        "the background."
    )
    return add_caption(results, "sites", figure, description)


def plot_corrected_errors(results: SweepResults, grid: AlgorithmGrid) -> CaptionedFigure | None:
    """Show the source model's most confident errors that an algorithm corrects, on each uncorrupted target."""
    classes, summaries = results.index.classes, []
    columns = [
        column for column in get_plotted_columns(results)[0] if not results.target_sites[column.target].corruption
    ]
    if not columns:
        return None
    figure, axes_grid = create_subplots(_SHOWN_IMAGE_COUNT // 2, 2 * len(columns), 1.5, 2.1)
    for axes in axes_grid.flat:
        axes.axis("off")
    for column_index, column in enumerate(columns):
        site_file = read_site_file(results.output_directory, results.target_sites[column.target].key)
        if site_file is None or not (seeds := load_default_predictions(results, grid, column)):
            continue
        predictions = seeds[0]
        confidences, predicted = predictions.unadapted.max(axis=1), predictions.unadapted.argmax(axis=1)
        was_correct = predicted == predictions.labels
        is_correct = predictions.probabilities[grid.default].argmax(axis=1) == predictions.labels
        corrected = np.flatnonzero(is_correct & ~was_correct)
        shown = corrected[np.argsort(-confidences[corrected], kind="stable")[:_SHOWN_IMAGE_COUNT]]
        thumbnails = _load_thumbnails(site_file.paths[find_site_indices(predictions, site_file)[shown]])
        panels = axes_grid[:, 2 * column_index : 2 * column_index + 2].flat
        for axes, index, pixels in zip(panels, shown, thumbnails, strict=False):
            axes.imshow(pixels)
            prediction = f"predicted {classes[predicted[index]]} ({confidences[index]:.2f})"
            axes.set_title(f"{column.title}\n{prediction}\nlabel {classes[predictions.labels[index]]}", fontsize=8)
        summaries.append(f"{column.title} {len(corrected)} and {(was_correct & ~is_correct).sum()}")
    description = (
        f"The most confident errors of {results.index.backbones[-1]} that {grid.title} corrects at its default, first "
        f"seed. Errors corrected and errors introduced: {'; '.join(summaries)}."
    )
    return add_caption(results, "corrections", figure, description) if summaries else None
