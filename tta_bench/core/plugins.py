"""Loads users' algorithms, datasets and backbones from Python files and modules, and computes their versions."""

import importlib
import importlib.util
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

lazy import cloudpickle

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_json
from tta_bench.core.registry import PLUGIN_MODULE_PREFIX, REGISTRIES, Registry
from tta_bench.core.source_hashing import get_file_hash, hash_live_object, list_external_definitions

_loaded_sources: dict[str, bytes] = {}
"""The source that each plugin file's module was executed from, by module name."""
_live_hashes: dict[Any, str] = {}
"""Cached for the duration of a sweep, whose jobs may modify the globals that the hash covers."""


def load_plugins(plugins: Iterable[str]) -> None:
    """Load each plugin, a `.py` path or a module name. A file that changed since it was loaded is loaded again.

    Call it before planning a sweep: the versions of interactively defined entries are recomputed afterwards.
    """
    _live_hashes.clear()
    import_plugins(plugins)


def import_plugins(plugins: Iterable[str]) -> None:
    """Load each plugin as `load_plugins` does, but keep the versions that the running sweep was planned with."""
    for plugin in plugins:
        try:
            if plugin.endswith(".py"):
                _load_file(Path(plugin).resolve())
            else:
                importlib.import_module(plugin)
        except Exception as error:
            raise InputError(f"the plugin {plugin} does not load: {type(error).__name__}: {error}") from error


def _load_file(path: Path) -> None:
    module_name, source = PLUGIN_MODULE_PREFIX + hash_json(str(path)), path.read_bytes()
    if _loaded_sources.get(module_name) == source:
        return
    _unload_module(module_name)
    module_spec = importlib.util.spec_from_file_location(module_name, path)
    assert module_spec is not None
    sys.modules[module_name] = module = importlib.util.module_from_spec(module_spec)
    try:
        # Compiled from the source, because cached bytecode can miss an edit made within the same second.
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        _unload_module(module_name)
        raise
    _loaded_sources[module_name] = source


def _unload_module(module_name: str) -> None:
    sys.modules.pop(module_name, None)
    _loaded_sources.pop(module_name, None)
    for registry in REGISTRIES.values():
        registry.unregister_module(module_name)


def hash_plugin_source(entry: Any, prefer_files: bool = False) -> str:
    """Return a hash of the code outside this package that defines `entry`, or "" for a built-in entry.

    Args:
        entry: A registered class or function.
        prefer_files: By default, a definition in `__main__` or one that was run again is hashed as a live object,
            because its file does not determine its behaviour. If True, only a definition without a file is.
    """
    if not prefer_files and entry in _live_hashes:
        return _live_hashes[entry]
    definitions = list_external_definitions(entry)
    file_hashes = {
        get_file_hash(definition) if prefer_files or definition.__module__ != "__main__" else None
        for definition in definitions
    }
    is_redefined = not prefer_files and any(entry in registry.redefined_entries for registry in REGISTRIES.values())
    known_hashes = sorted(filter(None, file_hashes))
    if None not in file_hashes and not is_redefined:
        return hash_json(known_hashes) if definitions else ""
    live_hash = hash_json(known_hashes, hash_live_object(entry))
    return live_hash if prefer_files else _live_hashes.setdefault(entry, live_hash)


def get_algorithm_version(algorithm: Any, prefer_files: bool = False) -> str:
    """Return the algorithm's declared `version`, followed by `hash_plugin_source` if it is not built in."""
    return "+".join(filter(None, [str(algorithm.version), hash_plugin_source(algorithm, prefer_files)]))


@dataclass(frozen=True)
class ExportedEntry:
    """A registry entry that another process can install, although no plugin of the sweep defines it."""

    package: str
    name: str
    plugin_paths: tuple[str, ...]
    """The plugin files that define the entry or its base classes."""
    pickled_entry: bytes
    live_hash: str | None


@cache
def install_entry(exported: ExportedEntry) -> None:
    """Register an entry that `export_entry` returned in another process, with the version that it had there."""
    importlib.import_module(exported.package)
    import_plugins(exported.plugin_paths)
    REGISTRIES[exported.package][exported.name] = entry = pickle.loads(exported.pickled_entry)
    if exported.live_hash:
        _live_hashes[entry] = exported.live_hash


def export_entry(registry: Registry[Any], name: str, plugins: Iterable[str]) -> ExportedEntry | None:
    """Return the entry `name` for another process, or None if that process gets it by loading `plugins`."""
    definitions = list_external_definitions(entry := registry[name])
    module_paths = {
        definition.__module__: str(sys.modules[definition.__module__].__file__)
        for definition in definitions
        if definition.__module__ in _loaded_sources
    }
    hash_plugin_source(entry)
    if entry not in _live_hashes and (
        not definitions or module_paths.get(entry.__module__, entry.__module__) in plugins
    ):
        return None
    try:
        pickled_entry = cloudpickle.dumps(entry)
    except Exception as error:
        raise InputError(
            f"the {registry.kind} {name!r} cannot be sent to another process ({type(error).__name__}: {error}); "
            "define it in a file listed under `plugins`, or use the launcher `inline`"
        ) from error
    return ExportedEntry(registry.package, name, tuple(module_paths.values()), pickled_entry, _live_hashes.get(entry))
