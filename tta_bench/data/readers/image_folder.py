"""The user's own sites, laid out as <site>/<class>/<image>."""

from functools import partial
from pathlib import Path

from tta_bench.core.errors import InputError, format_error_list
from tta_bench.data.datasets import SiteLocation, SiteReader
from tta_bench.data.labels import normalize_label
from tta_bench.data.readers.file_index import (
    casefold_name,
    find_directory,
    is_image_candidate,
    list_directory,
    walk_files,
)
from tta_bench.data.sites import Sample


def discover_directory_sites(directory: Path) -> dict[str, SiteReader]:
    """Return a reader for each subdirectory, by site name."""
    sites = {}
    first_paths: dict[str, str] = {}
    for entry in (entry for entry in list_directory(directory) if entry.is_dir()):
        name = normalize_site_name(entry.name)
        if (first_path := first_paths.setdefault(casefold_name(name), entry.path)) != entry.path:
            raise InputError(
                f"the directories {first_path!r} and {entry.path!r} both name the site {name!r}; merge or rename them"
            )
        sites[name] = SiteReader(partial(read_class_directories, entry.path), location=SiteLocation(Path(entry.path)))
    return sites


def normalize_site_name(name: str) -> str:
    """Apply `normalize_label`, except that a site named `01` keeps its leading zero."""
    return name.strip() if name.strip().isdigit() else normalize_label(name)


def read_named_directory(data_directory: Path, relative_path: str) -> list[Sample]:
    """Return `read_class_directories` of a directory in `data_directory`, or raise `MissingSiteError`."""
    return read_class_directories(find_directory(data_directory, relative_path))


def read_class_directories(site_directory: str | Path) -> list[Sample]:
    """Return the images below each subdirectory of `site_directory`, labeled with the subdirectory's name."""
    entries = list_directory(site_directory)
    if unlabeled_paths := [entry.path for entry in entries if not entry.is_dir() and is_image_candidate(entry.path)]:
        headline = f"{len(unlabeled_paths)} file(s) are outside any class directory, so they have no label"
        raise InputError(format_error_list(headline, unlabeled_paths))
    return [
        Sample(path, entry.name)
        for entry in entries
        if entry.is_dir()
        for path in walk_files(entry.path)
        if is_image_candidate(path)
    ]
