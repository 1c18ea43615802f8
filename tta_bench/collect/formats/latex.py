"""LaTeX: a whole document, which needs booktabs and graphicx, or bare `tabular` environments, which need booktabs."""

from collections.abc import Iterable, Sequence

from tta_bench.collect.formats.text import replace_control_characters
from tta_bench.collect.table_layout import FormattedCell, TableLayout

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"†": r"$^\dagger$", "±": r"$\pm$", "–": "--", "→": r"$\rightarrow$"}
)
_RANK_TEMPLATES = {1: r"\textbf{%s}", 2: r"\underline{%s}", None: "%s"}
_LEGEND = (
    r"\textbf{Best} and \underline{second best} in a column; $^{*}$ $p \le 0.05$ and $^{**}$ $p \le 0.01$ between "
    "them, on (target, seed) pairs."
)
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=15mm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
"""


def escape_latex(text: str) -> str:
    return replace_control_characters(text).translate(_ESCAPES)


def _format_cell(cell: FormattedCell) -> str:
    text = _RANK_TEMPLATES[cell.rank] % escape_latex(cell.text)
    subscript = rf"_{{\pm {cell.std_text}}}" if cell.std_text else ""
    superscript = f"^{{{'*' * cell.star_count}}}" if cell.star_count else ""
    if subscript or superscript:
        text += f"${subscript}{superscript}$"
    return f"{text} {escape_latex(cell.suffix)}" if cell.suffix else text


def _format_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_caption(layout: TableLayout) -> str:
    return f"{escape_latex(layout.title)}. {escape_latex(layout.caption)}"


def _list_notes(layout: TableLayout) -> list[str]:
    notes = list(map(escape_latex, layout.notes))
    return [_LEGEND, *notes] if layout.has_ranks else notes


def _format_tabular(layout: TableLayout, comments: Sequence[str] = ()) -> str:
    names = [escape_latex(name) for _, group in layout.header for name in group]
    group_titles, group_rules, start = [], [], 1
    for title, group in layout.header:
        group_titles.append(rf"\multicolumn{{{len(group)}}}{{c}}{{{escape_latex(title)}}}")
        if title:
            group_rules.append(rf"\cmidrule(lr){{{start}-{start + len(group) - 1}}}")
        start += len(group)
    lines = [rf"\begin{{tabular}}{{l{'c' * (len(names) - 1)}}}", *(f"% {comment}" for comment in comments)]
    lines += [r"\toprule", _format_row(group_titles), "".join(group_rules), _format_row(names)]
    for section in layout.sections:
        lines.append(r"\midrule")
        if section.title:
            lines.append(rf"\multicolumn{{{len(names)}}}{{l}}{{\emph{{{escape_latex(section.title)}}}}} \\")
        lines += [_format_row(map(_format_cell, row)) for row in section.rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _format_table(layout: TableLayout) -> str:
    lines = [
        r"\begin{table}[!ht]\centering",
        rf"\caption{{{_format_caption(layout)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        _format_tabular(layout) + "}",
        r"\par\smallskip\raggedright\footnotesize " + " ".join(_list_notes(layout)),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def render_latex(layouts: Sequence[TableLayout], table_number: str = "") -> str:
    """Return a document. With the `table_number` 3, its tables are numbered 3a, 3b and so on."""
    numbering = f"\\renewcommand{{\\thetable}}{{{table_number}\\alph{{table}}}}\n" if table_number else ""
    return _PREAMBLE + numbering + "\\clearpage\n".join(map(_format_table, layouts)) + "\\end{document}\n"


def render_latex_tabular(layouts: Sequence[TableLayout]) -> str:
    r"""Return a `tabular` for each layout, for `\input`. Its caption and notes are comments."""
    return "\n".join(
        _format_tabular(layout, [_format_caption(layout), *_list_notes(layout)]) + "\n" for layout in layouts
    )
