"""Writes the paper's sweeps as its Tables 2 to 7 and Figures 2 to 8."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from tta_bench.collect.figures import (
    CaptionedFigure,
    add_data_notice,
    get_featured_algorithm,
    images,
    predictions,
    save_figures,
)
from tta_bench.collect.formats import html, latex, markdown, tabular, text
from tta_bench.collect.options import ReportOptions, resolve_rules
from tta_bench.collect.report import captions
from tta_bench.collect.report.cells import list_cell_records
from tta_bench.collect.report.recalibration import build_recalibration_report
from tta_bench.collect.report.scores import (
    build_score_layouts,
    format_row_header,
    format_score_cell,
    make_metric_header,
)
from tta_bench.collect.results import SweepResults
from tta_bench.collect.score_table import ScoreTable
from tta_bench.collect.table_builder import build_table_groups
from tta_bench.collect.table_layout import FormattedCell, Section, TableLayout, format_number_cell
from tta_bench.core.file_io import write_atomic
from tta_bench.paper.ablation_figures import plot_ensemble_size, plot_filter_comparison, plot_grid_gains
from tta_bench.paper.reference import FUNOTTA_PAPER
from tta_bench.storage.sweep_index import AlgorithmGrid

type _Plot = Callable[[SweepResults], CaptionedFigure | None]


def _bind_featured_algorithm(plot: Callable[[SweepResults, AlgorithmGrid], CaptionedFigure | None]) -> _Plot:
    def plot_featured_algorithm(results: SweepResults) -> CaptionedFigure | None:
        grid = get_featured_algorithm(results, FUNOTTA_PAPER.featured_algorithm)
        return plot(results, grid) if grid else None

    return plot_featured_algorithm


_MAIN_SWEEPS = ("table-3", "table-4")
_RECALIBRATION_SWEEPS = (*_MAIN_SWEEPS, "table-7")
_FIGURES: dict[int, tuple[_Plot, Sequence[str]]] = {
    2: (lambda results: images.plot_site_samples(results, show_images=True), _MAIN_SWEEPS),
    3: (plot_grid_gains, ["figure-3-dr", "figure-3-glaucoma"]),
    4: (plot_ensemble_size, ["figure-4-dr", "figure-4-glaucoma"]),
    5: (plot_filter_comparison, ["figure-5-dr", "figure-5-glaucoma"]),
    6: (_bind_featured_algorithm(images.plot_corrected_errors), _MAIN_SWEEPS),
    7: (_bind_featured_algorithm(predictions.plot_accuracy_by_confidence), _MAIN_SWEEPS),
    8: (predictions.plot_class_distributions, ["table-7"]),
}


def _build_paper_layouts(tables: Sequence[ScoreTable]) -> list[TableLayout]:
    layouts, results = build_score_layouts(tables), tables[0].results
    if results.index.dataset == "dr-ls" and len(results.columns) == 1 and len(tables) > 1:
        layouts[0] = build_side_by_side_layout(tables)
    return layouts


def _plot_paper_figures(sweeps: Mapping[str, SweepResults]) -> Iterator[CaptionedFigure]:
    for figure_number, (plot, sweep_names) in _FIGURES.items():
        for results in filter(None, map(sweeps.get, sweep_names)):
            if figure := plot(results):
                name = f"figure-{figure_number}-{results.index.dataset}"
                yield replace(add_data_notice(figure, results, FUNOTTA_PAPER), name=name)


def export_paper_results(sweeps: Mapping[str, SweepResults], directory: Path) -> str:
    """Write the tables, figures, `cells.csv` and `report.html`, and return the main tables as text."""
    count_layouts = [build_class_counts_layout(sweeps[name]) for name in _MAIN_SWEEPS if name in sweeps]
    layouts_by_file, main_layouts, all_layouts, all_tables = {"table-2": count_layouts}, [], [], []
    recalibration_layouts: list[TableLayout] = []
    for name, results in sweeps.items():
        if name.startswith("table-"):
            groups = build_table_groups(results, ReportOptions(rules=["all"], published=True), FUNOTTA_PAPER)
            layouts, rules = [*_build_paper_layouts(group) for group in groups], resolve_rules((), results.index)
            layouts_by_file[name] = [layout for rule in rules for layout in layouts if layout.rule == rule]
            if name in _RECALIBRATION_SWEEPS:
                reported = [group for rule in rules for group in groups if group[0].rule == rule]
                recalibration_layouts += [*build_recalibration_report(group).layouts for group in reported]
            main_layouts.append(layouts_by_file[name][0])
            all_layouts += layouts
            all_tables += [*group for group in groups]
    for name, layouts in (layouts_by_file | {"recalibration": recalibration_layouts}).items():
        write_atomic(directory / f"{name}.tex", latex.render_latex(layouts, table_number=name.partition("table-")[2]))
        write_atomic(directory / f"{name}.md", markdown.render_markdown(layouts))
    figures = list(_plot_paper_figures(sweeps))
    save_figures(figures, directory)
    write_atomic(directory / "cells.csv", tabular.render_csv(list_cell_records(all_tables)))
    write_atomic(directory / "report.html", html.render_html(all_layouts, figures, main_layouts[0].rule))
    return text.render_text([*count_layouts, *main_layouts])


def build_side_by_side_layout(tables: Sequence[ScoreTable]) -> TableLayout:
    """Return one target with the backbones as columns and their average, as in the paper's Table 7."""
    first, rows = tables[0], []
    (column,) = first.results.columns
    for algorithm_rows in zip(*(table.rows for table in tables), strict=True):
        cells = [format_score_cell(first, row, column, metric) for row in algorithm_rows for metric in first.metrics]
        for metric in first.metrics:
            means = [mean for row in algorithm_rows if (mean := row.cells[column, metric].mean) is not None]
            cells.append(format_number_cell(fmean(means) if len(means) == len(tables) else None))
        rows.append([*format_row_header(first, algorithm_rows[0]), *cells])
    titles = [*(table.backbone for table in tables), "Average"]
    header = [("", ["Method", "Settings"]), *make_metric_header(first, titles)]
    return captions.create_layout(first, header, [Section(column.title, rows)], notes=captions.list_all_notes(tables))


def build_class_counts_layout(results: SweepResults) -> TableLayout:
    """Return the sweep's class counts in the layout of the paper's Table 2."""
    index = results.index
    sites = [*index.source, *index.targets]
    header = [
        ("", ["Class"]),
        ("Source", [site.name for site in index.source]),
        ("Target", [site.name for site in index.targets]),
    ]
    rows = [[name, *(site.class_counts[label] for site in sites)] for label, name in enumerate(index.classes)]
    rows.append(["Total", *(sum(site.class_counts) for site in sites)])
    if any(sum(site.class_counts) < site.whole_size for site in sites):
        rows.append(["Before sampling", *(site.whole_size for site in sites)])
    sentences = [
        captions.SYNTHETIC_DATA_NOTICE if index.synthetic else "",
        f"Images used in each class; protocol {index.protocol}.",
        FUNOTTA_PAPER.describe_data(results),
    ]
    section = Section("", [[FormattedCell(str(value)) for value in row] for row in rows])
    return TableLayout(f"{index.dataset}: class counts", " ".join(filter(None, sentences)), header, [section])
