"""The leaderboard's tables, and the same numbers as records for CSV."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from tta_bench.collect.report.captions import COLLAPSED_MARK
from tta_bench.collect.report.cost import summarize_costs
from tta_bench.collect.table_layout import (
    MISSING_VALUE_TEXT,
    FormattedCell,
    Header,
    Report,
    Section,
    TableLayout,
    format_interval,
    format_number_cell,
    format_signed,
)
from tta_bench.leaderboard import captions, ranking
from tta_bench.leaderboard.results import SHIFT_COLUMNS, BackboneResults
from tta_bench.leaderboard.tasks import TASKS
from tta_bench.metrics import METRICS

SELECTION_RULE = "default"
_COSTS = {  # name: header, decimals, unit
    "forward_passes": ("Forward", 1, 1),
    "backward_passes": ("Backward", 1, 1),
    "seconds_per_image": ("ms", 1, 1e-3),
}
_CHANGE_DESCRIPTION = (
    "The change from the source model in points, averaged over seeds for each shift. Mean and Worst are over the "
    "shifts, with equal weights."
)
_INTERVAL_DESCRIPTION = (
    "In brackets: the 95% Student's t interval of that mean, with each shift as one observation. The shifts of a task "
    "share their source models, so it understates the uncertainty on a new task."
)


def format_change_cell(value: float, interval: tuple[float, float] | None = None) -> FormattedCell:
    if math.isnan(value):
        return FormattedCell(MISSING_VALUE_TEXT)
    has_interval = interval is not None and not math.isnan(interval[0])
    return FormattedCell(format_signed(value), value, interval_text=format_interval(interval if has_interval else None))


def create_layout(
    results: BackboneResults,
    title: str,
    description: str,
    header: Header,
    sections: Sequence[Section],
    notes: Sequence[str] = (),
) -> TableLayout:
    """Return a layout whose caption ends with the protocol, and whose notes end with the missing runs."""
    caption = f"{description} {captions.describe_protocol(results)}"
    all_notes = [*notes, *captions.list_missing_runs(results)]
    return TableLayout(
        title, caption, header, [section for section in sections if section.rows], all_notes, SELECTION_RULE
    )


def build_ranking_report(results: BackboneResults, stream: str) -> Report:
    """Return the ranked table and the table by task, with a record for each row of the first."""
    runs = ranking.select_runs(results, stream)
    changes = ranking.average_seeds(runs, "change_auc")
    ranks, shift_counts = ranking.rank_algorithms(changes), changes.count(axis="columns")
    summaries = {}
    for metric in results.metrics:
        summary = ranking.summarize_shifts(ranking.average_seeds(runs, f"change_{metric}").where(changes.notna()))
        summaries[metric] = summary.where(summary.pop("shift_count") == shift_counts, axis="index")
    costs = summarize_costs(runs)
    collapsed_counts = runs.groupby("algorithm")["collapsed"].sum()
    rows: dict[bool, list[list[FormattedCell]]] = {True: [], False: []}
    records = []
    for label, rank in zip(ranks.index, ranks, strict=True):
        is_ranked = not math.isnan(rank)
        record: dict[str, Any] = {"backbone": results.backbone, "stream": stream, "algorithm": label}
        record |= {"rank": int(rank) if is_ranked else None, "shift_count": int(shift_counts[label])}
        cells = [
            FormattedCell(
                results.algorithm_grids[label].title, marks=COLLAPSED_MARK if collapsed_counts[label] else ""
            ),
            format_number_cell(rank, 0) if is_ranked else FormattedCell(f"{shift_counts[label]} shift(s)"),
        ]
        for metric, summary in summaries.items():
            values = summary.loc[label].to_dict()
            record |= {f"{metric}_{name}": value for name, value in values.items()}
            cells += [
                format_change_cell(values["mean"], (values["low"], values["high"])),
                format_change_cell(values["worst"]),
            ]
        cost_values = costs.loc[label].to_dict()
        cells += [
            format_number_cell(cost_values[name] / unit, decimals) for name, (_, decimals, unit) in _COSTS.items()
        ]
        records.append(record | cost_values | {"collapsed_run_count": int(collapsed_counts[label])})
        rows[is_ranked].append(cells)
    header: Header = [
        ("", ["Method", "Rank"]),
        *((METRICS[metric].title, ["Mean", "Worst"]) for metric in results.metrics),
        ("Cost", [title for title, _, _ in _COSTS.values()]),
    ]
    sections = [Section("", rows[True]), Section("not ranked", rows[False])]
    description = f"{_CHANGE_DESCRIPTION} The rank is by the mean change of AUC. {_INTERVAL_DESCRIPTION}"
    title = f"Leaderboard: {describe_scope(results, stream)}"
    notes = _list_ranking_notes(results, runs, has_unranked_rows=bool(rows[False]))
    layout = create_layout(results, title, description, header, sections, notes)
    return Report([layout, _build_task_layout(results, stream, changes.loc[ranks.index])], records)


def describe_scope(results: BackboneResults, stream: str) -> str:
    """Return a phrase such as "resnet50, 17 shifts in 5 tasks, shuffled stream"."""
    shifts = ranking.select_runs(results, stream)[SHIFT_COLUMNS].drop_duplicates()
    return f"{results.backbone}, {len(shifts)} shift(s) in {shifts['task'].nunique()} task(s), {stream} stream"


def _list_ranking_notes(results: BackboneResults, runs: pd.DataFrame, has_unranked_rows: bool) -> list[str]:
    keys = set(runs["key"])
    records = (record for _, sweep in results.sweeps for key, record in sweep.records.items() if key in keys)
    devices = sorted({f"{record.provenance.device} ({record.provenance.precision})" for record in records})
    notes = [
        "Cost: passes through the backbone and milliseconds for each target image, as if the method ran alone. The "
        f"times were measured on {', '.join(devices)}, possibly beside other jobs."
    ]
    if has_unranked_rows:
        notes.append(
            "A method that lacks a run is not ranked. Its figures cover only the shifts that it completed, and cannot "
            "be compared with other rows; the table by task compares methods on equal shifts."
        )
    if runs["collapsed"].any():
        notes.append(f"{COLLAPSED_MARK} Collapsed: in at least one run, nearly every image was given the same class.")
    return notes


def _build_task_layout(results: BackboneResults, stream: str, changes: pd.DataFrame) -> TableLayout:
    means = ranking.average_groups(changes.T, ["task"]).T
    source_scores = ranking.average_source_scores(ranking.select_runs(results, stream), "auc")
    source_row = [
        FormattedCell("AUC of the source model"),
        *map(format_number_cell, source_scores.groupby(level="task", sort=False).mean()),
    ]
    rows = [
        [FormattedCell(results.algorithm_grids[label].title), *map(format_change_cell, means.loc[label])]
        for label in means.index
    ]
    return create_layout(
        results,
        f"Change of AUC by task: {describe_scope(results, stream)}",
        "The change from the source model in points, averaged over each task's shifts and seeds.",
        [("", ["Method", *(TASKS[name].title for name in means.columns)])],
        [Section("", [source_row, *rows])],
    )


def build_stream_report(results: BackboneResults) -> Report:
    """Return a table of algorithms by streams for each metric, with a record for each cell."""
    layouts = []
    records: list[dict[Any, Any]] = []
    runs = {stream: ranking.select_runs(results, stream) for stream in results.streams}
    for metric in results.metrics:
        rows = {label: [FormattedCell(grid.title)] for label, grid in results.algorithm_grids.items()}
        notes = []
        for stream, stream_runs in runs.items():
            changes = ranking.average_seeds(stream_runs, f"change_{metric}").reindex(list(rows))
            summary = ranking.summarize_shifts(changes).where(changes.notna().all(axis="columns"), axis="index")
            for label, cells in rows.items():
                values = summary.loc[label].to_dict()
                cells.append(_format_stream_cell(values["mean"], values["worst"]))
                record = {"backbone": results.backbone, "stream": stream, "algorithm": label, "metric": metric}
                records.append(record | values | {"shift_count": int(changes.count(axis="columns")[label])})
            image_counts = stream_runs["image_count"]
            notes.append(
                f"{stream}: {changes.shape[1]} shift(s) of {image_counts.min()} to {image_counts.max()} images"
            )
        title = f"Stream study: {results.backbone}, {METRICS[metric].title}"
        description = (
            f"{_CHANGE_DESCRIPTION} Each cell is Mean (Worst), against the source model on the same images. A method "
            "that lacks a run on a stream has no figure there."
        )
        header: Header = [("", ["Method", *runs])]
        sections = [Section("", list(rows.values()))]
        layouts.append(create_layout(results, title, description, header, sections, [f"Scored: {'; '.join(notes)}."]))
    return Report(layouts, records)


def _format_stream_cell(mean: float, worst: float) -> FormattedCell:
    if math.isnan(mean):
        return FormattedCell(MISSING_VALUE_TEXT)
    return FormattedCell(f"{format_signed(mean)} ({format_signed(worst)})", mean)


def list_run_records(results: BackboneResults) -> list[dict[str, Any]]:
    """Return the scores of every run and of its source model."""
    score_columns = [*(metric, f"unadapted_{metric}") for metric in results.metrics]
    columns = ["backbone", "stream", "algorithm", *SHIFT_COLUMNS, "seed", "image_count", *score_columns]
    return [dict(zip(columns, row, strict=True)) for row in results.runs[columns].itertuples(index=False)]
