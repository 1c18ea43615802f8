"""One module for each value of `--format`. HTML also takes figures, and CSV and JSON take records."""

from collections.abc import Callable, Sequence

from tta_bench.collect.formats import latex, markdown, text
from tta_bench.collect.table_layout import TableLayout

LAYOUT_RENDERERS: dict[str, Callable[[Sequence[TableLayout]], str]] = {
    "text": text.render_text,
    "markdown": markdown.render_markdown,
    "latex": latex.render_latex,
    "latex-tabular": latex.render_latex_tabular,
}
