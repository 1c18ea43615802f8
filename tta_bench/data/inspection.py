"""The findings of `tta-bench check`: every image that a sweep would use is decoded and validated."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tta_bench.core.errors import InputError, format_error_list
from tta_bench.data.class_order import sort_class_names
from tta_bench.data.classes import resolve_classes
from tta_bench.data.config import DatasetConfig
from tta_bench.data.datasets import Dataset, DownloadInfo, Request
from tta_bench.data.identity import ImageSet, find_image_groups
from tta_bench.data.identity_cache import identify_site_images
from tta_bench.data.images.cache import ImageIdentity
from tta_bench.data.images.near_duplicates import SIGNATURE_BYTES
from tta_bench.data.labels import get_class_key
from tta_bench.data.loading import build_site, read_samples
from tta_bench.data.protocols import Protocol
from tta_bench.data.readers.file_index import MissingSiteError
from tta_bench.data.sites import Sample, Site
from tta_bench.data.validation import validate_sites


@dataclass
class SiteReport:
    """The findings on one site.

    Attributes:
        role: `source`, `target`, or `source and target` under a scheme.
        state: `found`, `missing` or `invalid`. Only a site that was found has counts.
        error: Why the site is missing or invalid.
        unreadable: One message for each file that cannot be decoded.
        duplicate_groups: The paths of each set of copies and near-duplicates within the site.
        conflict_count: The number of those sets whose labels differ.
    """

    name: str
    role: str
    download_info: DownloadInfo | None
    published_counts: list[int]
    state: str = "found"
    error: str = ""
    image_count: int = 0
    patient_count: int = 0
    classes: list[str] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    duplicate_groups: list[list[str]] = field(default_factory=list)
    conflict_count: int = 0


@dataclass
class DatasetReport:
    """The findings on a dataset. A sweep on it would be refused if there are `errors`."""

    title: str
    protocol: Protocol
    synthetic: bool
    sites: list[SiteReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def raise_for_errors(self) -> None:
        if self.errors:
            raise InputError("\n".join(["a sweep would be refused.", *self.errors]))


@dataclass(frozen=True)
class InspectionCache:
    """The directories of generated datasets, of file hashes, and of decoded images' identities."""

    generated_data_directory: Path
    file_hashes_directory: Path
    identities_directory: Path


