"""Finds the records of a sweep that later changes to its data or to the code have made stale."""

from collections.abc import Iterator, Sequence

from tta_bench.core.versions import get_output_versions
from tta_bench.storage.sweep_index import SiteSummary, SweepIndex

_RERUN_HINT = "run this sweep again"


def find_stale_entries(index: SweepIndex, indexes: Sequence[SweepIndex] = ()) -> dict[str, str]:
    """Return the reason why each stale record of `index` must stay out of its tables, by record key.

    A record is stale if a version in `core/versions.py` has changed, or if the latest sweep to use one of its sites or
    its algorithm found that site or algorithm changed.

    Args:
        index: The sweep to check.
        indexes: All sweeps in its output directory.
    """
    for name, version in get_output_versions().items():
        if (stored_version := index.versions.get(name, 1)) != version:
            reason = f"stale: the version of {name} has changed from {stored_version} to {version}; {_RERUN_HINT}"
            return {entry.key: reason for entry in index.entries}
    changed_sites = dict(_find_changed_sites(index, indexes))
    changed_methods = dict(_find_changed_methods(index, indexes))
    if not (changed_sites or changed_methods):
        return {}
    source_reasons = [changed_sites[site.name] for site in index.source if site.name in changed_sites]
    any_site_reason = next(iter(changed_sites.values()), None)
    coupled_streams = {title for title in index.streams if index.has_coupled_targets(title)}
    stale_entries = {}
    for entry in index.entries:
        site_reason = any_site_reason if entry.stream in coupled_streams else changed_sites.get(entry.target)
        if reasons := [*source_reasons, *filter(None, [site_reason, changed_methods.get(entry.method)])]:
            stale_entries[entry.key] = reasons[0]
    return stale_entries


def is_same_site(index: SweepIndex, site: SiteSummary, other_index: SweepIndex, other_site: SiteSummary) -> bool:
    """Return whether two sweeps read a site from one location, whether or not its content has changed since."""
    has_same_origin = (index.origin, site.name) == (other_index.origin, other_site.name)
    if not (site.locations and other_site.locations):  # the first release stored no location
        description = index.dataset, index.protocol, site.name, site.whole_size
        other_description = other_index.dataset, other_index.protocol, other_site.name, other_site.whole_size
        return has_same_origin or description == other_description
    if not set(site.locations).isdisjoint(other_site.locations):
        return True
    # The data directory was moved, and some images have changed too.
    return has_same_origin and not set(site.sampled_hashes).isdisjoint(other_site.sampled_hashes)


def _has_changed(index: SweepIndex, site: SiteSummary, other_index: SweepIndex, other_site: SiteSummary) -> bool:
    if site.labels_hash and other_site.labels_hash:
        if site.labels_hash != other_site.labels_hash:
            return True
        if index.origin != other_index.origin:  # other keys can give the same files other patient ids
            return False
    return site.content != other_site.content and index.classes == other_index.classes


def _find_changed_sites(index: SweepIndex, indexes: Sequence[SweepIndex]) -> Iterator[tuple[str, str]]:
    summaries = [(other, site) for other in indexes for site in (*other.source, *other.targets)]
    summaries.sort(key=lambda pair: pair[1].read_at or pair[0].planned_at, reverse=True)
    for site in (*index.source, *index.targets):
        for other, other_site in summaries:
            if (other_site.read_at or other.planned_at) <= (site.read_at or index.planned_at):
                break
            if is_same_site(index, site, other, other_site):
                if _has_changed(index, site, other, other_site):
                    yield site.name, f"stale: the site {site.name} has changed; {_RERUN_HINT}"
                break


def _find_changed_methods(index: SweepIndex, indexes: Sequence[SweepIndex]) -> Iterator[tuple[str, str]]:
    latest_versions = dict(index.algorithm_versions)
    for other in sorted(indexes, key=lambda other: other.planned_at):
        if other.planned_at > index.planned_at:
            latest_versions |= other.algorithm_versions or {grid.algorithm: grid.version for grid in other.methods}
    for grid in index.methods:
        if latest_versions.get(grid.algorithm, grid.version) != grid.version:
            yield grid.label, f"stale: {grid.algorithm} has changed; {_RERUN_HINT}"
