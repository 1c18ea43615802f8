"""Tensors with versioned JSON metadata, in one safetensors file. Loading one runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import write_atomic
from tta_bench.storage.documents import FORMAT_VERSION, check_format_version

_METADATA_KEY = "tta_bench"


def save_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write `tensors` and the JSON-serializable `metadata` atomically. `read_metadata` checks `kind`."""
    header = json.dumps({"kind": kind, "version": FORMAT_VERSION, **metadata})
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomic(path, save(copies, {_METADATA_KEY: header}))


def is_safetensors_file(path: Path) -> bool:
    """Return whether `path` has the suffix, or starts with an 8-byte header length and a JSON object."""
    if path.suffix == ".safetensors":
        return True
    with path.open("rb") as file:
        return file.read(10)[4:] == b'\0\0\0\0{"'


def read_optional_metadata(path: Path) -> dict[str, Any] | None:
    """Return the metadata, or None for a safetensors file that another program wrote."""
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get(_METADATA_KEY)
        metadata: dict[str, Any] | None = None if header is None else json.loads(header)
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if metadata is not None:
        check_format_version(metadata.pop("version"), path)
    return metadata


def read_metadata(path: Path, kind: str) -> dict[str, Any]:
    metadata = read_optional_metadata(path)
    if metadata is None or metadata.pop("kind") != kind:
        raise InputError(f"{path} is not a tta_bench {kind}")
    return metadata


def load_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, under their names without it."""
    with safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
        return {name.removeprefix(prefix): file.get_tensor(name).clone() for name in names}


def add_key_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def remove_key_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, under their names without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
