"""Reads the state dicts in other programs' weight files, without running code from them."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch import Tensor

from tta_bench.core.errors import InputError
from tta_bench.models.safetensors_io import is_safetensors_file, load_tensors

type StateDict = dict[str, Tensor]

_WRAPPER_MODULE_NAMES = {"module", "_orig_mod"}  # added by DataParallel and torch.compile
_MAX_NESTING_DEPTH = 4
# Types that training scripts save beside the weights. None is imported or called: each is replaced by a placeholder.
_METADATA_TYPE_PATTERN = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|typing\.Any|pathlib\.[\w.]*Path|datetime\.\w+|omegaconf\.[\w.]+"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|builtins\.(dict|list|int|float|str|bool)"
)
_METADATA_DICT_TYPE_PATTERN = re.compile(
    r"collections\.defaultdict|easydict\.EasyDict|yacs\.config\.CfgNode|[\w.]*lightning[\w.]*\.AttributeDict"
)


class _Placeholder:
    """Replaces a metadata object, and discards its content."""

    def __new__(cls, *arguments: object) -> _Placeholder:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class _DictPlaceholder:
    """Replaces a subclass of `dict` with `OrderedDict`, into which torch's unpickler can put items and attributes."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


@dataclass(frozen=True)
class WeightFile:
    """The tensors of a file.

    Attributes:
        path: The file.
        state_dicts: Each mapping that holds tensors, by its key prefix in the file, such as `state_dict.` or "".
        architecture: The architecture that the file names under `arch`, as timm's training script writes it.
        module_names: The modules that torch recorded with the state dicts, including those without tensors.
    """

    path: Path
    state_dicts: dict[str, StateDict]
    architecture: str | None
    module_names: frozenset[str]


def read_weight_file(path: Path, weights_key: str | None = None) -> WeightFile:
    """Read a safetensors file or a file of `torch.save`.

    Args:
        path: The file.
        weights_key: Keep only the tensors under this dotted key, such as `model_ema` or `state_dict.network`.

    Raises:
        InputError: The file is unreadable, could run code, or has no tensor under `weights_key`.
    """
    content = _load_content(path)
    state_dicts, module_names = {}, set[str]()
    for prefix, mapping in _walk_mappings(content):
        tensors = _remove_wrapper_names(mapping, path)
        if weights_key:
            tensors = {key: value for key, value in tensors.items() if (prefix + key).startswith(f"{weights_key}.")}
        if tensors:
            state_dicts[prefix] = tensors
            module_names.update(getattr(mapping, "_metadata", ()))
    if not state_dicts:
        raise InputError(f"{path} holds no state dict" + (f" under the key {weights_key!r}" if weights_key else ""))
    architecture = content.get("arch")
    return WeightFile(
        path, state_dicts, architecture if isinstance(architecture, str) else None, frozenset(module_names)
    )


def find_key_prefixes(tensors: StateDict, key: str) -> list[str]:
    """Return each dotted prefix under which `tensors` has `key`, or [""] if it has it nowhere."""
    return [name.removesuffix(key) for name in tensors if f".{name}".endswith(f".{key}")] or [""]


def are_state_dicts_equal(first: StateDict, second: StateDict) -> bool:
    return first.keys() == second.keys() and all(torch.equal(tensor, second[key]) for key, tensor in first.items())


def select_only_state_dict(path: Path, candidates: Mapping[str, StateDict]) -> StateDict:
    """Return the state dict that all `candidates`, by key prefix, are copies of, or refuse to choose between them."""
    first, *others = candidates.values()
    if not all(are_state_dicts_equal(first, other) for other in others):
        keys = ", ".join(repr(prefix.removesuffix(".")) for prefix in candidates)
        raise InputError(
            f"{path} holds different models under the keys {keys}; choose one with --weights-key, or with "
            "`weights_key` in a sweep file"
        )
    return first


def require_finite_tensors(path: Path, tensors: StateDict) -> None:
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            raise InputError(f"{path}: the tensor {key} has NaN or infinite values")


def summarize_keys(keys: Sequence[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")


def _load_content(path: Path) -> Any:
    try:
        if is_safetensors_file(path):
            return load_tensors(path)
        type_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else []
        placeholders: list[Any] = []
        for name in type_names:
            if _METADATA_DICT_TYPE_PATTERN.fullmatch(name):
                placeholders.append((_DictPlaceholder, name))
            elif _METADATA_TYPE_PATTERN.fullmatch(name):
                placeholders.append((_Placeholder, name))
            else:
                raise pickle.UnpicklingError(f"GLOBAL {name}")
        with torch.serialization.safe_globals(placeholders):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        match = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it refers to {match[1]}" if match else "it is not a plain checkpoint of PyTorch 1.6 or later"
        raise InputError(
            f"{path} is refused: {cause}, and loading it could run code. "
            "In the program that wrote it, save model.state_dict() alone"
        ) from None
    except Exception as error:  # torch and safetensors raise many unrelated types for a corrupt file
        raise InputError(f"{path} cannot be read as a checkpoint: {str(error)[:200]}") from None


def _walk_mappings(content: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    if isinstance(content, Mapping) and depth <= _MAX_NESTING_DEPTH:
        yield prefix, content
        for key, value in content.items():
            if isinstance(key, str):
                yield from _walk_mappings(value, f"{prefix}{key}.", depth + 1)


def _remove_wrapper_names(mapping: Mapping[Any, Any], path: Path) -> StateDict:
    tensors: StateDict = {}
    for key, value in mapping.items():
        if isinstance(value, Tensor):
            name = ".".join(part for part in str(key).split(".") if part not in _WRAPPER_MODULE_NAMES)
            if name in tensors and not torch.equal(tensors[name], value):
                raise InputError(f"{path} has two different tensors for the key {name}")
            tensors[name] = value.detach()
    return tensors
