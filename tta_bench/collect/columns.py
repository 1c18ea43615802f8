"""The columns of a sweep's tables, and the targets that each average covers."""

from collections import defaultdict
from dataclasses import dataclass

from tta_bench.collect.reference import PublishedScores
from tta_bench.collect.results import Column, SweepResults
from tta_bench.core.errors import InputError
from tta_bench.storage.sweep_index import AVERAGE, FORGETTING

COMPARABLE_AVERAGE = "comparable average"


@dataclass(frozen=True)
class ColumnPlan:
    """The columns of one stream's tables.

    Attributes:
        targets: The targets' columns, or with `--average-over` their groups.
        average: The average over all reported targets.
        forgetting: One column for each source, on a stream that probes forgetting.
        published_average: `average` if every target is comparable with the publication's, another column if some
            are, and otherwise None.
        members: The targets of each column that is an average.
    """

    targets: list[Column]
    average: Column
    forgetting: list[Column]
    published_average: Column | None
    members: dict[Column, list[Column]]


def plan_columns(
    results: SweepResults, stream: str, average_over: str | None, published: PublishedScores | None
) -> ColumnPlan:
    """Return the columns of the tables of `stream`. `average_over` is `corruptions`, `severities` or None."""
    groups = _group_corruptions(results, average_over) if average_over else {}
    group_by_member = {member: group for group, members in groups.items() for member in members}
    targets = list(dict.fromkeys(group_by_member.get(column, column) for column in results.columns))

    average = Column(results.source_name, AVERAGE, "Average")
    members = groups | {average: results.columns}
    published_average = None
    if published and (
        comparable := [column for column in results.columns if column.target in published.comparable_targets]
    ):
        published_average = average
        if comparable != results.columns:
            published_average = Column(results.source_name, COMPARABLE_AVERAGE, "Comparable average")
            members[published_average] = comparable

    probed_sources = {entry.source for entry in results.entries if (entry.stream, entry.role) == (stream, "retention")}
    forgetting = [
        Column(source, FORGETTING, "Forgetting" if len(results.indexes) == 1 else f"Forgetting of {source}")
        for source in dict.fromkeys(column.source for column in results.columns)
        if source in probed_sources
    ]
    return ColumnPlan(targets, average, forgetting, published_average, members)


def _group_corruptions(results: SweepResults, average_over: str) -> dict[Column, list[Column]]:
    """Return a column for each site and severity, or each site and corruption, with the targets that it averages."""
    groups = defaultdict(list)
    for column in results.columns:
        site = results.target_sites[column.target]
        if site.corruption:
            name = f"{column.site}, " + (
                f"severity {site.severity}" if average_over == "corruptions" else site.corruption
            )
            title = f"{column.source} → {name}" if results.index.scheme == "all-pairs" else name
            groups[Column(column.source, name, title)].append(column)
    if not groups:
        raise InputError(f"--average-over {average_over}: the sweep {results.index.name} has no corrupted target")
    return dict(groups)
