"""`--report cost`: passes, trained parameters, memory and time of the selected settings."""

import math
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from tta_bench.collect.report import captions
from tta_bench.collect.report.cells import get_table_fields
from tta_bench.collect.results import SweepResults
from tta_bench.collect.score_table import ScoreTable
from tta_bench.collect.table_layout import FormattedCell, Report, Section, format_number_cell

_FIELDS = {  # name: header, decimals, unit
    "forward_passes": ("Forward passes", 2, 1),
    "backward_passes": ("Backward passes", 2, 1),
    "trained_parameters": ("Trained parameters", 0, 1),
    "peak_memory_bytes": ("Peak memory, MB", 1, 1e6),
    "seconds_per_image": ("Time, ms an image", 2, 1e-3),
}


def summarize_costs(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `_FIELDS` by algorithm, from the runs that have costs.

    Args:
        runs: Rows of `build_scores`, with a column `image_count`: the length of the stream that the costs cover. Passes
            and time are weighted by it. Parameters and memory are the maximum over the runs.
    """
    runs = runs.dropna(subset="image_count")
    totals = pd.DataFrame(
        {
            "forward_passes": runs["forward_passes"] * runs["image_count"],
            "backward_passes": runs["backward_passes"] * runs["image_count"],
            "seconds_per_image": runs["standalone_seconds"],
        }
    )
    image_counts = totals.notna().mul(runs["image_count"], axis="index")
    per_image = totals.groupby(runs["algorithm"]).sum(min_count=1) / image_counts.groupby(runs["algorithm"]).sum()
    return per_image.join(runs.groupby("algorithm")[["trained_parameters", "peak_memory_bytes"]].max())[list(_FIELDS)]


def _count_stream_images(results: SweepResults) -> dict[str, float]:
    """Return each job's stream length, NaN if a record is missing. One stream can span the records of several sites."""
    counts: dict[str, float] = defaultdict(float)
    for entry in {entry.key: entry for entry in results.entries if entry.role == "target"}.values():
        record = results.records.get(entry.key)
        counts[entry.job] += sum(record.class_counts) if record else math.nan
    return dict(counts)


def build_cost_report(tables: Sequence[ScoreTable]) -> Report:
    """Return algorithms by costs, for one stream and selection rule."""
    sections, records, devices = [], [], set()
    notes: list[str] = []
    stream_lengths = _count_stream_images(tables[0].results)
    for table in tables:
        runs = table.runs[table.runs["metric"] == table.metrics[0]]
        stored = [table.results.records[key] for key in runs["key"]]
        costs = summarize_costs(runs.assign(image_count=runs["job"].map(stream_lengths).astype(float)))
        rows = []
        for grid in (row.algorithm_grid for row in table.rows):
            values = costs.reindex([grid.label]).iloc[0].to_dict()
            records.append(
                get_table_fields(table) | {"algorithm": grid.label} | {name: values[name] for name in _FIELDS}
            )
            cells = (format_number_cell(values[name] / unit, decimals) for name, (_, decimals, unit) in _FIELDS.items())
            rows.append([FormattedCell(grid.title), *cells])
        sections.append(Section(table.title, rows))
        for provenance in (record.provenance for record in stored):
            devices.add(f"{provenance.device} ({provenance.precision}, threads: {provenance.threads})")
        notes += captions.list_excluded_runs(table)
        if runs["standalone_seconds"].isna().any():
            notes.append("The upper bound and the records of an earlier release have no costs, and are left out.")
    description = (
        "The cost of the selected settings as if each ran alone, with no cached features or shared work. Passes are "
        "through the backbone, for each target image, and include any passes over source images. Memory is that of "
        "live tensors, without the kernels' workspace. Parameters and memory are the largest over targets and seeds. "
        f"Measured on {', '.join(sorted(devices)) or 'no device'}."
    )
    header = [("", ["Method"]), ("Cost", [title for title, _, _ in _FIELDS.values()])]
    return Report([captions.create_layout(tables[0], header, sections, "cost", description, notes)], records)
