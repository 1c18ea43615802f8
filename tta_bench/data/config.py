"""The schema of a sweep file's `dataset` key, and its resolution to sites."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from tta_bench.core.config import NameList, StrictModel
from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.data.corrupted_targets import CorruptionsConfig
from tta_bench.data.datasets import Dataset, Request, SiteLocation, SiteReader, datasets
from tta_bench.data.download import download_missing_files
from tta_bench.data.images.preprocess import Crop, Fit, Preprocessing, Recipe
from tta_bench.data.labels import get_class_key, normalize_label
from tta_bench.data.patients import PatientIdScope
from tta_bench.data.protocols import PROTOCOLS, Protocol
from tta_bench.data.readers.file_index import casefold_name
from tta_bench.data.readers.image_folder import discover_directory_sites, normalize_site_name
from tta_bench.data.readers.manifest import ManifestColumns, discover_manifest_sites
from tta_bench.data.validation import OverlapPolicy

Scheme = Literal["fixed", "leave-one-domain-out", "all-pairs"]


class DatasetConfig(StrictModel):
    """The `dataset` key. docs/sweep-keys.md describes each field."""

    shorthand = "name"

    name: str | None = None
    folder: str | None = None
    manifest: str | None = None
    columns: ManifestColumns = ManifestColumns()
    site: str | None = None
    scheme: Scheme = "fixed"
    source: NameList = []
    targets: NameList = []
    classes: NameList = []
    grades: NameList = []
    patient_pattern: re.Pattern[str] | dict[str, re.Pattern[str]] | None = None
    patient_ids: PatientIdScope | None = None
    preprocess: Recipe | None = None
    fit: Fit = "stretch"
    crop: Crop | None = None
    corruptions: CorruptionsConfig | None = None
    overlap: OverlapPolicy = "refuse"
    options: dict[str, Any] = {}
    download: bool = False

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if not (self.name or self.folder or self.manifest):
            raise InputError("one of the keys `name`, `folder` and `manifest` is required")
        if self.source and self.scheme != "fixed":
            raise InputError(f"source cannot be combined with `scheme: {self.scheme}`; list the sites under targets")
        if self.columns.metadata and not self.manifest:
            raise InputError("columns.metadata names columns of a manifest, but manifest is not set")
        for key, names in {"classes": self.classes, "grades": self.grades}.items():
            if len(set(map(get_class_key, names))) < len(names):
                raise InputError(f"{key} lists one class twice: {', '.join(names)}")
        return self

    @property
    def title(self) -> str:
        return self.name or Path(self.folder or self.manifest or "").stem or "data"

    def create_preprocessing(
        self, dataset: Dataset, protocol: Protocol, image_size: int, full_decode: bool
    ) -> Preprocessing:
        """Return the preprocessing of `dataset`, the result of `open_dataset`, under a sweep's settings."""
        crop = self.crop or PROTOCOLS[protocol].crop
        return Preprocessing(
            recipe=dataset.preprocess, size=image_size, fit=self.fit, full_decode=full_decode, crop=crop
        )

    def download_files(self, data_directory: Path, cache_directory: Path) -> None:
        """Download the registered dataset's missing files into `data_directory`, if `download` is set."""
        if not self.download:
            return
        request = Request(data_directory, cache_directory)
        if not (files := self._discover_sites(request).remote_files):
            raise InputError(
                f"dataset.download is true, but {self.title} has no download; only MedMNIST at 28 pixels has one"
            )
        download_missing_files(files, request.file_index)

    def expand_scheme(self, request: Request) -> list[Self]:
        """Return one configuration with `scheme: fixed` for each set of source sites that `scheme` trains on."""
        if self.scheme == "fixed":
            return [self]
        sites = self._discover_sites(request).sites
        names = _resolve_site_names(self.targets, sites) or list(sites)
        if len(names) < 2:
            raise InputError(f"dataset.scheme is {self.scheme}, which requires at least 2 sites; got {len(names)}")
        configs = []
        for name in names:
            other_names = [other for other in names if other != name]
            source, targets = ([name], other_names) if self.scheme == "all-pairs" else (other_names, [name])
            configs.append(self.model_copy(update={"scheme": "fixed", "source": source, "targets": targets}))
        return configs

    def open_dataset(self, request: Request) -> Dataset:
        """Return the dataset with this configuration's source, targets and overrides. No site is read yet."""
        if self.scheme != "fixed":
            raise InputError(f"dataset.scheme is {self.scheme}; expected a result of expand_scheme")
        dataset = self._discover_sites(request)
        source = _resolve_site_names(self.source or list(dataset.source), dataset.sites)
        if not source:
            choices = ", ".join(dataset.sites) or "nothing: no site found"
            raise InputError(f"dataset.source is missing; choose from {choices}")
        targets = _resolve_site_names(self.targets, dataset.sites)
        targets = targets or [name for name in dataset.targets if name not in source]
        if not targets:
            raise InputError("the dataset has no target site")
        if shared_names := [name for name in targets if name in source]:
            raise InputError(f"the site {shared_names[0]!r} is both source and target")
        return replace(
            dataset,
            source=source,
            targets=targets,
            classes=[normalize_label(name) for name in self.classes] or dataset.classes,
            preprocess=self.preprocess or dataset.preprocess,
            patient_ids=self.patient_ids or dataset.patient_ids,
        )

    def get_site_patterns(self, dataset: Dataset) -> dict[str, re.Pattern[str]]:
        """Return the `patient_pattern` of each site that has one."""
        if isinstance(self.patient_pattern, dict):
            names = _resolve_site_names(list(self.patient_pattern), dataset.sites)
            return dict(zip(names, self.patient_pattern.values(), strict=True))
        return dict.fromkeys(dataset.sites, self.patient_pattern) if self.patient_pattern else {}

    def _discover_sites(self, request: Request) -> Dataset:
        """Return the registered dataset, if any, with the sites of `folder` and `manifest` as further targets."""
        user_sites: list[Mapping[str, SiteReader]] = []
        if self.folder:
            user_sites.append(discover_directory_sites(request.root / self.folder.replace("\\", "/")))
        if self.manifest:
            path = request.root / self.manifest.replace("\\", "/")
            has_pattern = isinstance(self.patient_pattern, re.Pattern)  # a mapping may omit the manifest's sites
            user_sites.append(discover_manifest_sites(path, request.root, self.columns, self.site, has_pattern))
        is_registered = self.name is not None and (self.name in datasets or not user_sites)
        dataset = datasets[self.title](replace(request, options=self.options)) if is_registered else Dataset({})
        if user_sites and dataset.synthetic:
            raise InputError(f"the dataset {self.name} is synthetic, and cannot share a table with your own sites")
        sites = {}
        for name, reader in dataset.sites.items():
            location = SiteLocation(request.root, (self.name, request.protocol, self.options, name))
            sites[name] = replace(reader, location=reader.location or location)
        targets = list(dataset.targets or dataset.sites)
        if base_sites := {reader.origin for reader in sites.values()} - {""}:
            targets = self._select_published_corruptions(sorted(base_sites)) or targets
        for additional_sites in user_sites:
            existing_keys = set(map(casefold_name, sites))
            if repeated_names := [name for name in additional_sites if casefold_name(name) in existing_keys]:
                raise InputError(f"the site {repeated_names[0]!r} is given twice, by different parts of `dataset`")
            sites |= additional_sites
            targets += additional_sites
        return replace(dataset, sites=sites, targets=targets)

    def _select_published_corruptions(self, base_sites: list[str]) -> list[str]:
        """Return the sites that `corruptions` names, in a dataset whose files are already corrupted."""
        if self.scheme != "fixed":
            raise InputError(f"dataset.scheme is {self.scheme}, but the sites of {self.name} show the same images")
        if self.corruptions is None:
            return []
        if self.targets or self.corruptions.clean:
            raise InputError(f"dataset.corruptions selects the targets of {self.name}; remove `targets` and `clean`")
        return [corruption.target_name for name in base_sites for corruption in self.corruptions.list_corruptions(name)]


def _resolve_site_names(names: list[str], sites: Mapping[str, SiteReader]) -> list[str]:
    """Return the names as `sites` spells them."""
    spellings = {casefold_name(name): name for name in sites}
    resolved_names = []
    for name in names:
        resolved_name = name if name in sites else spellings.get(casefold_name(normalize_site_name(name)))
        if resolved_name is None:
            raise InputError(format_unknown_name("site", name, sites))
        if resolved_name in resolved_names:
            raise InputError(f"the site {resolved_name!r} is listed twice under `dataset`")
        resolved_names.append(resolved_name)
    return resolved_names
