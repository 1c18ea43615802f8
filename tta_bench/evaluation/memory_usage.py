"""Counts the bytes of live tensors, in the same way on every device. Kernels' scratch memory is not included."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_forward_hook

from tta_bench.algorithms.parts.stateful import Stateful, get_attributes


class ActivationTracker:
    """Follows the inputs and outputs of all modules, for as long as the caller or autograd keeps them alive.

    Args:
        report_bytes: Called after each module's forward pass with the bytes that are alive.
    """

    def __init__(self, report_bytes: Callable[[int], None]) -> None:
        self._report_bytes = report_bytes

    @contextmanager
    def track(self) -> Iterator[None]:
        storages: WeakSet[UntypedStorage] = WeakSet()

        def record_tensors(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            storages.update(_list_storages([*inputs, output]))
            self._report_bytes(sum(storage.nbytes() for storage in storages))

        with register_module_forward_hook(record_tensors):
            yield


def measure_activation_bytes(function: Callable[[], object]) -> int:
    """Call `function`, and return the peak bytes of its modules' inputs and outputs."""
    byte_counts = [0]
    with ActivationTracker(byte_counts.append).track():
        function()
    return max(byte_counts)


def count_state_bytes(value: object) -> int:
    """Return the bytes of all tensors that an adapter or a module holds, including optimizer state."""
    return sum(storage.nbytes() for storage in set(_list_storages(_walk_state(value))))


def list_trained_parameters(value: object) -> list[Tensor]:
    """Return the parameters of the optimizers in an adapter's state or, without any, all that require gradients."""
    parts = list(_walk_state(value))
    optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
    candidates = [*group["params"] for optimizer in optimizers for group in optimizer.param_groups] or parts
    return list({part for part in candidates if isinstance(part, Tensor) and part.is_leaf and part.requires_grad})


def _list_storages(values: Iterable[Any]) -> list[UntypedStorage]:
    # The tensors of torch.func transforms have no storage.
    return [value.untyped_storage() for value in values if isinstance(value, Tensor) and torch._C._has_storage(value)]


def _walk_state(root: object) -> Iterator[Any]:
    stack, visited_ids = [root], set()
    while stack:
        value = stack.pop()
        if id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        yield value
        if isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, list | tuple | set | deque):
            stack += value
        elif isinstance(value, Stateful | nn.Module | torch.optim.Optimizer) or is_dataclass(value):
            stack += get_attributes(value).values()
