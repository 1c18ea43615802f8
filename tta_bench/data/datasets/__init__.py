"""The registry of datasets. An entry is a function from a `Request` to a `Dataset`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tta_bench.core.registry import Registry
from tta_bench.data.corrupted_targets import Corruption
from tta_bench.data.download import RemoteFile
from tta_bench.data.images.preprocess import Recipe
from tta_bench.data.patients import PatientIdScope
from tta_bench.data.protocols import PROTOCOLS, Protocol, ProtocolSpec
from tta_bench.data.readers.file_index import FileIndex
from tta_bench.data.sites import Sample


@dataclass(frozen=True)
class Request:
    """What a dataset function receives.

    Attributes:
        root: The data directory.
        cache_directory: A directory for datasets that generate or extract files.
        protocol: The sweep's protocol.
        options: The sweep file's `dataset.options`.
    """

    root: Path
    cache_directory: Path
    protocol: Protocol = "default"
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def file_index(self) -> FileIndex:
        return FileIndex(self.root)

    @property
    def protocol_spec(self) -> ProtocolSpec:
        return PROTOCOLS[self.protocol]


class DownloadInfo(NamedTuple):
    """What `tta-bench check` tells a user who needs a public site."""

    location: str
    terms: str
    layout: str


class SiteLocation(NamedTuple):
    """Where a site is defined: a directory or a table, and the JSON values that select the site's labels in it."""

    path: Path
    selectors: tuple[object, ...] = ()


@dataclass(frozen=True)
class SiteReader:
    """A site that has not been read yet.

    Attributes:
        read: Returns the site's images. It raises `MissingSiteError` if the site is absent.
        download_info: How to obtain a public site.
        published_counts: The published number of images in each class.
        location: None for a site of a registered dataset, which the dataset's name and options locate.
        corruption: The published corruption that the files have, if any.
    """

    read: Callable[[], list[Sample]]
    download_info: DownloadInfo | None = None
    published_counts: Sequence[int] = ()
    location: SiteLocation | None = None
    corruption: Corruption | None = None

    @property
    def origin(self) -> str:
        """See `Site.origin`."""
        return self.corruption.base_site if self.corruption else ""


@dataclass(frozen=True)
class Dataset:
    """Sites, and the defaults of a sweep on them.

    Attributes:
        sites: The readers, by site name.
        source: The sites to train on.
        targets: The sites to adapt to. Empty for every site outside the source.
        classes: The class names, with the positive class last. Empty for the classes that the source has.
        preprocess: The preprocessing recipe.
        training: Training defaults that suit these images.
        synthetic: Whether the images are generated.
        graded: Whether `classes` are grades in order of severity. None means that numbers are, and words are not.
        output_classes: The output order of other programs' models, if it is not that of `classes`.
        patient_ids: `local` if equal patient ids in two sites are not to be treated as one patient.
        remote_files: What `dataset.download` gets.
    """

    sites: Mapping[str, SiteReader]
    source: Sequence[str] = ()
    targets: Sequence[str] = ()
    classes: Sequence[str] = ()
    preprocess: Recipe = "plain"
    training: Mapping[str, float] = field(default_factory=dict)
    synthetic: bool = False
    graded: bool | None = None
    patient_ids: PatientIdScope = "global"
    output_classes: Sequence[str] = ()
    remote_files: Sequence[RemoteFile] = ()


datasets: Registry[Callable[[Request], Dataset]] = Registry("dataset", __name__)
