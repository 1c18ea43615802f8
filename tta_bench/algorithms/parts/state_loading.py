"""Restores the state that `serialize_state` described, and refuses unknown and missing keys."""

import copy
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tta_bench.algorithms.parts.stateful import (
    Stateful,
    get_attributes,
    get_module_attributes,
    get_state_keys,
    is_declared_attribute,
    is_state_object,
    list_declared_values,
    list_submodules,
)
from tta_bench.core.errors import InputError

INITIAL_VALUE = {"initial": None}
"""A state entry that keeps the value that `start` created. `Adapter.migrate_state` uses it for a new key."""

_DICTIONARY_TYPES = {"dict": dict, "counter": Counter, "ordered dict": OrderedDict, "defaultdict": defaultdict}
_DEFAULT_FACTORIES = {factory.__name__: factory for factory in (int, float, list, set, dict, deque, Counter)}


@torch.no_grad()
def deserialize_state(
    current: Any, saved: Any, tensors: dict[str, Tensor], device: torch.device, *, is_rollback: bool = False
) -> Any:
    """Restore a saved value. Objects, modules, optimizers and parameters are updated in place.

    Args:
        current: The value to restore, as its constructor made it.
        saved: The description that `serialize_state` returned.
        tensors: The tensors that the description names.
        device: The device for tensors that have no counterpart in `current`.
        is_rollback: Whether `saved` is an earlier state of `current` itself. Attributes added since are then deleted.

    Raises:
        InputError: If a key is unknown or missing, or a value does not fit. `current` is then partly restored.
    """
    class_modules = [base.__module__ for base in type(current).__mro__]
    return _Deserializer(tensors, device, is_rollback, class_modules).restore(current, saved, type(current).__name__)


def _check_keys(location: str, unknown_keys: Collection[str], missing_keys: Collection[str]) -> None:
    problems = [
        f"{description} keys {', '.join(sorted(keys))}"
        for description, keys in (("unknown", unknown_keys), ("missing", missing_keys))
        if keys
    ]
    if problems:
        raise InputError(f"the saved state of {location} has {' and '.join(problems)}")


