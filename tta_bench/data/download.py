"""Downloads a publisher's file into the data directory. Only `tta-bench sweep` calls it, under `dataset.download`."""

import hashlib
import logging
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
lazy from urllib.request import urlopen

from tta_bench.core.file_io import open_atomic
from tta_bench.data.readers.file_index import FileIndex

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**20


class RemoteFile(NamedTuple):
    """A file that needs no account, with the address and the checksum that its publisher gives."""

    name: str
    url: str
    md5: str


def download_missing_files(files: Sequence[RemoteFile], file_index: FileIndex) -> None:
    """Download each of `files` whose name occurs nowhere in the data directory, so that no file is overwritten.

    Raises:
        OSError: A transfer failed, or gave other content than the publisher's. That file is not written.
    """
    for file in files:
        if not file_index.find_all(file.name):
            _download_file(file, file_index.root / file.name)


def _download_file(file: RemoteFile, path: Path) -> None:
    logger.info("Downloading %s to %s.", file.url, path)
    digest = hashlib.md5(usedforsecurity=False)
    try:
        with urlopen(file.url, timeout=TIMEOUT_SECONDS) as response, open_atomic(path) as destination:
            while chunk := response.read(_CHUNK_BYTES):
                digest.update(chunk)
                destination.write(chunk)
            if digest.hexdigest() != file.md5:
                raise OSError(f"its MD5 checksum is {digest.hexdigest()}; expected {file.md5}")
    except (OSError, HTTPException) as error:
        raise OSError(
            f"the download of {file.url} failed: {error}. Run the command again, or save the file as {path} yourself"
        ) from None
