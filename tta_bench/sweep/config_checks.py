"""The checks of a sweep configuration that its schema cannot express."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.core.plugins import load_plugins
from tta_bench.data.loading import LoadedDataset
from tta_bench.models.backbones import require_backbone
from tta_bench.storage.sweep_index import AVERAGE, FORGETTING, UPPER_BOUND
from tta_bench.sweep.algorithm_catalog import AlgorithmCatalog, load_algorithm_catalog
from tta_bench.sweep.config import SweepConfig

MAX_RUN_COUNT = 1_000_000


def validate_sweep(sweep: SweepConfig, catalog_directory: Path | None = None) -> AlgorithmCatalog:
    """Load the sweep's plugins, and return its algorithms, which are cached in `catalog_directory` if it is given.

    Raises:
        InputError: For every fault that can be found without the data.
    """
    load_plugins(sweep.plugins)
    for backbone in sweep.backbones:
        require_backbone(backbone.name)
    _check_distinct_labels("backbones", [backbone.row_label for backbone in sweep.backbones])
    _check_distinct_labels("algorithms", [*(algorithm.row_label for algorithm in sweep.algorithms), UPPER_BOUND])
    if sweep.upper_bound and (unknown_seeds := set(sweep.upper_bound.seeds) - set(sweep.seeds)):
        raise InputError(f"upper_bound.seeds has {min(unknown_seeds)}, which is not in seeds {sweep.seeds}")
    check_settings_count = partial(_check_run_count, sweep, len(sweep.dataset.targets) or 1)
    return load_algorithm_catalog(sweep, catalog_directory, check_settings_count)


def validate_against_data(sweep: SweepConfig, catalog: AlgorithmCatalog, datasets: Sequence[LoadedDataset]) -> None:
    """Raise `InputError` for a key that does not fit the loaded data. `datasets` has one item for each source."""
    _check_run_count(sweep, sum(len(loaded.scored_targets) for loaded in datasets), catalog.settings_count)
    target_names = [target.name for loaded in datasets for target in loaded.scored_targets]
    target_names += datasets[0].missing_targets
    for name in target_names:
        if name in {AVERAGE, FORGETTING}:
            raise InputError(f"a target cannot be called {name!r}, which is a column of the tables")
    for name in sweep.upper_bound.targets if sweep.upper_bound else ():
        if name not in target_names:
            raise InputError("upper_bound: " + format_unknown_name("target", name, target_names))
    for loaded in datasets:
        for stream in sweep.streams:
            if stream.shares and len(stream.shares) != len(loaded.classes):
                raise InputError(f"streams: shares needs one number for each of {', '.join(loaded.classes)}")


def _check_distinct_labels(key: str, labels: Sequence[str]) -> None:
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise InputError(f"{key}: {label} names {count} rows of a table; give each a `label` of its own")


def _check_run_count(sweep: SweepConfig, target_count: int, settings_count: int) -> None:
    table_count = len(sweep.backbones) * len(sweep.streams) * len(sweep.batch_sizes)
    run_count = settings_count * target_count * len(sweep.seeds) * table_count
    if run_count > MAX_RUN_COUNT:
        raise InputError(f"the sweep {sweep.name} expands to {run_count:,} runs, over the limit of {MAX_RUN_COUNT:,}")