class _Deserializer:
    def __init__(
        self, tensors: dict[str, Tensor], device: torch.device, is_rollback: bool, class_modules: list[str]
    ) -> None:
        self.tensors, self.device, self.is_rollback, self.class_modules = tensors, device, is_rollback, class_modules
        self.restored: dict[int | None, Any] = {}

    def restore(self, current: Any, saved: Any, location: str) -> Any:
        if not isinstance(saved, dict):
            return saved
        if "id" in saved and saved["id"] in self.restored:
            return self.restored[saved["id"]]
        self.restored[saved.get("id")] = current  # the target of any cyclic reference below
        value = self.restored[saved.get("id")] = self.restore_tagged_value(current, saved, location)
        return value

    def restore_tagged_value(self, current: Any, saved: dict[str, Any], location: str) -> Any:
        tag, content = next(iter(saved.items()))
        match tag:
            case "initial":
                return current
            case "reference":
                return self.restored[content]
            case "tensor":
                return self.restore_tensor(current, saved, location)
            case "array":
                array = np.frombuffer(self.get_tensor(content, location).numpy().tobytes(), dtype=saved["dtype"])
                return array[0] if saved["shape"] is None else array.reshape(saved["shape"]).copy()
            case "generator":
                generator = current if isinstance(current, torch.Generator) else torch.Generator()
                return generator.set_state(self.get_tensor(content["tensor"], location).cpu())
            case "numpy generator" | "numpy random state" | "python generator":
                return _restore_rng(tag, current, self.restore(None, content, location))
            case "module" if isinstance(current, nn.Module):
                return self.restore_module(current, saved, location)
            case "optimiser" | "scheduler" if hasattr(current, "load_state_dict"):
                return _restore_optimizer(current, self.restore(None, content, location), location)
            case "module" | "optimiser" | "scheduler":
                raise InputError(f"the saved state of {location} has the type {tag}, which start() must create")
            case "object":
                return self.restore_object(current, saved, location)
            case "list" | "tuple" | "named tuple" | "set" | "deque":
                return self.restore_collection(tag, current, saved, location)
            case _ if tag in _DICTIONARY_TYPES:
                return self.restore_dictionary(tag, current, saved, location)
        raise InputError(f"the saved state of {location} has the unknown type {tag!r}")

    def get_tensor(self, name: str, location: str) -> Tensor:
        if name not in self.tensors:
            raise InputError(f"the saved state of {location} refers to the missing tensor {name!r}")
        return self.tensors[name]

    def restore_tensor(self, current: Any, saved: dict[str, Any], location: str, is_in_place: bool = False) -> Tensor:
        tensor = self.get_tensor(saved["tensor"], location)
        if not isinstance(current, Tensor):
            return tensor.to(self.device, copy=True)
        # An optimizer refers to its parameters, so they cannot be replaced.
        if not (is_in_place or isinstance(current, nn.Parameter) or (current.requires_grad and current.is_leaf)):
            return tensor.to(current.device, copy=True)
        if tensor.shape != current.shape:
            raise InputError(
                f"the saved state of {location} has shape {list(tensor.shape)}; expected {list(current.shape)}"
            )
        gradient_name = saved.get("grad")
        current.grad = gradient_name and torch.empty_like(current).copy_(self.get_tensor(gradient_name, location))
        return current.copy_(tensor)

    def restore_module(self, module: nn.Module, saved: dict[str, Any], location: str) -> nn.Module:
        entries = dict(saved["module"])
        for key, entry in entries.items():  # a buffer can start as None, or grow along the stream
            path, _, name = key.rpartition(".")
            if path in saved.get("attributes", ()) and name in (layer := _find_layer(module, path, location))._buffers:
                buffer, tensor = layer._buffers[name], self.get_tensor(entry["tensor"], location)
                if buffer is None or buffer.shape != tensor.shape:
                    setattr(layer, name, torch.empty_like(tensor, device=self.device))
        if "attributes" in saved:  # absent in the first release's files
            for path, layer, is_library_code in list_submodules(module):
                attributes = get_module_attributes(layer, is_library_code)
                items = dict(saved["attributes"].get(path, ()))
                for name in layer._buffers.keys() - items.keys():
                    attributes.pop(name, None)
                self.restore_attributes(layer, attributes, items, f"{location}.{path}".rstrip("."), not is_library_code)
        targets = module.state_dict(keep_vars=True)
        _check_keys(location, entries.keys() - targets.keys(), targets.keys() - entries.keys())
        values = {}
        for key, entry in entries.items():
            if isinstance(targets[key], Tensor):
                values[key] = self.restore_tensor(targets[key], entry, f"{location}.{key}", is_in_place=True)
                self.restored[entry.get("id")] = targets[key]
            else:
                values[key] = self.restore(None, entry, f"{location}.{key}")
        module.load_state_dict(values)  # runs the module's own hooks, such as set_extra_state
        return module

    def restore_object(self, current: Any, saved: dict[str, Any], location: str) -> Any:
        class_name = saved.get("class")
        is_object = is_state_object(current)
        if not is_object:
            object_class = self.find_class(class_name, location, _is_object_class)
            current = self.restored[saved.get("id")] = object_class.__new__(object_class)
        elif hasattr(current, "__dataclass_params__") and current.__dataclass_params__.frozen:
            current = copy.copy(current)  # one immutable instance may be the initial value of several entries
        names = {key: name for name, key in get_state_keys(current).items()}
        items = {names.get(key, key): item for key, item in saved["object"]}
        is_strict = is_object and not isinstance(current, SimpleNamespace)
        self.restore_attributes(current, get_attributes(current), items, location, is_strict)
        return current

    def restore_attributes(
        self, instance: Any, attributes: dict[str, Any], items: dict[str, Any], location: str, is_strict: bool
    ) -> None:
        """Assign the saved `items` to `instance`, whose present state is `attributes`. Both are by attribute name."""
        missing_names = attributes.keys() - items.keys()
        if self.is_rollback:
            for name in missing_names:
                delattr(instance, name)
        elif is_strict:
            keys = get_state_keys(instance)
            transient_names = list_declared_values(instance, "transient_attributes")
            _check_keys(
                location,
                [name for name in items if name in transient_names or not is_declared_attribute(instance, name)],
                {keys.get(name, name) for name in missing_names}
                - set(list_declared_values(instance, "optional_state_keys")),
            )
        assign = setattr if isinstance(instance, nn.Module) else object.__setattr__  # a dataclass may be frozen
        for name, item in items.items():
            assign(instance, name, self.restore(getattr(instance, name, None), item, f"{location}.{name}"))

    def restore_dictionary(self, tag: str, current: Any, saved: dict[str, Any], location: str) -> dict[Any, Any]:
        existing = current if isinstance(current, dict) else {}
        dictionary: dict[Any, Any]
        factory = getattr(existing, "default_factory", None)
        if tag == "defaultdict" or (tag == "dict" and factory):  # the first release tagged a defaultdict "dict"
            factory = factory or _DEFAULT_FACTORIES.get(saved["factory"])
            if factory is None and saved["factory"]:
                raise InputError(f"the saved state of {location} is a defaultdict, which start() must create")
            dictionary = defaultdict(factory)
        else:
            dictionary = _DICTIONARY_TYPES[tag]()
        for saved_key, item in saved[tag]:
            key = self.restore(None, saved_key, location)
            template = existing[key] if key in existing else factory and factory()
            dictionary[key] = self.restore(template, item, f"{location}[{key!r}]")
        return dictionary

    def restore_collection(self, tag: str, current: Any, saved: dict[str, Any], location: str) -> Any:
        existing = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
        items = [self.restore(existing.get(index), item, f"{location}[{index}]") for index, item in saved[tag]]
        match tag:
            case "deque":
                return deque(items, saved["maxlen"])
            case "named tuple":
                return self.find_class(saved["class"], location, _is_named_tuple_class)._make(items)
            case "tuple":
                return tuple(items)
            case "set":
                return set(items)
        return items

    def find_class(self, class_name: list[str] | None, location: str, is_allowed: Callable[[type], bool]) -> Any:
        """Look a class up in modules that are already imported, so that a state file cannot run code."""
        module_name, qualified_name = class_name or ("", "")
        for name in (module_name, *self.class_modules):  # a plugin's module name depends on its path
            candidate: Any = sys.modules.get(name)
            for part in qualified_name.split("."):
                candidate = getattr(candidate, "__dict__", {}).get(part)
            if isinstance(candidate, type) and is_allowed(candidate):
                return candidate
        raise InputError(f"the saved state of {location} needs the module-level class {qualified_name!r}")


