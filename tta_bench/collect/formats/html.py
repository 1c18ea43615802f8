"""One self-contained HTML page."""

import base64
import io
from collections.abc import Sequence

from tta_bench.collect.figures import CaptionedFigure
from tta_bench.collect.table_layout import TableLayout
from tta_bench.resources.rendering import render_template


def _encode_figure(figure: CaptionedFigure) -> dict[str, str]:
    buffer = io.BytesIO()
    figure.save(buffer, "png")
    return {"caption": figure.caption, "png": base64.b64encode(buffer.getvalue()).decode()}


def render_html(layouts: Sequence[TableLayout], figures: Sequence[CaptionedFigure], initial_rule: str) -> str:
    """Return a page with a switch between the layouts' selection rules, which starts at `initial_rule`."""
    return render_template(
        "report.html",
        layouts=layouts,
        rules=list(dict.fromkeys(layout.rule for layout in layouts if layout.rule)),
        initial_rule=initial_rule,
        figures=list(map(_encode_figure, figures)),
    )
