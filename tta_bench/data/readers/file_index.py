"""Directory traversal and path lookup that tolerate other systems' metadata files, case and Unicode forms."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tta_bench.core.errors import InputError, format_error_list
from tta_bench.core.hashing import hash_file
from tta_bench.data.sites import Sample

_IGNORED_FILE_NAMES = {
    "__macosx",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "__pycache__",
    "icon\r",
    "dicomdir",
}
_NON_IMAGE_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".xls", ".xlsx", ".doc", ".docx", ".pdf", ".yaml", ".yml"),
    *(".xmp", ".log", ".ini", ".db", ".py", ".ipynb", ".html", "zone.identifier", "readme", "license"),
)
_MAX_LISTED_ITEMS = 10


class MissingSiteError(InputError):
    """A site is absent, as opposed to present and invalid."""


def casefold_name(name: str) -> str:
    """Return a form that is equal for names that Windows or macOS treat as one."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).casefold()


def list_directory(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return a directory's entries by name, without hidden files and system files."""
    try:
        with os.scandir(directory) as entries:
            visible_entries = [
                entry
                for entry in entries
                if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _IGNORED_FILE_NAMES
            ]
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}") from None
    return sorted(visible_entries, key=lambda entry: entry.name)


def walk_files(directory: str | Path, _ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield every file below `directory`. Symbolic links are followed, except those that form a cycle."""
    real_path = os.path.realpath(directory)
    if real_path not in _ancestors:
        for entry in list_directory(directory):
            if entry.is_dir():
                yield from walk_files(entry.path, _ancestors | {real_path})
            else:
                yield entry.path


def is_image_candidate(path: str) -> bool:
    """Return whether a file may be an image. One of an unknown type is, so that it is refused and not skipped."""
    return not path.lower().endswith(_NON_IMAGE_SUFFIXES)


class FileIndex:
    """The files below `root`, looked up by the last components of their paths, ignoring case."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._paths_by_name: dict[str, list[str]] = defaultdict(list)
        for path in walk_files(root) if root.is_dir() else ():
            self._paths_by_name[casefold_name(os.path.basename(path))].append(path)

    def find_all(self, suffix: str) -> list[str]:
        """Return the files whose paths end with the components of `suffix`."""
        suffix = casefold_name("/" + suffix).replace("/", os.sep)
        candidates = self._paths_by_name.get(os.path.basename(suffix), ())
        return [path for path in candidates if casefold_name(path).endswith(suffix)]

    def find_nearest(self, suffix: str, label_path: Path) -> str | None:
        """Return the match of `suffix` that has the longest common path with `label_path`, or None."""
        matches = self.find_all(suffix)
        if len(matches) < 2:
            return next(iter(matches), None)
        common_lengths = [len(os.path.commonpath([path, label_path])) for path in matches]
        nearest = [path for path, length in zip(matches, common_lengths, strict=True) if length == max(common_lengths)]
        if len(nearest) > 1:
            raise InputError(format_error_list(f"several files could be the {suffix} that {label_path} lists", nearest))
        return nearest[0]


def find_directory(root: Path, relative_path: str) -> Path:
    """Return the directory `relative_path` in `root`, ignoring case. Unlike `FileIndex`, it walks no images."""
    directory = root
    for name in relative_path.split("/"):
        entries = list_directory(directory) if directory.is_dir() else []
        matches = [entry.name for entry in entries if casefold_name(entry.name) == casefold_name(name)]
        if not matches:
            raise MissingSiteError(f"there is no directory {relative_path} in {root}")
        directory /= name if name in matches else matches[0]
    return directory


def find_unique_file(file_index: FileIndex, suffix: str, candidates: Sequence[str] | None = None) -> Path:
    """Return the only file that matches `suffix`, or the only one of `candidates`. Identical copies count as one."""
    paths = [Path(path) for path in (file_index.find_all(suffix) if candidates is None else candidates)]
    if not paths:
        raise MissingSiteError(f"there is no {suffix} below {file_index.root}")
    if len(paths) > 1 and len(set(map(hash_file, paths))) > 1:
        raise InputError(format_error_list(f"there are several different files {suffix}; keep the publisher's", paths))
    return paths[0]


def resolve_sample_paths(file_index: FileIndex, label_path: Path, samples: Iterable[Sample]) -> list[Sample]:
    """Return `samples` with each path suffix, such as `train/10_left.jpeg`, replaced by the file that it matches."""
    resolved_samples, missing_paths = [], []
    for sample in samples:
        if path := file_index.find_nearest(sample.path, label_path):
            resolved_samples.append(sample._replace(path=path))
        else:
            missing_paths.append(sample.path)
    if missing_paths and not resolved_samples:
        raise MissingSiteError(f"{label_path} exists, but none of its images, such as {missing_paths[0]}")
    if missing_paths:
        headline = f"{len(missing_paths)} image(s) that {label_path} lists do not exist, such as"
        raise InputError(format_error_list(headline, missing_paths[:_MAX_LISTED_ITEMS]))
    return resolved_samples
