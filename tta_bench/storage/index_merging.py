"""Combines a sweep's new plan with its stored one, so that a narrower run hides no finished result."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.staleness import find_stale_entries, is_same_site
from tta_bench.storage.sweep_index import IndexEntry, JobSummary, SweepIndex


class _Cell(NamedTuple):
    backbone: str
    stream: str
    method: str
    target: str
    role: str
    seed: int


def merge_indexes(
    output_directory: OutputDirectory, stored: SweepIndex, new: SweepIndex, all_indexes: Sequence[SweepIndex]
) -> SweepIndex | None:
    """Return `new` with the entries of `stored` that it does not replace, marked as `retained`.

    Args:
        output_directory: The directory that holds the records.
        stored: The sweep's stored index.
        new: The index of the accepted plan.
        all_indexes: Every stored index. The result is newer than these, so it omits the entries that they make stale.

    Returns:
        None if that would hide a finished, current result: `new` samples fewer images or searches fewer settings, it
        reads other data, or it lacks cells of `stored` that cannot share a table with its own.
    """
    stale_keys = find_stale_entries(stored, [*all_indexes, new]).keys()
    current_entries = [entry for entry in stored.entries if entry.key not in stale_keys]
    finished_keys = {entry.key for entry in current_entries if output_directory.get_record_path(entry.key).exists()}
    if finished_keys and (_has_other_data(stored, new) or _is_reduced(stored, new)):
        return None
    new_cells, new_keys = set(map(_get_cell, new.entries)), {entry.key for entry in new.entries}
    renamed_rows = _find_renamed_rows(stored, new)
    is_compatible = _make_compatibility_test(stored, new)
    retained_entries = []
    for entry in current_entries:
        # An equal key in another cell is the same result under a new label.
        if _get_cell(entry) in new_cells or (entry.key in new_keys and _get_row_names(entry) & renamed_rows):
            continue
        if not is_compatible(entry) or _get_row_names(entry) & renamed_rows:
            if entry.key in finished_keys:
                return None
        elif entry.key in finished_keys or not output_directory.get_failure_path(entry.job).exists():
            retained_entries.append(entry.model_copy(update={"retained": True}))
    return _add_entries(new, stored, retained_entries) if retained_entries else new


def _get_cell(entry: IndexEntry) -> _Cell:
    return _Cell(entry.backbone, entry.stream, entry.method, entry.target, entry.role, entry.seed)


def _get_row_names(entry: IndexEntry) -> set[tuple[str, str]]:
    return {("backbone", entry.backbone), ("method", entry.method), ("target", entry.target)}


def _find_renamed_rows(stored: SweepIndex, new: SweepIndex) -> set[tuple[str, str]]:
    """Return the backbones, methods and targets of `stored` whose records `new` lists under another name."""
    new_keys, new_names = {entry.key for entry in new.entries}, {*_get_row_names(entry) for entry in new.entries}
    return {*(_get_row_names(entry) - new_names) for entry in stored.entries if entry.key in new_keys}


def _has_other_data(stored: SweepIndex, new: SweepIndex) -> bool:
    new_sites = {site.name: site for site in (*new.source, *new.targets)}
    return any(
        site.content != new_site.content and not is_same_site(stored, site, new, new_site)
        for site in (*stored.source, *stored.targets)
        if (new_site := new_sites.get(site.name))
    )


def _is_reduced(stored: SweepIndex, new: SweepIndex) -> bool:
    """Return whether `new` has a smaller sample of a site, or only some of a method's settings."""
    new_sites = {(site.name, site.content): site for site in (*new.source, *new.targets)}
    for site in (*stored.source, *stored.targets):
        if sum(new_sites.get((site.name, site.content), site).class_counts) < sum(site.class_counts):
            return True
    new_grids = {(grid.label, grid.algorithm, grid.version): grid for grid in new.methods}
    return any(
        set(map(repr, new_grids.get((grid.label, grid.algorithm, grid.version), grid).settings))
        < set(map(repr, grid.settings))
        for grid in stored.methods
    )


