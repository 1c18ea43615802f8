"""Measures what each setting would cost alone, although the settings of a grid share work."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tta_bench.algorithms import Batch, SourceModel
from tta_bench.algorithms.parts.shared_results import SharedResults
from tta_bench.evaluation.memory_usage import ActivationTracker
from tta_bench.models.classifier import Classifier


@dataclass(eq=False)
class Work:
    """The cost of one call, without that of the shared results that it used, which are its `dependencies`."""

    seconds: float = 0
    forward_image_count: float = 0
    backward_image_count: float = 0
    activation_bytes: int = 0
    view_name: str | None = None
    """Set if the work is the frozen backbone's pass over this view of a batch."""
    settings_mask: NDArray[np.bool_] | None = None
    """The settings of a stack that need the work, shape [stack_size]. None means all."""
    dependencies: list[Work] = field(default_factory=list)
    row_dependencies: list[tuple[RowWork, NDArray[np.bool_]]] = field(default_factory=list)
    """The results of `once_per_image` that it used, each with its selection mask."""

    @property
    def additive_costs(self) -> tuple[float, float, float]:
        return self.seconds, self.forward_image_count, self.backward_image_count


@dataclass(eq=False)
class RowWork:
    """The cost of a result with one row for each image.

    Attributes:
        row_costs: Each row's share of the `additive_costs` of the call that computed it, shape [row_count, 3].
        common_work: The costs of those calls that cannot be divided by row.
    """

    row_costs: NDArray[np.float64]
    common_work: list[Work] = field(default_factory=list)


class CostAccount:
    """The total cost of one setting or stack. Each shared result is charged once, whichever setting computed it."""

    def __init__(self, stack_size: int) -> None:
        self.additive_costs = np.zeros((stack_size, 3))
        """Each setting's seconds, forward image count and backward image count."""
        self.activation_bytes = 0
        self.view_names: set[str] = set()
        self._charged: WeakSet[Work] = WeakSet()
        self._charged_rows: WeakKeyDictionary[RowWork, NDArray[np.bool_]] = WeakKeyDictionary()

    def charge(self, work: Work) -> None:
        self.additive_costs[... if work.settings_mask is None else work.settings_mask] += work.additive_costs
        self.activation_bytes = max(self.activation_bytes, work.activation_bytes)
        if work.view_name is not None:
            self.view_names.add(work.view_name)
        self._charge_once(work.dependencies)
        for row_work, selection_mask in work.row_dependencies:
            is_charged = self._charged_rows.get(row_work, np.False_)
            self._charged_rows[row_work] = selection_mask | is_charged
            self.additive_costs += (selection_mask & ~is_charged) @ row_work.row_costs
            self._charge_once(row_work.common_work)

    def _charge_once(self, dependencies: list[Work]) -> None:
        for dependency in dependencies:
            if dependency not in self._charged:
                self._charged.add(dependency)
                self.charge(dependency)


class CostMeter:
    """Attributes time, backbone passes and activation memory to the innermost call of `measure`."""

    def __init__(self, device: torch.device) -> None:
        self.current = Work()
        self.activations = ActivationTracker(self._record_activation_bytes)
        self.backbones: WeakSet[nn.Module] = WeakSet()
        self._accelerator = None if device.type == "cpu" else device

    def measure[Result](self, work: Work, function: Callable[[], Result]) -> Result:
        """Call `function`, and add its cost to `work`."""
        caller, self.current = self.current, work
        start_time = self._read_clock()
        try:
            return function()
        finally:
            seconds = self._read_clock() - start_time
            work.seconds += seconds
            caller.seconds -= seconds
            self.current = caller

    def _read_clock(self) -> float:
        if self._accelerator is not None:
            torch.accelerator.synchronize(self._accelerator)
        return time.perf_counter()

    def _record_activation_bytes(self, byte_count: int) -> None:
        self.current.activation_bytes = max(self.current.activation_bytes, byte_count)

    def count_passes(self, backbone: nn.Module) -> None:
        """Count the images of every forward and backward pass through `backbone` and its later copies."""

        def count_backward_pass(gradient: Tensor) -> None:
            self.current.backward_image_count += len(gradient)

        def count_forward_pass(module: nn.Module, inputs: Any, features: Tensor) -> None:
            self.current.forward_image_count += len(features)
            if features.requires_grad:
                features.register_hook(count_backward_pass)

        self.backbones.add(backbone)
        backbone.register_forward_hook(count_forward_pass)  # deepcopy shares a function, but would copy a bound method

    def make_metered_batch(self, batch: Batch) -> Batch:
        """Return a batch with the same content and an empty cache. Each view counts as one forward pass."""

        def load_features(metered_batch: Batch, view_name: str) -> Tensor:
            features = batch.load_features(metered_batch, view_name)
            self.current.forward_image_count += len(features)
            self.current.view_name = view_name
            return features

        return Batch(batch.load_images, load_features, MeteredResults(self))


class MeteredResults(SharedResults):
    """Records the cost of each result, and makes it a dependency of every call that uses the result."""

    def __init__(self, meter: CostMeter) -> None:
        super().__init__()
        self._meter = meter
        self._work_by_key: dict[Hashable, Work] = {}
        self._row_work_by_key: dict[Hashable, RowWork] = {}

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._work_by_key:
            self._work_by_key[key] = Work()
        work = self._work_by_key[key]
        self._meter.current.dependencies.append(work)
        return super().get_or_compute(key, lambda: self._meter.measure(work, compute))

    def get_or_compute_rows(
        self, key: Hashable, selection_mask: NDArray[np.bool_], compute: Callable[[list[int]], Tensor]
    ) -> Tensor:
        row_work = self._row_work_by_key.setdefault(key, RowWork(np.zeros((selection_mask.shape[-1], 3))))
        self._meter.current.row_dependencies.append((row_work, selection_mask))

        def compute_and_divide_cost(missing_indices: list[int]) -> Tensor:
            work = Work()
            rows = self._meter.measure(work, lambda: compute(missing_indices))
            row_work.row_costs[missing_indices] = np.divide(work.additive_costs, len(missing_indices))
            row_work.common_work.append(Work(activation_bytes=work.activation_bytes, dependencies=work.dependencies))
            return rows

        return super().get_or_compute_rows(key, selection_mask, compute_and_divide_cost)

    def run_for_settings[Result](self, settings_mask: NDArray[np.bool_], function: Callable[[], Result]) -> Result:
        self._meter.current.dependencies.append(work := Work(settings_mask=settings_mask))
        return self._meter.measure(work, function)


class MeteredSourceModel(SourceModel):
    """A source model whose backbones report their passes to `meter`. Building a backbone is charged to no setting."""

    def __init__(self, source: SourceModel, meter: CostMeter) -> None:
        super().__init__(
            source.head,
            lambda: meter.measure(Work(), lambda: source.classifier),
            source.statistics,
            source.examples,
            source.pixel_mean,
            source.pixel_std,
        )
        self._source, self._meter = source, meter
        self.copy_count = 0

    def copy_classifier(self) -> Classifier:
        classifier = super().copy_classifier()
        self._meter.count_passes(classifier.backbone)
        self.copy_count += 1
        return classifier

    @cached_property
    def frozen(self) -> Callable[[Tensor], Tensor]:
        backbone, meter = self._meter.measure(Work(), lambda: self._source.frozen), self._meter

        def compute_features(images: Tensor) -> Tensor:
            meter.current.forward_image_count += len(images)
            return backbone(images)

        return compute_features
