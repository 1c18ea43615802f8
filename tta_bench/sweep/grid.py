"""Expands an entry of a sweep file's `algorithms` into the settings that it runs."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal

from tta_bench.core.config import validate_config
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import derive_seed
from tta_bench.core.plugins import get_algorithm_version
from tta_bench.models.training_config import TrainingConfig
from tta_bench.storage.sweep_index import UPPER_BOUND, AlgorithmGrid
from tta_bench.sweep.config import UpperBoundConfig
from tta_bench.sweep.search_config import AlgorithmConfig
lazy from tta_bench.algorithms import algorithms

_PROBABILITY_RESOLUTION = 2**40


def count_settings(config: AlgorithmConfig, search: bool) -> int:
    """Return the number of settings that `config` searches, without expanding them."""
    if not search:
        return 1
    if isinstance(config.grid, list):
        return len(config.grid)
    return config.trials or math.prod(map(len, _get_axes(config).values()))


def expand_grid(config: AlgorithmConfig, search: bool) -> AlgorithmGrid:
    """Return an algorithm's row, with validated and complete settings.

    Args:
        config: The entry of the sweep file.
        search: False gives the default settings alone.
    """
    algorithm, axes = algorithms[config.name], _get_axes(config)
    if conflicts := [key for key in config.settings if len(axes.get(key, ())) == 1]:
        raise InputError(f"the algorithm {config.name}: {conflicts[0]} is fixed by both `settings` and `grid`")
    fixed_values = config.settings | {key: values[0] for key, values in axes.items() if len(values) == 1}

    def complete_settings(values: Mapping[str, Any]) -> dict[str, Any]:
        validated = validate_config(algorithm.Settings, {**fixed_values, **values}, f"the algorithm {config.name}")
        # The second validation also converts the defaults, so that a default of 10 and a given 10.0 are stored alike.
        return algorithm.Settings.model_validate(dict(validated)).model_dump(mode="json")

    default = complete_settings({})
    for key, distribution in config.distributions.items():
        for value in distribution.list_extreme_values():  # an invalid bound is refused even if no trial reaches it
            complete_settings({key: value})
    points = [complete_settings(point) for point in _list_points(config)] if search else [default]
    unique_points = {repr(point): point for point in points}
    point_indices = {text: index for index, text in enumerate(unique_points)}
    kind: Literal["grid", "list", "random"] = "grid"
    if search and (config.trials or isinstance(config.grid, list)):
        kind = "random" if config.trials else "list"
    declared = {key: field.default for key, field in algorithm.Settings.model_fields.items()}
    settings = _append_default(list(unique_points.values()), default)
    return AlgorithmGrid(
        label=config.row_label,
        title=config.label or vars(algorithm).get("display_name") or config.name,
        algorithm=config.name,
        version=get_algorithm_version(algorithm),
        settings=settings,
        default=settings.index(default),
        fitted_on_validation=algorithm.has_source_statistics(),
        searched=len(unique_points),
        changed={key: default[key] for key in fixed_values if default.get(key, declared[key]) != declared[key]},
        no_update_form=algorithm.no_update_form,
        search=kind,
        trial_indices=[point_indices[repr(point)] for point in points] if kind == "random" else [],
    )


def list_shorter_searches(grid: AlgorithmGrid) -> list[list[dict[str, Any]]]:
    """Return the settings that a random search or a list has with fewer trials or items, longest first."""
    counts = range(grid.searched - 1, 0, -1) if grid.search != "grid" else ()
    return [_append_default(grid.settings[:count], grid.settings[grid.default]) for count in counts]


def build_upper_bound_grid(config: UpperBoundConfig, training: TrainingConfig) -> AlgorithmGrid:
    """Return the upper bound's row. It takes its regularization and augmentation from the source's `training`."""
    recipe = training.model_dump(include={"weight_decay", "least_area", "rotation", "horizontal_flip"})
    return AlgorithmGrid(
        label=UPPER_BOUND,
        title="Upper bound",
        algorithm=UPPER_BOUND,
        version="1",
        settings=[{"epochs": config.epochs, "lr": 1e-4, "batch_size": 32, **recipe}],
        default=0,
        searched=1,
        changed=config.model_dump(include={"epochs"}, exclude_defaults=True),
    )


def _append_default(settings: list[dict[str, Any]], default: dict[str, Any]) -> list[dict[str, Any]]:
    return settings if default in settings else [*settings, default]


def _get_axes(config: AlgorithmConfig) -> Mapping[str, Sequence[Any]]:
    """Return the values of each setting of a Cartesian grid. A list or a random search has none."""
    if config.trials or isinstance(config.grid, list):
        return {}
    if config.grid is not None:
        return config.grid
    return {key: values for key, values in algorithms[config.name].grid.items() if key not in config.settings}


def _list_points(config: AlgorithmConfig) -> list[dict[str, Any]]:
    if config.trials:
        return [_sample_trial(config, trial_index) for trial_index in range(config.trials)]
    if isinstance(config.grid, list):
        return config.grid
    axes = _get_axes(config)
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _sample_trial(config: AlgorithmConfig, trial_index: int) -> dict[str, Any]:
    """Each value is a hash of the seed, the setting's name and the trial.

    So it is independent of `trials`, of the other distributions and of library versions. That does not hold for
    scikit-learn's `ParameterSampler`, and a changed value would rerun finished trials.
    """
    values = {}
    for key, distribution in config.distributions.items():
        bits = derive_seed("random search", config.search_seed, key, trial_index) % _PROBABILITY_RESOLUTION
        values[key] = distribution.compute_quantile(bits / _PROBABILITY_RESOLUTION)
    return values
