"""Atomic writes and size-limited reads."""

import codecs
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

lazy from bs4.dammit import UnicodeDammit

from tta_bench.core.errors import InputError

PARTIAL_FILE_SUFFIX = ".partial"
_EMPTY_CONTENTS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` after it has been written and synced to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_FILE_SUFFIX}")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes | str) -> None:
    with open_atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def read_bytes(path: Path, limit_mb: int) -> bytes:
    """Return the content of a user's file. An unreadable file, or one over `limit_mb`, is an InputError."""
    try:
        if path.stat().st_size > limit_mb * 2**20:
            raise InputError(f"{path} is over the limit of {limit_mb} MB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path, limit_mb: int) -> str:
    """Return `read_bytes` decoded by its byte order mark, or else as UTF-8 or Windows-1252."""
    content = read_bytes(path, limit_mb)
    if content.isascii():
        return content.decode()
    if content in _EMPTY_CONTENTS:  # UnicodeDammit logs an empty result as a decoding error
        return ""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
