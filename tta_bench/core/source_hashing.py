"""Hashes of the code that defines a plugin's entry, so that editing the code invalidates its results."""

import dis
import inspect
import re
import sys
from collections.abc import Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

lazy import numpy as np

from tta_bench.core.hashing import hash_bytes, hash_file, hash_json

_file_hashes: dict[Any, str] = {}
"""The hash of each class's or function's file when it was registered. The file may have been edited since."""

_DERIVED_CLASS_ATTRIBUTES = re.compile(
    r"__(doc|module|dict|weakref|firstlineno|static_attributes|abstractmethods|signature|slotnames|class_vars)__"
    r"|__(annotat|pydantic|private_attr|dataclass).*|_abc_impl"
)


def list_external_definitions(entry: Any) -> list[Any]:
    """Return `entry` and its base classes, except those of this package and of the standard library."""
    return [definition for definition in getattr(entry, "__mro__", [entry]) if not _is_builtin(definition)]


def _is_builtin(definition: Any) -> bool:
    module_name = getattr(definition, "__module__", None) or ""
    if module_name == "builtins":  # also the module of code that `exec` ran without a `__name__`
        return getattr(sys.modules[module_name], getattr(definition, "__name__", ""), None) is definition
    return module_name.partition(".")[0] in {"tta_bench", *sys.stdlib_module_names}


def get_file_hash(definition: Any) -> str | None:
    """Return the hash of the file that defines a class or a function, or None if it has no file, as in a notebook."""
    if not (inspect.isclass(definition) or inspect.isfunction(definition)):
        return None
    if definition not in _file_hashes:
        with suppress(TypeError, OSError):
            path = Path(inspect.getfile(definition))
            # In an interactive session, `__main__` can be the file of the shell.
            pattern = rf"(class|def) +{re.escape(definition.__name__)}\b".encode()
            if definition.__module__ != "__main__" or re.search(pattern, path.read_bytes()):
                _file_hashes[definition] = hash_file(path)
    return _file_hashes.get(definition)


def hash_package_source() -> str:
    """Return a hash of this package's code and resources on disk, and of the interpreter's version."""
    root = Path(__file__).parent.parent
    paths = [*root.rglob(pattern) for pattern in ("*.py", "*.html", "*.csv")]
    return hash_json(sys.version, {str(path)[len(str(root)) :]: hash_bytes(path.read_bytes()) for path in paths})


def hash_live_object(entry: Any) -> str:
    """Return a hash of the bytecode and attributes of `entry`, and of the globals and closures that it refers to.

    Comments and line numbers do not affect it. Classes and functions of other modules count by name.
    """
    module_names = {
        definition.__module__ or "builtins"
        for definition in list_external_definitions(entry)
        if definition is entry or definition.__module__ == "__main__" or not get_file_hash(definition)
    }
    return hash_json(_ObjectDescriber(module_names).describe(entry))


class _ObjectDescriber:
    """Converts an object graph to JSON data that is equal in every process."""

    def __init__(self, module_names: set[str]) -> None:
        self._module_names = module_names
        self._visited: dict[int, tuple[int, Any]] = {}

    def describe(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | complex() | str() | Path() | range() | re.Pattern() | Enum():
                return repr(value)
            case bytes():
                return hash_bytes(value)
            case tuple():
                return list(map(self.describe, value))
            case Set():
                return sorted(hash_json(self.describe(item)) for item in value)
            case type() if _is_builtin(value):
                return [value.__module__, value.__qualname__]
            case ModuleType():
                return value.__name__
            case type() | FunctionType() if (value.__module__ or "builtins") not in self._module_names:
                return [value.__module__, value.__qualname__]
        if id(value) in self._visited:
            return ["reference", self._visited[id(value)][0]]
        self._visited[id(value)] = len(self._visited), value  # the reference keeps the ID from being reused
        return [type(value).__name__, self._describe_contents(value)]

    def _describe_contents(self, value: Any) -> Any:
        match value:
            case list():
                return list(map(self.describe, value))
            case Mapping():
                return [[self.describe(key), self.describe(item)] for key, item in value.items()]
            case type():
                return self._describe_class(value)
            case FunctionType():
                if value.__globals__.get("__name__", "builtins") in self._module_names:
                    return self._describe_function(value)
                # Another module's decorator, such as `torch.no_grad()`, wraps the function.
                return [value.__code__.co_qualname, self.describe(getattr(value, "__wrapped__", None))]
            case classmethod() | staticmethod():
                return self.describe(value.__func__)
            case MethodType():
                return self.describe((value.__func__, value.__self__))
            case property():
                return self.describe((value.fget, value.fset))
            case cached_property():
                return self.describe(value.func)
            case partial():
                return self.describe((value.func, value.args, value.keywords))
        if hasattr(value, "__array__"):  # an array, a tensor or a DataFrame
            array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
            return [array.shape, self.describe(array.tolist() if array.dtype.hasobject else array.tobytes())]
        if _is_builtin(type(value)) and not type(value).__module__.startswith(("argparse", "types", "tta_bench")):
            return _describe_by_repr(value)  # such as a logger, whose attributes are process state
        if hasattr(value, "__dict__"):
            return [self.describe(type(value)), self.describe(vars(value))]
        return _describe_by_repr(value)

    def _describe_class(self, value: type) -> Any:
        attributes = {name: item for name, item in vars(value).items() if not _DERIVED_CLASS_ATTRIBUTES.fullmatch(name)}
        fields = getattr(value, "__pydantic_fields__", {})
        attributes |= {name: (field.default, field.default_factory) for name, field in fields.items()}
        return [self.describe(value.__bases__), self.describe(dict(sorted(attributes.items())))]

    def _describe_function(self, function: FunctionType) -> Any:
        referenced_values = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                referenced_values[name] = cell.cell_contents
        for name in sorted(_find_global_names(function.__code__) & function.__globals__.keys()):
            referenced_values[name] = function.__globals__[name]
        defaults = function.__defaults__, function.__kwdefaults__
        return [self._describe_code(function.__code__), self.describe(defaults), self.describe(referenced_values)]

    def _describe_code(self, code: CodeType) -> Any:
        constants = [
            self._describe_code(constant) if isinstance(constant, CodeType) else self.describe(constant)
            for constant in code.co_consts
        ]
        return [code.co_code.hex(), code.co_exceptiontable.hex(), code.co_names, code.co_varnames, constants]


def _describe_by_repr(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _find_global_names(code: CodeType) -> set[str]:
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    return names.union(*(_find_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)))