def _make_compatibility_test(stored: SweepIndex, new: SweepIndex) -> Callable[[IndexEntry], bool]:
    """Return a predicate of whether an entry of `stored` can share a table with the entries of `new`."""
    if not _has_same_setup(stored, new):
        return lambda entry: False
    changed_backbones = {
        label
        for label, summary in stored.backbone_summaries.items()
        if new.backbone_summaries.get(label, summary).recipe != summary.recipe
    }
    new_grids = {grid.label: (grid.algorithm, grid.settings, grid.default, grid.searched) for grid in new.methods}
    changed_methods = {
        grid.label
        for grid in stored.methods
        if grid.label in new_grids
        and new_grids[grid.label] != (grid.algorithm, grid.settings, grid.default, grid.searched)
    }
    stored_targets, new_targets = ([(site.name, site.key) for site in index.targets] for index in (stored, new))
    # Overlap between two targets has been excluded only if one plan had both.
    is_narrower = {name for name, _ in new_targets} <= {name for name, _ in stored_targets}
    changed_targets = {
        name for name, key in stored_targets if dict(new_targets).get(name, key if is_narrower else None) != key
    }
    changed_streams = {
        title
        for title in stored.streams
        if stored.has_coupled_targets(title) and title in new.streams and stored_targets != new_targets
    }
    return lambda entry: (
        not (
            entry.backbone in changed_backbones
            or entry.method in changed_methods
            or entry.target in changed_targets
            or entry.stream in changed_streams
        )
    )


def _has_same_setup(stored: SweepIndex, new: SweepIndex) -> bool:
    if stored.setup:
        return stored.setup == new.setup
    # The first release stored no `setup`. Equal source models show the same.
    stored_keys, new_keys = ({job.key for job in index.jobs if job.stage == "train"} for index in (stored, new))
    has_same_backbones = set(new.backbones) <= set(stored.backbones)
    return new_keys <= stored_keys and has_same_backbones and stored.overlap_dropped == new.overlap_dropped


def _add_entries(new: SweepIndex, stored: SweepIndex, entries: list[IndexEntry]) -> SweepIndex:
    stored_targets = [site.model_copy(update={"read_at": site.read_at or stored.planned_at}) for site in stored.targets]
    targets = {site.name: site for site in (*stored_targets, *new.targets)}
    merged = new.model_copy(
        update={
            "targets": list(targets.values()),
            "absent": [name for name in new.absent if name not in targets],
            "backbones": _merge_unique(stored.backbones, new.backbones),
            "streams": _merge_unique(stored.streams, new.streams),
            "stream_summaries": stored.stream_summaries | new.stream_summaries,
            "seeds": _merge_unique(stored.seeds, new.seeds),
            "methods": list({grid.label: grid for grid in (*stored.methods, *new.methods)}.values()),
            "one_model": _merge_unique(
                [label for label in stored.one_model if label not in new.backbones], new.one_model
            ),
            "imported_models": {
                label: model for label, model in stored.imported_models.items() if label not in new.backbones
            }
            | new.imported_models,
            "sweep_files": _merge_unique(stored.sweep_files, new.sweep_files),
            "entries": [*new.entries, *entries],
            "jobs": [*new.jobs, *_list_retained_jobs(stored, new, entries)],
            "setup": stored.setup,
            "backbone_summaries": stored.backbone_summaries | new.backbone_summaries if stored.setup else {},
            "training": stored.training,
        }
    )
    return merged.select_entries(merged.entries)


def _list_retained_jobs(stored: SweepIndex, new: SweepIndex, entries: Iterable[IndexEntry]) -> list[JobSummary]:
    """Return the jobs of `entries` and their dependencies, without those that `new` has."""
    required_keys = {entry.job for entry in entries}
    for job in reversed(stored.jobs):  # a job's dependencies precede it
        if job.key in required_keys:
            required_keys.update(job.needs)
    required_keys -= {job.key for job in new.jobs}
    return [job for job in stored.jobs if job.key in required_keys]


def _merge_unique[Item](first: Iterable[Item], second: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys([*first, *second]))
