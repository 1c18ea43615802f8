"""What planning needs to know about algorithms. It is cached, because importing an algorithm imports torch."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pydantic

from tta_bench.core.hashing import hash_json
from tta_bench.core.plugins import get_algorithm_version
from tta_bench.core.source_hashing import hash_package_source
from tta_bench.storage.documents import CorruptFileError, read_document, write_document
from tta_bench.storage.sweep_index import AlgorithmGrid
from tta_bench.sweep.config import SweepConfig
from tta_bench.sweep.grid import count_settings, expand_grid
lazy from tta_bench.algorithms import algorithms
lazy from tta_bench.sweep.jobs.source_statistics import get_statistics_versions


class AlgorithmTraits(pydantic.BaseModel):
    """The declarations of an algorithm that determine its jobs' dependencies and resources."""

    version: str
    needs_backbone: bool
    views: list[str]


class AlgorithmCatalog(pydantic.BaseModel):
    """A sweep's algorithms, without their classes.

    Attributes:
        grids: The settings of each entry of the sweep's `algorithms`.
        settings_count: The number of settings in those entries, before duplicates are removed.
        traits: Of every registered algorithm, by name.
        statistics_versions: The result of `get_statistics_versions`.
        code_hash: The code that a stored catalog was computed by.
    """

    grids: list[AlgorithmGrid]
    settings_count: int
    traits: dict[str, AlgorithmTraits]
    statistics_versions: dict[str, str]
    code_hash: str = ""


def load_algorithm_catalog(
    sweep: SweepConfig, cache_directory: Path | None, check_settings_count: Callable[[int], None]
) -> AlgorithmCatalog:
    """Return the catalog of a sweep whose plugins are loaded.

    A plugin or a notebook must import the registry to add or modify an algorithm, and the cache is then neither read
    nor written. Otherwise the catalog depends only on this package's source, on pydantic and on two keys of the sweep.

    Args:
        sweep: The configuration.
        cache_directory: Where catalogs are stored. None disables the cache.
        check_settings_count: Called with `settings_count` before any grid is expanded. It may raise.
    """
    if cache_directory is None or "tta_bench.algorithms" in sys.modules:
        return _build_catalog(sweep, check_settings_count)
    # Unlike sorted JSON, `repr` covers the order of a grid's axes, which determines the order of its settings.
    path = cache_directory / f"{hash_json(repr(sweep.algorithms), sweep.search)}.json"
    code_hash = hash_json(hash_package_source(), pydantic.VERSION)
    with suppress(FileNotFoundError, CorruptFileError):
        if (catalog := read_document(path, AlgorithmCatalog)).code_hash == code_hash:
            check_settings_count(catalog.settings_count)
            return catalog
    catalog = _build_catalog(sweep, check_settings_count)
    write_document(path, catalog.model_copy(update={"code_hash": code_hash}))
    return catalog


def _build_catalog(sweep: SweepConfig, check_settings_count: Callable[[int], None]) -> AlgorithmCatalog:
    settings_count = sum(count_settings(config, sweep.search) for config in sweep.algorithms)
    check_settings_count(settings_count)
    return AlgorithmCatalog(
        grids=[expand_grid(config, sweep.search) for config in sweep.algorithms],
        settings_count=settings_count,
        traits={name: _get_traits(name) for name in algorithms},
        statistics_versions=get_statistics_versions(),
    )


def _get_traits(name: str) -> AlgorithmTraits:
    algorithm = algorithms[name]
    version = get_algorithm_version(algorithm)
    return AlgorithmTraits(version=version, needs_backbone=algorithm.needs_backbone, views=list(algorithm.views))
