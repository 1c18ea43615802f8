"""Format versions, and versioned JSON documents with a checksum."""

import json
from pathlib import Path

from pydantic import BaseModel

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import write_atomic
from tta_bench.core.hashing import hash_json

FORMAT_VERSION = 1


class NewerFormatError(InputError):
    """Written by a later release. Unlike a corrupt file, it must never be replaced."""


def check_format_version(version: int, name: object) -> None:
    """Raise `NewerFormatError` if this release cannot read the format `version` of the file `name`."""
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{name} has format version {version}, and this release reads up to version {FORMAT_VERSION}; "
            "upgrade tta_bench"
        )


class CorruptFileError(Exception):
    """A stored file is truncated or altered. Running its sweep again replaces it."""


def write_document(path: Path, document: BaseModel) -> None:
    """Write `document` as JSON, with the format version and a checksum."""
    content = {"version": FORMAT_VERSION, **document.model_dump(mode="json")}
    write_atomic(path, json.dumps({**content, "checksum": hash_json(content)}, indent=1))


def read_document[Document: BaseModel](path: Path, model: type[Document]) -> Document:
    """Read a file that `write_document` wrote. The checksum covers the stored fields, so `model` may have new ones."""
    try:
        content = json.loads(path.read_bytes())
        check_format_version(content["version"], path)
        if content.pop("checksum") != hash_json(content):
            raise CorruptFileError(f"{path} is damaged: its checksum does not match")
        return model.model_validate(content)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(f"{path} is damaged: {str(error).splitlines()[0]}") from None
