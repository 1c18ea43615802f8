"""A site's file: the path, label and metadata of each image. Predictions identify images by hash alone."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.arrays import IntArray
from tta_bench.core.file_io import open_atomic
from tta_bench.storage.documents import FORMAT_VERSION, check_format_version
from tta_bench.storage.output_directory import OutputDirectory

_METADATA_PREFIX = "metadata_"


@dataclass(frozen=True)
class SiteFile:
    """Every array has shape [image_count], in the site's order. `metadata` has one for each manifest column."""

    file_hashes: NDArray[np.bytes_]
    labels: IntArray
    paths: NDArray[np.str_]
    metadata: dict[str, NDArray[np.str_]] = field(default_factory=dict)


def read_site_file(output_directory: OutputDirectory, site_key: str) -> SiteFile | None:
    """Return the stored site, or None if the output directory lacks its file."""
    path = output_directory.get_site_path(site_key)
    if not path.exists():
        return None
    with np.load(path) as arrays:
        check_format_version(int(arrays["version"]), path)
        metadata = {
            name.removeprefix(_METADATA_PREFIX): arrays[name] for name in arrays if name.startswith(_METADATA_PREFIX)
        }
        return SiteFile(arrays["images"], arrays["labels"], arrays["paths"], metadata)


def write_site_file(output_directory: OutputDirectory, site_key: str, site: SiteFile) -> None:
    """Store a site. Metadata columns that another sweep stored for the same site are kept."""
    stored = read_site_file(output_directory, site_key)
    metadata = (stored.metadata if stored else {}) | site.metadata
    arrays: dict[str, np.ndarray] = {_METADATA_PREFIX + column: values for column, values in metadata.items()}
    arrays |= {"images": site.file_hashes, "labels": site.labels, "paths": site.paths}
    with open_atomic(output_directory.get_site_path(site_key)) as file:
        np.savez_compressed(file, allow_pickle=False, version=FORMAT_VERSION, **arrays)
