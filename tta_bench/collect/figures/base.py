"""Subplots, colors, captions and saving, which all figures share."""

import io
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from tta_bench.collect.figures.fonts import ignore_missing_glyphs, set_fallback_fonts
from tta_bench.collect.options import ReportOptions
from tta_bench.collect.report.captions import SYNTHETIC_DATA_NOTICE, describe_experiment
from tta_bench.collect.results import Column, SweepResults
from tta_bench.collect.score_table import ScoreTable
from tta_bench.collect.table_builder import build_table_groups
from tta_bench.storage.sweep_index import UPPER_BOUND, AlgorithmGrid

COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#999999", "#F0E442")
"""Okabe and Ito's palette, which remains distinguishable with color blindness."""
MAX_PLOTTED_TARGETS = 12
_LINE_STYLES = ("-", "--", "-.", ":")
_CAPTION_CHARACTERS_PER_INCH = 17
_CAPTION_LINE_INCHES = 0.13
_DPI = 130


@dataclass(frozen=True)
class CaptionedFigure:
    """A figure, with the stem of its file name. The caption is drawn into the saved image."""

    name: str
    caption: str
    figure: Figure

    @cached_property
    def _png(self) -> bytes:
        """Add the caption, fix the layout, which takes longer than drawing, and render the figure."""
        width, height = self.figure.get_size_inches()
        lines = textwrap.wrap(self.caption, int(width * _CAPTION_CHARACTERS_PER_INCH))
        self.figure.supxlabel("\n".join(lines), fontsize=7.5, color="#444444")
        self.figure.set_figheight(height + _CAPTION_LINE_INCHES * len(lines))
        self.figure.set_dpi(_DPI)
        FigureCanvasAgg(self.figure)  # with one renderer, layout and drawing share the text measurements
        texts, buffer = self.figure.findobj(Text), io.BytesIO()
        for text in texts:
            text.set_parse_math(False)  # a $ in a site's name is text
        set_fallback_fonts(texts)
        with ignore_missing_glyphs():
            if layout_engine := self.figure.get_layout_engine():
                layout_engine.execute(self.figure)
            self.figure.set_layout_engine(None)
            self.figure.savefig(buffer, format="png", dpi=_DPI)
        return buffer.getvalue()

    def save(self, file: BinaryIO, extension: str) -> None:
        """Write the figure as `pdf` or `png`, with the same layout. Equal figures give equal bytes."""
        png = self._png
        if extension == "png":
            file.write(png)
            return
        with ignore_missing_glyphs():
            self.figure.savefig(file, format=extension, dpi=_DPI, metadata={"CreationDate": None})


def create_subplots(
    row_count: int, column_count: int, width: float, height: float, **subplot_options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its 2-D array of axes, each `width` by `height` inches."""
    figure = Figure((max(column_count * width, 7), row_count * height + 0.5), layout="constrained")
    axes_grid = figure.subplots(row_count, column_count, squeeze=False, **subplot_options)
    for axes in axes_grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, axes_grid


def create_panels(count: int, max_column_count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Return a figure and `count` axes, wrapped into rows."""
    column_count = min(count, max_column_count)
    figure, axes_grid = create_subplots(math.ceil(count / column_count), column_count, width, height)
    for unused_axes in axes_grid.flat[count:]:
        unused_axes.remove()
    return figure, list(axes_grid.flat[:count])


def add_legend(figure: Figure, panels: Sequence[Axes]) -> None:
    """Add one legend above the panels, with each label once."""
    artists: list[Any] = [*(*axes.lines, *axes.containers, *axes.collections) for axes in panels]
    handles = {str(artist.get_label()): artist for artist in artists if not str(artist.get_label()).startswith("_")}
    longest = max(map(len, handles), default=0)
    column_count = max(int(figure.get_figwidth() / (0.7 + 0.075 * longest)), 1)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=column_count, frameon=False)
    figure.set_figheight(figure.get_figheight() + 0.22 * (math.ceil(len(handles) / column_count) - 1))


def get_line_style(index: int) -> dict[str, Any]:
    """Return the color and line style of the series with this index."""
    cycle_index, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": _LINE_STYLES[cycle_index % len(_LINE_STYLES)]}


def make_figure_name(*parts: str) -> str:
    """Join `parts` into a file stem that contains no path separator."""
    return re.sub(r"[^\w-]+", "-", "-".join(parts))


def add_caption(results: SweepResults, kind: str, figure: Figure, description: str) -> CaptionedFigure:
    """Name a figure `<sweep>-<kind>`, and complete `description` with the facts of the sweep."""
    index = results.index
    sentences = [
        SYNTHETIC_DATA_NOTICE if index.synthetic else "",
        description,
        f"From {results.source_name}; protocol {index.protocol}.",
        describe_experiment(results),
    ]
    return CaptionedFigure(make_figure_name(index.name, kind), " ".join(filter(None, sentences)), figure)


def build_first_stream_tables(
    results: SweepResults, rule: str, criterion: str = "auc", metrics: Sequence[str] = ()
) -> list[ScoreTable]:
    """Return each backbone's table on the first stream. `criterion` and `metrics` are those of `ReportOptions`."""
    groups = build_table_groups(results, ReportOptions([rule], criterion, metrics))
    return groups[0] if groups else []


def list_adapting_algorithms(results: SweepResults) -> list[AlgorithmGrid]:
    """Return the reported rows, without the source model and the upper bound."""
    return [grid for grid in results.algorithm_grids if grid.algorithm not in {"source", UPPER_BOUND}]


def get_plotted_columns(results: SweepResults) -> tuple[list[Column], str]:
    """Return the targets that get a panel of their own, and a caption sentence if there are more."""
    note = f" The first {MAX_PLOTTED_TARGETS} targets are shown; --target selects others."
    return results.columns[:MAX_PLOTTED_TARGETS], note if len(results.columns) > MAX_PLOTTED_TARGETS else ""
