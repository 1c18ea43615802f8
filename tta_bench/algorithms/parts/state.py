"""Converts an adapter's state to JSON and tensors, so that an algorithm needs no serialization code.

A scalar is stored as it is. Any other value is a dictionary whose first key is its type tag. A mutable value that is
reachable by several paths has an `id`, so that it is restored as one object.
"""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from tta_bench.algorithms.parts.state_loading import INITIAL_VALUE, deserialize_state
from tta_bench.algorithms.parts.stateful import (
    Stateful,
    get_attributes,
    get_module_attributes,
    get_state_keys,
    is_state_object,
    list_submodules,
)

__all__ = ["INITIAL_VALUE", "Stateful", "deserialize_state", "serialize_state"]


def serialize_state(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return a JSON description of `value`, which `deserialize_state` restores.

    Args:
        value: An adapter, or any part of its state.
        tensors: Receives a copy of every tensor, under the name that the description uses.

    Raises:
        TypeError: If an attribute has a type that cannot be saved.
    """
    return _Serializer(tensors).serialize(value, type(value).__name__)


class _Serializer:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.visited: dict[int, tuple[int, dict[str, Any], Any]] = {}  # holds each value, so its id() is not reused

    def serialize(self, value: Any, location: str) -> Any:
        if value is None or (isinstance(value, int | float | str) and not isinstance(value, np.generic)):
            return value
        if isinstance(value, tuple):
            return self.describe(value, location)
        if id(value) in self.visited:
            index, description, _ = self.visited[id(value)]
            is_cycle = not description.keys() - {"id"}
            description["id"] = index
            return {"reference": index} if is_cycle else description
        description = {}
        self.visited[id(value)] = len(self.visited), description, value
        content = self.describe(value, location) | description
        description.clear()
        description.update(content)
        return description

    def serialize_items(self, items: Iterable[tuple[Any, Any]], location: str) -> list[Any]:
        return [[self.serialize(key, location), self.serialize(item, f"{location}.{key}")] for key, item in items]

    def add_tensor(self, tensor: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = tensor.detach().clone()
        return name

    def describe(self, value: Any, location: str) -> dict[str, Any]:
        match value:
            case Tensor():
                description: dict[str, Any] = {"tensor": self.add_tensor(value)}
                if value.is_leaf and value.grad is not None:  # accumulated over batches, and not yet applied
                    description["grad"] = self.add_tensor(value.grad)
                return description
            case np.ndarray() | np.generic() if value.dtype.kind not in "OV" and not np.ma.isMaskedArray(value):
                name = self.add_tensor(torch.tensor(np.frombuffer(value.tobytes(), dtype=np.uint8)))
                shape = list(value.shape) if isinstance(value, np.ndarray) else None
                return {"array": name, "dtype": value.dtype.str, "shape": shape}
            case torch.Generator():
                return {"generator": self.serialize(value.get_state(), location)}
            case np.random.Generator():
                return {"numpy generator": self.serialize(value.bit_generator.state, location)}
            case np.random.RandomState():
                return {"numpy random state": self.serialize(value.get_state(), location)}
            case random.Random():
                return {"python generator": self.serialize(value.getstate(), location)}
            case nn.Module():
                return self.describe_module(value, location)
            case torch.optim.Optimizer():
                return {"optimiser": self.serialize(value.state_dict(), location)}
            case LRScheduler():
                return {"scheduler": self.serialize(value.state_dict(), location)}
            case dict():
                return self.describe_dictionary(value, location)
            case list() | tuple() | set() | deque():
                return self.describe_collection(value, location)
        if is_state_object(value):
            keys = get_state_keys(value)
            items = [(keys.get(name, name), item) for name, item in get_attributes(value).items()]
            return {"object": self.serialize_items(items, location), "class": _get_class_name(value)}
        raise TypeError(
            f"cannot save {location} of type {type(value).__name__}; "
            "derive its class from Stateful, or list the attribute in transient_attributes"
        )

    def describe_module(self, module: nn.Module, location: str) -> dict[str, Any]:
        entries = self.serialize_items(module.state_dict(keep_vars=True).items(), location)
        attributes = {
            path: self.serialize_items(
                get_module_attributes(layer, is_library_code).items(), f"{location}.{path}".rstrip(".")
            )
            for path, layer, is_library_code in list_submodules(module)
        }
        return {"module": entries, "attributes": attributes}

    def describe_dictionary(self, dictionary: dict[Any, Any], location: str) -> dict[str, Any]:
        items = self.serialize_items(dictionary.items(), location)
        match dictionary:
            case Counter():
                return {"counter": items}
            case OrderedDict():
                return {"ordered dict": items}
            case defaultdict():
                return {"defaultdict": items, "factory": getattr(dictionary.default_factory, "__name__", None)}
        return {"dict": items}

    def describe_collection(self, collection: Iterable[Any], location: str) -> dict[str, Any]:
        items = self.serialize_items(enumerate(collection), location)
        match collection:
            case deque():
                return {"deque": items, "maxlen": collection.maxlen}
            case tuple() if hasattr(collection, "_fields"):
                return {"named tuple": items, "class": _get_class_name(collection)}
            case tuple():
                return {"tuple": items}
            case set():
                return {"set": items}
        return {"list": items}


def _get_class_name(instance: object) -> list[str]:
    return [type(instance).__module__, type(instance).__qualname__]
