"""Loading of the sites that a dataset configuration names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_json
from tta_bench.data.classes import resolve_classes
from tta_bench.data.config import DatasetConfig
from tta_bench.data.corrupted_targets import ScoredTarget, list_scored_targets
from tta_bench.data.datasets import Dataset, Request, SiteReader
from tta_bench.data.file_hashes import compute_file_hashes
from tta_bench.data.labels import get_class_key
from tta_bench.data.patients import apply_dicom_patient_ids, apply_patient_pattern
from tta_bench.data.readers.file_index import MissingSiteError
from tta_bench.data.sites import Sample, Site


@dataclass(frozen=True)
class SiteIdentity:
    """Hashes by which a later sweep detects that it read another version of the same site.

    Attributes:
        locations: Hashes of which one is equal for the same site, however its path is spelled: one of its resolved
            path, and one of its path in the data directory together with its images, for a moved data directory.
        content: A hash of the images and their class names.
    """

    locations: list[str]
    content: str


@dataclass(frozen=True)
class LoadedDataset:
    """A dataset whose sites have been read.

    Attributes:
        dataset: The result of `DatasetConfig.open_dataset`.
        classes: The class of each label index: by severity where that is known, with the positive class last.
        source: The source sites.
        targets: The targets that were found.
        missing_targets: The targets that were absent and were allowed to be skipped.
        output_classes: The order of an imported checkpoint's outputs, or [] if no order was listed.
        graded: Whether `classes` is known to be in order of severity.
        site_identities: By site name.
        scored_targets: The columns of the tables: `targets`, or their corruptions.
    """

    dataset: Dataset
    classes: list[str]
    source: list[Site]
    targets: list[Site]
    missing_targets: list[str]
    output_classes: list[str]
    graded: bool
    site_identities: dict[str, SiteIdentity]
    scored_targets: list[ScoredTarget]


def load_dataset(
    config: DatasetConfig,
    request: Request,
    hash_directory: Path | None,
    skip_missing: bool = False,
    has_imported_checkpoint: bool = False,
) -> LoadedDataset:
    """Read the source and the targets, resolve the classes, and hash the image files.

    Args:
        config: The `dataset` key, with `scheme: fixed`.
        request: The data directory and the protocol.
        hash_directory: Where file hashes are cached. None disables the cache.
        skip_missing: Whether an absent target is skipped, not refused.
        has_imported_checkpoint: Whether `config.classes` gives the output order of another program's checkpoint.
    """
    dataset = config.open_dataset(request)
    samples, missing_targets = {}, []
    for name in [*dataset.source, *dataset.targets]:
        try:
            samples[name] = read_samples(config, dataset, name)
        except MissingSiteError as error:
            is_source = name in dataset.source
            if is_source or not skip_missing:
                advice = "" if is_source else "; --skip-missing runs the other targets"
                raise MissingSiteError(f"the site {name!r} is missing: {error}{advice}") from None
            missing_targets.append(name)
    if len(missing_targets) == len(dataset.targets):
        raise MissingSiteError(f"every target is missing: {', '.join(missing_targets)}")
    classes = resolve_classes(config, dataset, samples, has_imported_checkpoint)
    sites = {
        name: build_site(name, site_samples, classes.names, hash_directory, dataset.sites[name].origin)
        for name, site_samples in samples.items()
    }
    identities = {
        name: _identify_site(site, dataset.sites[name], classes.names, request.root) for name, site in sites.items()
    }
    source = [sites.pop(name) for name in dataset.source]
    targets = list(sites.values())
    return LoadedDataset(
        replace(dataset, graded=classes.graded),
        classes.names,
        source,
        targets,
        missing_targets,
        classes.output_order,
        classes.graded,
        identities,
        list_scored_targets([(site, dataset.sites[site.name].corruption) for site in targets], config.corruptions),
    )


def read_samples(config: DatasetConfig, dataset: Dataset, name: str) -> list[Sample]:
    """Return the images of the site `name`, with patient ids from its reader, `patient_pattern` or DICOM headers."""
    samples = dataset.sites[name].read()
    if not samples:
        raise InputError(f"the site {name!r} has no images")
    if pattern := config.get_site_patterns(dataset).get(name):
        is_required = name in dataset.source or isinstance(config.patient_pattern, dict)
        samples = apply_patient_pattern(name, samples, pattern, is_required)
    return samples if config.columns.patient is False else apply_dicom_patient_ids(samples)


def build_site(
    name: str, samples: Sequence[Sample], classes: Sequence[str], hash_directory: Path | None, origin: str = ""
) -> Site:
    """Hash the image files of `samples`, and return them as a site whose labels index `classes`."""
    key_indices = {get_class_key(label): index for index, label in enumerate(classes)}
    class_indices = {label: key_indices[get_class_key(label)] for label in {sample.label for sample in samples}}
    file_hashes = compute_file_hashes([sample.path for sample in samples], hash_directory)
    return Site.from_samples(name, samples, file_hashes, class_indices, origin)


def _identify_site(site: Site, reader: SiteReader, classes: Sequence[str], data_directory: Path) -> SiteIdentity:
    assert reader.location is not None
    path, selectors = reader.location
    resolved_path = os.path.realpath(path)
    relative_path = os.path.relpath(resolved_path, os.path.realpath(data_directory))
    class_keys = [get_class_key(name) for name in classes]
    labeled_images = sorted(
        zip(site.file_hashes.astype(str).tolist(), [class_keys[i] for i in site.labels], strict=True)
    )
    locations = [hash_json(resolved_path, selectors), hash_json(relative_path, selectors, site.images_key)]
    return SiteIdentity(locations, hash_json(labeled_images))
