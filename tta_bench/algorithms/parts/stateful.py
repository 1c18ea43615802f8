"""Defines which attributes of an object are its state, and the keys under which they are stored."""

import random
from collections import deque
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from tta_bench.models.classifier import Classifier

_LIBRARY_PACKAGES = {"torch", "torchvision", "timm"}
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
_CONSTANT_TYPES = (Enum, BaseModel, torch.dtype, torch.device)


class Stateful:
    """An object whose attributes are its state. Each declaration below extends those of the base classes."""

    transient_attributes: ClassVar[tuple[str, ...]] = ()
    """Attributes that are not saved."""
    state_keys: ClassVar[Mapping[str, str]] = {}
    """Attribute name to stored key, where they differ. Add an entry when renaming an attribute, so old files load."""
    optional_state_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that a saved state may lack. Their attributes then keep their initial values."""


def list_declared_values(instance: object, declaration: str) -> list[str]:
    """Concatenate the class attribute `declaration` over the classes of `instance`."""
    return [value for base in type(instance).__mro__ for value in vars(base).get(declaration, ())]


def get_state_keys(instance: object) -> dict[str, str]:
    """Return `state_keys`, merged over the classes of `instance`."""
    bases = reversed(type(instance).__mro__)
    return {name: key for base in bases for name, key in vars(base).get("state_keys", {}).items()}


def is_state_object(value: object) -> bool:
    """Whether `value` is saved by its attributes: a `Stateful` object, a dataclass instance or a namespace."""
    return isinstance(value, Stateful | SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type))


def get_attributes(instance: Any) -> dict[str, Any]:
    """Return the attributes of a `Stateful` object, dataclass or namespace that belong to its state."""
    attributes = vars(instance) if hasattr(instance, "__dict__") else {}
    slots = {name: getattr(instance, name) for name in getattr(instance, "__slots__", ()) if hasattr(instance, name)}
    transient_names = list_declared_values(instance, "transient_attributes")
    return {name: value for name, value in (attributes | slots).items() if name not in transient_names}


def is_declared_attribute(instance: object, name: str) -> bool:
    """Whether `instance` has the attribute `name`, or one of its methods can assign it later."""
    return hasattr(instance, name) or name in list_declared_values(instance, "__static_attributes__")


def list_submodules(module: nn.Module) -> list[tuple[str, nn.Module, bool]]:
    """Return `(path, submodule, is_library_code)` for `module` and its descendants.

    Library code is a class of torch, torchvision or timm, or any layer of the source network. Its attributes are
    mostly configuration, and they vary between library versions.
    """
    source_layers = {layer for part in module.modules() if isinstance(part, Classifier) for layer in part.modules()}
    return [
        (path, layer, layer in source_layers or type(layer).__module__.partition(".")[0] in _LIBRARY_PACKAGES)
        for path, layer in module.named_modules()
    ]


def get_module_attributes(module: nn.Module, is_library_code: bool) -> dict[str, Any]:
    """Return the state of `module` itself that `state_dict` omits: plain attributes and non-persistent buffers."""
    attributes = {name: value for name, value in get_attributes(module).items() if name not in _MODULE_INTERNALS}
    for name, buffer in module._buffers.items():
        if buffer is None or name in module._non_persistent_buffers_set:
            attributes[name] = buffer
    if is_library_code:
        return {name: value for name, value in attributes.items() if _is_plain_data(value)}
    return {name: value for name, value in attributes.items() if not _is_constant(value)}


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANT_TYPES) or (callable(value) and not isinstance(value, Stateful))


def _is_plain_data(value: Any) -> bool:
    match value:
        case Enum():
            return False
        case None | int() | float() | str() | Tensor() | np.ndarray() | np.generic():
            return True
        case torch.Generator() | np.random.Generator() | np.random.RandomState() | random.Random():
            return True
        case dict():
            return all(map(_is_plain_data, [*value, *value.values()]))
        case list() | tuple() | set() | deque():
            return all(map(_is_plain_data, value))
    return is_state_object(value) and all(map(_is_plain_data, get_attributes(value).values()))