def inspect_dataset(
    config: DatasetConfig,
    data_directory: Path,
    protocol: Protocol,
    *,
    image_size: int,
    full_decode: bool,
    thread_count: int,
    checkpoints: Sequence[ImageSet] = (),
    has_imported_checkpoint: bool = False,
    cache: InspectionCache | None = None,
) -> DatasetReport:
    """Read and decode every site of a sweep, and run the sweep's validation.

    Args:
        config: The `dataset` key.
        data_directory: The directory that its paths start from.
        protocol: The sweep's `protocol`.
        image_size: The sweep's `image_size`.
        full_decode: The sweep's `full_decode`.
        thread_count: The number of decoding threads.
        checkpoints: The training images of the checkpoints that the sweep evaluates.
        has_imported_checkpoint: Whether `config.classes` gives the output order of another program's checkpoint.
        cache: Where results are kept for the next call. By default none is kept.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = cache or InspectionCache(*(Path(temporary_directory, name) for name in ("data", "files", "images")))
        request = Request(data_directory, cache.generated_data_directory, protocol)
        folds = [(fold, fold.open_dataset(request)) for fold in config.expand_scheme(request)]
        preprocessing = config.create_preprocessing(folds[0][1], protocol, image_size, full_decode)
        report = DatasetReport(config.title, protocol, folds[0][1].synthetic)
        samples, image_sets = {}, {}
        for site_report, dataset in _list_sites([dataset for _, dataset in folds]):
            name = site_report.name
            report.sites.append(site_report)
            try:
                site_samples = read_samples(config, dataset, name)
                site = _count_samples(site_report, site_samples, dataset, cache.file_hashes_directory)
            except InputError as error:
                site_report.state = "missing" if isinstance(error, MissingSiteError) else "invalid"
                site_report.error = str(error)
                report.errors.append(f"{name} is {site_report.state}: {error}")
                continue
            samples[name] = site_samples
            identities = identify_site_images(site, preprocessing, thread_count, cache.identities_directory)
            image_sets[name] = _summarize_identities(site_report, site, identities)
            if unreadable := site_report.unreadable:
                report.errors.append(format_error_list(f"{name} has {len(unreadable)} unreadable file(s)", unreadable))
    for fold, dataset in folds:
        errors = []
        if samples.keys() >= set(dataset.source):
            try:
                resolve_classes(fold, dataset, samples, has_imported_checkpoint)
            except InputError as error:
                errors.append(str(error))
        result = validate_sites(
            [image_sets[name] for name in dataset.source if name in image_sets],
            [image_sets[name] for name in dataset.targets if name in image_sets],
            checkpoints,
            overlap=config.overlap,
            patient_ids=dataset.patient_ids,
        )
        report.notes += [note for note in result.notes if note not in report.notes]
        report.errors += errors + result.errors
        if errors or result.errors:
            break  # the other folds of a scheme would repeat these errors
    return report


def _list_sites(datasets: Sequence[Dataset]) -> list[tuple[SiteReport, Dataset]]:
    """Return an empty report for each site, with a dataset in which it is a source site if there is one."""
    sites = []
    for name in dict.fromkeys(name for dataset in datasets for name in [*dataset.source, *dataset.targets]):
        source_datasets = [dataset for dataset in datasets if name in dataset.source]
        target_datasets = [dataset for dataset in datasets if name in dataset.targets]
        role = " and ".join(role for role, uses in (("source", source_datasets), ("target", target_datasets)) if uses)
        dataset = (source_datasets or target_datasets)[0]
        reader = dataset.sites[name]
        sites.append((SiteReport(name, role, reader.download_info, list(reader.published_counts)), dataset))
    return sites


def _count_samples(report: SiteReport, samples: Sequence[Sample], dataset: Dataset, hash_directory: Path) -> Site:
    """Fill in the report's counts, and return the site, with labels that index its own classes."""
    site_classes = sort_class_names(sample.label for sample in samples)
    site = build_site(report.name, samples, site_classes, hash_directory, dataset.sites[report.name].origin)
    counts = Counter(get_class_key(site_classes[label]) for label in site.labels)
    report.image_count = len(site)
    report.patient_count = len(set(site.patients.tolist()) - {""})
    report.classes = list(dataset.classes or site_classes)
    report.class_counts = [counts[get_class_key(name)] for name in report.classes]
    return site


def _summarize_identities(report: SiteReport, site: Site, identities: Sequence[ImageIdentity | InputError]) -> ImageSet:
    """Fill in the report's unreadable files and duplicates, and return the identities of the readable images."""
    readable_indices, pixel_hashes, signatures = [], [], []
    for index, identity in enumerate(identities):
        if isinstance(identity, InputError):
            report.unreadable.append(str(identity))
        else:
            readable_indices.append(index)
            pixel_hashes.append(identity.pixel_hash)
            signatures.append(identity.signature)
    report.unreadable.sort()
    site = site.take(np.array(readable_indices, np.int64))
    images = ImageSet.from_site(
        site, np.array(pixel_hashes, np.bytes_), np.array(signatures, np.uint8).reshape(-1, SIGNATURE_BYTES)
    )
    indices_by_group = defaultdict(list)
    for index, group_id in enumerate(find_image_groups([images], by_patient=False)):
        indices_by_group[group_id].append(index)
    groups = [indices for indices in indices_by_group.values() if len(indices) > 1]
    report.duplicate_groups = sorted(sorted(site.paths[index] for index in indices) for indices in groups)
    report.conflict_count = sum(len(set(site.labels[indices])) > 1 for indices in groups)
    return images
