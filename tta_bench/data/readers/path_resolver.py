"""Resolution of the paths in a manifest."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tta_bench.data.readers.file_index import casefold_name, is_image_candidate, list_directory


class PathResolver:
    """Resolves paths that were written on another system: with backslashes, in another case, or without an extension.

    Args:
        base_directories: The directories that a relative path may start from.
    """

    def __init__(self, base_directories: Sequence[Path]) -> None:
        self.base_directories = list(dict.fromkeys(map(os.path.abspath, base_directories)))
        self._get_paths_by_name = cache(_index_directory)

    def find_files(self, raw_path: str) -> list[str]:
        """Return the files that `raw_path` can mean: the exact matches if there are any, else the inexact ones."""
        relative_path = raw_path.replace("\\", "/")
        candidates = dict.fromkeys(
            os.path.normpath(os.path.join(directory, relative_path)) for directory in self.base_directories
        )
        exact_matches = [path for path in candidates if os.path.isfile(path)]
        return exact_matches or [
            match for path in candidates for match in self._find_inexact_matches(path) if os.path.isfile(match)
        ]

    def _find_inexact_matches(self, path: str) -> list[str]:
        parent, name = os.path.split(path)
        if not name:
            return []
        parents = [parent] if os.path.isdir(parent) else filter(os.path.isdir, self._find_inexact_matches(parent))
        key = casefold_name(name)
        return [match for directory in parents for match in self._get_paths_by_name(directory).get(key, ())]


def _index_directory(directory: str) -> dict[str, list[str]]:
    """Return a directory's entries by their casefolded names, and its images also by their stems."""
    paths_by_name = defaultdict(list)
    for entry in list_directory(directory):
        paths_by_name[casefold_name(entry.name)].append(entry.path)
        if "." in entry.name and entry.is_file() and is_image_candidate(entry.name):
            paths_by_name[casefold_name(os.path.splitext(entry.name)[0])].append(entry.path)
    return paths_by_name
