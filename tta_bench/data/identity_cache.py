"""Caches the pixel hashes and signatures that `check` computes, so that it decodes only new and changed files."""

import os
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import PIL

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import open_atomic
from tta_bench.core.hashing import hash_bytes, hash_json
from tta_bench.core.source_hashing import hash_package_source
from tta_bench.data.images.cache import ImageIdentity, identify_images
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.data.sites import Site


def identify_site_images(
    site: Site, preprocessing: Preprocessing, thread_count: int, cache_directory: Path
) -> list[ImageIdentity | InputError]:
    """Return what `identify_images` yields for the site's files. An error is never cached.

    An identity is reused only for the same file content, path, preprocessing and code.
    """
    cache_path = cache_directory / f"{hash_json(site.name, preprocessing.model_dump())}.npz"
    code_hash = _hash_decoding_code()
    keys = [
        hash_bytes(file_hash + os.fsencode(path)) for file_hash, path in zip(site.file_hashes, site.paths, strict=True)
    ]
    results: dict[str, ImageIdentity | InputError] = {**_read_identities(cache_path, code_hash)}
    if uncached_paths := {key: path for key, path in zip(keys, site.paths, strict=True) if key not in results}:
        identities = identify_images(list(uncached_paths.values()), preprocessing, thread_count)
        results.update(zip(uncached_paths, identities, strict=True))
        readable = {key: result for key in keys if isinstance(result := results[key], ImageIdentity)}
        _write_identities(cache_path, code_hash, readable)
    return [results[key] for key in keys]


@cache
def _hash_decoding_code() -> str:
    return hash_json(hash_package_source(), PIL.__version__, np.__version__)


def _read_identities(path: Path, code_hash: str) -> dict[str, ImageIdentity]:
    """A missing, corrupt or outdated file is an empty cache."""
    with suppress(FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError), np.load(path) as arrays:
        if arrays["code_hash"] == code_hash:
            identities = map(ImageIdentity, arrays["pixel_hashes"].tolist(), arrays["signatures"], strict=True)
            return dict(zip(arrays["keys"].tolist(), identities, strict=True))
    return {}


def _write_identities(path: Path, code_hash: str, identities: dict[str, ImageIdentity]) -> None:
    with open_atomic(path) as file:
        np.savez(
            file,
            code_hash=code_hash,
            keys=list(identities),
            pixel_hashes=[identity.pixel_hash for identity in identities.values()],
            signatures=[identity.signature for identity in identities.values()],
        )
