"""The class counts of the FunOTTA paper's Table 2, compared with a sweep's."""

from collections.abc import Sequence
from pathlib import Path

from tta_bench.collect.results import SweepResults
lazy from tta_bench.data.datasets import Request, datasets

MIN_COMPARABLE_SHARE = 0.9
_PAPER_DATASETS = {"dr", "dr-ls", "glaucoma"}
_LABEL_SHIFT_COUNTS = {"DR-LS": (168, 395, 168, 286, 357)}
"""The paper prints no counts for DR-LS. These are Table 2's IDRiD, plus its APTOS in grades 1, 3 and 4."""


def get_published_counts(results: SweepResults) -> dict[str, tuple[int, ...]]:
    """Return the published counts by site, or an empty dict unless the sweep has a dataset and source of the paper."""
    index = results.index
    if index.dataset not in _PAPER_DATASETS or index.scheme != "fixed":
        return {}
    dataset = datasets[index.dataset](Request(Path(), Path()))  # its readers are not called, so no file is read
    if {site.name for site in index.source} != set(dataset.source) or len(index.classes) != len(dataset.classes):
        return {}
    return {name: _LABEL_SHIFT_COUNTS.get(name, tuple(site.published_counts)) for name, site in dataset.sites.items()}


def _get_used_counts(results: SweepResults) -> dict[str, list[int]]:
    """Return the counts of the source and the reported targets. A record's counts exclude the dropped overlap."""
    sites = [*results.index.source, *(results.target_sites[column.target] for column in results.columns)]
    return {site.name: site.class_counts for site in sites} | results.get_class_counts("shuffled")


def is_comparable(counts: Sequence[int], published_counts: Sequence[int]) -> bool:
    """Return whether every class has at least `MIN_COMPARABLE_SHARE` of its published count, and no more than it."""
    return all(
        MIN_COMPARABLE_SHARE * published - 1e-9 <= count <= published
        for count, published in zip(counts, published_counts, strict=True)
    )


def list_comparable_targets(results: SweepResults) -> list[str]:
    """Return the reported targets whose class counts are comparable with the paper's."""
    published, used = get_published_counts(results), _get_used_counts(results)
    targets = (column.target for column in results.columns)
    return [target for target in targets if target in published and is_comparable(used[target], published[target])]


def describe_count_differences(results: SweepResults) -> str:
    """Return a sentence with both sets of counts for each site that differs from the paper, or an empty string."""
    published = get_published_counts(results)
    differences = [
        f"{site} {'/'.join(map(str, counts))} against {'/'.join(map(str, published[site]))}"
        for site, counts in _get_used_counts(results).items()
        if site in published and tuple(counts) != published[site]
    ]
    if not differences:
        return ""
    sentence = (
        f"Class counts differ from the FunOTTA paper's Table 2 (ours against the paper's): {'; '.join(differences)}."
    )
    if results.index.dataset == "dr-ls":
        sentence += " The paper's DR-LS is read as its IDRiD plus its APTOS in grades 1, 3 and 4."
    return sentence
