"""Runs several settings of a classifier-only algorithm as one adapter, with a leading dimension for the settings.

The algorithm's own `update` or `loss` runs unchanged, so one that declares `stackable_settings` follows three rules:

- It indexes dimensions from the end, and a value for each setting has a last dimension of size 1.
- It selects samples with boolean masks, not by indexing.
- A sample whose logits are NaN is never selected.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tta_bench.algorithms.parts.adapter import Adapter
from tta_bench.algorithms.parts.batch import Batch
from tta_bench.algorithms.parts.gradient import GradientAdapter, create_adam, create_sgd
from tta_bench.algorithms.parts.shared_results import SharedResults
from tta_bench.algorithms.parts.source_model import SourceModel
from tta_bench.algorithms.parts.stacked_optimizers import StackedAdam, StackedSGD
from tta_bench.algorithms.parts.trainable import AdaptableModel
from tta_bench.core.arrays import IntArray

MAX_STACK_SIZE = 16
"""Each setting is charged the time of its stack's steps, so this bounds how far that exceeds its time alone."""

_STACKED_OPTIMIZERS: dict[Any, Any] = {create_adam: StackedAdam, create_sgd: StackedSGD}


def group_into_stacks(algorithm: type[Adapter], settings: Sequence[Any]) -> list[list[int]]:
    """Partition the indices of `settings` into stacks, whose members differ only in `algorithm.stackable_settings`."""
    if not algorithm.stackable_settings:
        return [[index] for index in range(len(settings))]
    groups: dict[Any, list[int]] = {}
    for index, values in sorted(enumerate(settings), key=lambda item: item[1].steps):
        key = tuple(value for name, value in values if name not in algorithm.stackable_settings)
        groups.setdefault(key, []).append(index)
    return [
        stack.tolist()
        for indices in groups.values()
        for stack in np.array_split(indices, math.ceil(len(indices) / MAX_STACK_SIZE))
    ]


def create_stack(
    algorithm: type[Adapter], source: SourceModel, settings: Sequence[Any], seed: int, shared: SharedResults
) -> Adapter:
    """Return one adapter for all `settings` of a stack. For a single one, it is an ordinary adapter."""
    if len(settings) == 1:
        return algorithm(source, settings[0], seed, shared)
    return _derive_stacked_class(algorithm)(source, settings, seed, shared)


def get_setting_counts(adapter: Adapter, row: int) -> dict[str, float]:
    """Return the counters of the setting at index `row` of a stack that `create_stack` returned."""
    if not adapter.stack_shape:
        return dict(adapter.counts)
    return {name: int(np.broadcast_to(count, adapter.stack_shape)[row]) for name, count in adapter.counts.items()}


@cache
def _derive_stacked_class(algorithm: type[Adapter]) -> type[Adapter]:
    return type(algorithm.__name__, (_StackedAdapter, algorithm), {"__module__": algorithm.__module__})


class _StackedAdapter(GradientAdapter):
    """Replaces an algorithm's head, optimizer and counters by ones with a row for each setting.

    In `self.settings`, a value that differs between the settings is a tensor of shape [stack_size, 1].
    """

    optimizer: Any
    counts: Any
    transient_attributes = ("stack_shape", "_step_counts")

    def __init__(self, source: SourceModel, settings: Sequence[Any], seed: int, shared: SharedResults) -> None:
        self.stack_shape, self._step_counts = (len(settings),), np.array([values.steps for values in settings])
        columns = {name: [getattr(values, name) for values in settings] for name, _ in settings[0]}
        stacked_settings = {
            name: column[0] if len(set(column)) == 1 else torch.tensor(column, device=source.device).unsqueeze(1)
            for name, column in columns.items()
        }
        super().__init__(source, SimpleNamespace(**stacked_settings), seed, shared)

    def _create_model(self) -> AdaptableModel:
        model = super()._create_model()
        model.set_submodule("head", _StackedLinear(model.head, *self.stack_shape))
        return model

    def create_optimizer(self, parameters: Iterable[Any], lr: Any, weight_decay: Any = 0) -> Any:
        return _STACKED_OPTIMIZERS[super().create_optimizer](*parameters, lr, weight_decay)

    def _take_steps(self, batch: Batch) -> Tensor:
        """Return the logits that each setting's own last step was computed from."""
        step_logits = []
        with torch.enable_grad():
            for step_index in range(self._step_counts.max()):
                is_running = step_index < self._step_counts
                step_logits.append(batch.run_for_settings(is_running, partial(self._take_step, batch, is_running)))
        return torch.stack([step_logits[count - 1][row] for row, count in enumerate(self._step_counts)])

    def _take_step(self, batch: Batch, is_running: NDArray[np.bool_]) -> Tensor:
        logits: Tensor = self.model(batch)
        self.optimizer.is_active = is_running
        if not is_running.all():  # NaN logits are never selected, and `masked_fill` gives them a zero gradient
            logits = logits.masked_fill(torch.from_numpy(~is_running[:, None, None]).to(logits.device), torch.nan)
        self.update(batch, logits)
        return logits.detach()

    def select(self, selection_mask: Tensor) -> bool:
        """Also make the next optimizer step skip the settings that selected no sample."""
        selected_counts = _count_true_entries(selection_mask)
        self.counts["selected"] += selected_counts
        self.optimizer.is_active = selected_counts > 0
        return bool(selected_counts.any())

    def step_optimizer(self, loss: Tensor) -> None:
        loss.sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.counts["updates"] += self.optimizer.is_active

    def reset_optimizer(self, is_reset: Tensor) -> None:
        self.optimizer.reset(is_reset)

    def add_count(self, name: str, mask: Tensor) -> None:
        self.counts[name] += _count_true_entries(mask)


def _count_true_entries(mask: Tensor) -> IntArray:
    counts: IntArray = mask.cpu().numpy().sum(axis=-1)
    return counts


class _StackedLinear(nn.Module):
    """Copies of a linear layer, whose weights and biases are the rows of one parameter."""

    def __init__(self, layer: nn.Linear, stack_size: int) -> None:
        super().__init__()
        self.class_count = layer.out_features
        values = torch.cat([layer.weight, layer.bias.unsqueeze(1)], dim=1).detach()
        self.rows = nn.Parameter(values.flatten().repeat(stack_size, 1))

    def forward(self, features: Tensor) -> Tensor:
        """Map [batch_size, feature_count] to [stack_size, batch_size, class_count]."""
        inputs = torch.cat([features, features.new_ones(len(features), 1)], dim=1)
        return self.rows.view(-1, inputs.shape[1]).mm(inputs.T).view(-1, self.class_count, len(inputs)).mT
