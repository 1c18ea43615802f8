"""Registries of datasets, backbones and algorithms by name."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, cast

from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.core.source_hashing import get_file_hash, list_external_definitions

PLUGIN_MODULE_PREFIX = "tta_plugin_"
"""Of the modules of plugin files, which are unregistered before they are executed again."""
REGISTRIES: dict[str, Registry[Any]] = {}
"""Every registry, by the name of its package."""


class Registry[Entry]:
    """Entries by name. Every module of the package is imported on first use, so a new entry is one new file.

    Args:
        kind: What an entry is called in messages, such as `algorithm`.
        package: The package that defines the built-in entries.
    """

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self.package = package
        self.redefined_entries: list[Entry] = []
        """The entries that replaced an earlier definition while their module stayed loaded."""
        self._entries: dict[str, Entry] = {}
        self._is_discovered = False
        REGISTRIES[package] = self

    def register[Registered](self, name: str) -> Callable[[Registered], Registered]:
        """Return a decorator that registers a class or a function as `name`.

        Running a definition again, as in a notebook, replaces its entry. Any other duplicate name is an InputError.
        """

        def add_entry(entry: Registered) -> Registered:
            if not _get_module_name(entry).startswith(self.package):
                self._discover()  # so that a plugin cannot take a built-in name first
            if name in self._entries:
                if not _is_redefinition(entry, self._entries[name]):
                    raise InputError(f"the {self.kind} name {name!r} is already taken")
                self.redefined_entries.append(cast(Entry, entry))
            for definition in list_external_definitions(entry):
                get_file_hash(definition)  # cached now, while the file matches the loaded code
            self._entries[name] = cast(Entry, entry)
            return entry

        return add_entry

    def unregister_module(self, module_name: str) -> None:
        """Remove the entries that the module `module_name` defined."""
        self._entries = {name: entry for name, entry in self._entries.items() if _get_module_name(entry) != module_name}

    def __setitem__(self, name: str, entry: Entry) -> None:
        self._discover()
        self._entries[name] = entry

    def __getitem__(self, name: str) -> Entry:
        if name not in self:
            raise InputError(format_unknown_name(self.kind, name, self))
        return self._entries[name]

    def __contains__(self, name: str) -> bool:
        self._discover()
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        self._discover()
        return iter(sorted(self._entries))

    def _discover(self) -> None:
        if not self._is_discovered:
            self._is_discovered = True
            for module in pkgutil.iter_modules(importlib.import_module(self.package).__path__):
                importlib.import_module(f"{self.package}.{module.name}")


def _get_module_name(entry: object) -> str:
    return getattr(entry, "__module__", None) or ""


def _is_redefinition(entry: object, previous_entry: object) -> bool:
    """In a file, a definition is identified by its module and name. In a notebook, it may also have been renamed."""
    module_name = _get_module_name(entry)
    if module_name != _get_module_name(previous_entry) or module_name.startswith(("tta_bench.", PLUGIN_MODULE_PREFIX)):
        return False
    has_same_name = getattr(entry, "__qualname__", None) == getattr(previous_entry, "__qualname__", None)
    return has_same_name or get_file_hash(entry) is None
