"""Content hashes of image files, cached until a file's size or timestamps change."""

import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import batched
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import write_atomic
from tta_bench.core.hashing import hash_bytes, hash_file, hash_json
from tta_bench.data.array_items import open_image_array, parse_item_path

_THREAD_COUNT = 8
_FILES_PER_TASK = 64


def compute_file_hashes(paths: Sequence[str], cache_directory: Path | None) -> list[str]:
    """Return the hash of each file's bytes, or of each array item's pixels.

    Args:
        paths: Files, or items of arrays.
        cache_directory: Where the hashes of files are cached between calls. None disables the cache.
    """
    hashes, file_paths = {}, []
    open_cached_array = cache(open_image_array)
    for path in paths:
        if item := parse_item_path(path):
            pixels = open_cached_array(item[0])[item[1] : item[1] + 1]
            hashes[path] = hash_bytes(repr(pixels.shape).encode() + pixels.tobytes())
        else:
            file_paths.append(path)
    if file_paths:
        hashes.update(zip(file_paths, _compute_cached_hashes(file_paths, cache_directory), strict=True))
    return [hashes[path] for path in paths]


def _compute_cached_hashes(paths: Sequence[str], cache_directory: Path | None) -> list[str]:
    try:
        cache_keys = list(map(_get_cache_key, paths))
        cache_path = cache_directory / f"{hash_json(os.path.commonpath(paths))}.json" if cache_directory else None
        hashes = _load_hash_cache(cache_path)
        if uncached := [(key, path) for key, path in zip(cache_keys, paths, strict=True) if key not in hashes]:
            with ThreadPoolExecutor(_THREAD_COUNT) as executor:
                for batch_hashes in executor.map(_hash_files, batched(uncached, _FILES_PER_TASK, strict=False)):
                    hashes |= batch_hashes
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    if uncached and cache_path:
        write_atomic(cache_path, json.dumps(hashes))
    return [hashes[key] for key in cache_keys]


def _get_cache_key(path: str) -> str:
    # ctime detects a replaced file whose size and mtime were preserved, as by `cp -p` and unzip.
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"


def _hash_files(keys_and_paths: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {key: hash_file(Path(path)) for key, path in keys_and_paths}


def _load_hash_cache(cache_path: Path | None) -> dict[str, str]:
    try:
        return dict(json.loads(cache_path.read_bytes())) if cache_path else {}
    except FileNotFoundError, ValueError:
        return {}
