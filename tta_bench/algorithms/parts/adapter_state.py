"""Checks that a saved state belongs to an adapter's version and settings, and migrates it from an older version."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tta_bench.algorithms.parts.adapter import Adapter
from tta_bench.algorithms.parts.state import deserialize_state
from tta_bench.core.errors import InputError
from tta_bench.core.plugins import get_algorithm_version


def restore_adapter(
    adapter: Adapter, state: Any, tensors: dict[str, Tensor], *, version: str, settings: Mapping[str, Any]
) -> None:
    """Load a saved state into a new adapter.

    Args:
        adapter: An adapter that has seen no batch. Discard it if this function raises.
        state: The description that `serialize_state` returned.
        tensors: The tensors that the description names.
        version: The value of `get_algorithm_version` when the state was saved.
        settings: The settings when the state was saved, as JSON.

    Raises:
        InputError: If the state does not fit the adapter. The message does not name the file.
    """
    current_version, version_number = (
        get_algorithm_version(type(adapter), prefer_files=True),
        int(version.partition("+")[0]),
    )
    is_migration = version_number < adapter.version and type(adapter).migrate_state is not Adapter.migrate_state
    if version != current_version and not is_migration:
        raise InputError(f"was saved with another algorithm version: {version}; expected {current_version}")
    _check_settings(adapter, settings, version_number if is_migration else None)
    optimizer_options = []
    if is_migration:
        state = {"object": list(adapter.migrate_state(dict(state["object"]), version_number).items())}
        optimizers = [value for value in vars(adapter).values() if isinstance(value, torch.optim.Optimizer)]
        optimizer_options = [(optimizer, optimizer.param_groups) for optimizer in optimizers]
    try:
        deserialize_state(adapter, state, tensors, adapter.source.device)
    except InputError as error:
        raise InputError(f"cannot be loaded: {error}") from None
    for optimizer, parameter_groups in optimizer_options:  # the moments are old; the options are this version's
        optimizer.param_groups = parameter_groups


def _check_settings(adapter: Adapter, saved_settings: Mapping[str, Any], older_version: int | None) -> None:
    settings = adapter.settings.model_dump(mode="json")
    names = settings.keys() | saved_settings.keys()
    if older_version is not None:
        # A setting that was at its default then, and is left at its default now, follows the new default.
        defaults = adapter.previous_defaults.get(older_version, {})
        names = {
            name
            for name in settings.keys() & saved_settings.keys()
            if name in adapter.settings.model_fields_set or (name, saved_settings[name]) not in defaults.items()
        }
    for name in sorted(names):
        if saved_settings.get(name) != settings.get(name):
            raise InputError(
                f"was saved with another setting: {name} is {saved_settings.get(name)!r}; "
                f"expected {settings.get(name)!r}"
            )