def _is_object_class(candidate: type) -> bool:
    return issubclass(candidate, Stateful | SimpleNamespace) or is_dataclass(candidate)


def _is_named_tuple_class(candidate: type) -> bool:
    return issubclass(candidate, tuple) and hasattr(candidate, "_fields")


def _find_layer(module: nn.Module, path: str, location: str) -> nn.Module:
    try:
        return module.get_submodule(path)
    except AttributeError:
        raise InputError(f"the saved state of {location} has unknown keys under {path}") from None


def _restore_rng(tag: str, current: Any, state: Any) -> Any:
    if tag == "numpy generator":
        rng = np.random.default_rng(0) if current is None else current
        rng.bit_generator.state = state
    elif tag == "numpy random state":
        rng = np.random.RandomState(0) if current is None else current
        rng.set_state(state)
    else:
        rng = random.Random(0) if current is None else current
        rng.setstate(state)
    return rng


def _restore_optimizer(optimizer: Any, state: dict[str, Any], location: str) -> Any:
    """Load the state of an optimizer or a learning-rate scheduler."""
    try:
        optimizer.load_state_dict(state)
    except ValueError as error:
        raise InputError(f"the saved state of {location} does not fit: {error}") from None
    for parameter, moments in getattr(optimizer, "state", {}).items():
        for name, moment in moments.items():  # a fused step needs the parameter's memory layout
            if name != "step" and isinstance(moment, Tensor) and moment.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter).copy_(moment)
    return optimizer
