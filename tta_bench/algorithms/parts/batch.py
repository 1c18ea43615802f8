"""The input of an algorithm: unlabeled images and their frozen features."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.algorithms.parts.shared_results import SharedResults
from tta_bench.models.transforms import PLAIN_VIEW

type SharedCallWrapper = Callable[[Hashable, Callable[[], Any]], Callable[[], Any]]


class Batch:
    """Images and features, each computed on first access and only once for all settings of a grid.

    Args:
        load_images: Returns the normalized images, shape [batch_size, 3, height, width].
        load_features: Given this batch and a view name, returns frozen features, shape [batch_size, feature_count].
        shared_results: The cache for images, features and the results of `once`. By default, an empty one.
    """

    def __init__(
        self,
        load_images: Callable[[], Tensor],
        load_features: Callable[[Batch, str], Tensor],
        shared_results: SharedResults | None = None,
    ) -> None:
        self.load_images, self.load_features = load_images, load_features
        self._shared_results = shared_results or SharedResults()

    @property
    def images(self) -> Tensor:
        """Normalized images, shape [batch_size, 3, height, width]."""
        return self._shared_results.get_or_compute((Batch, "images"), self.load_images)

    @property
    def features(self) -> Tensor:
        """Features of the frozen source backbone, shape [batch_size, feature_count]."""
        return self.view(PLAIN_VIEW)

    @property
    def image_count(self) -> int:
        """The batch size. It loads the features only if neither they nor the images are loaded."""
        results = self._shared_results.results
        loaded = results.get((Batch, "images"), results.get((Batch, "view", PLAIN_VIEW)))
        return (self.features if loaded is None else loaded).shape[0]

    def view(self, name: str) -> Tensor:
        """Return the frozen features of the view `name`, a key of `VIEWS`, shape [batch_size, feature_count]."""
        return self._shared_results.get_or_compute((Batch, "view", name), lambda: self.load_features(self, name))

    def once[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, or the result that another setting already computed for `key` on this batch."""
        return self._shared_results.get_or_compute(key, compute)

    def once_per_image(self, key: Hashable, selection_mask: Tensor, compute: Callable[[list[int]], Tensor]) -> Tensor:
        """Like `once`, for a deterministic result that each setting needs for its own subset of the images.

        Args:
            key: Identifies the computation.
            selection_mask: The images that this setting needs, at least one; shape [batch_size], or
                [stack_size, batch_size] for a stack.
            compute: Receives the indices that no setting has requested yet, and returns one row for each.

        Returns:
            One row for each image of the batch. Only the selected rows are valid.
        """
        return self._shared_results.get_or_compute_rows(key, selection_mask.cpu().numpy(), compute)

    def run_for_settings[Result](self, settings_mask: NDArray[np.bool_], function: Callable[[], Result]) -> Result:
        """Call `function`, and charge its cost only to the settings of a stack in `settings_mask`, [stack_size]."""
        return self._shared_results.run_for_settings(settings_mask, function)


class PrivateBatch(Batch):
    """One adapter's copy of a batch, whose tensors it can change in place. The results of `once` stay shared.

    Args:
        original: The batch to copy from, on first access to each tensor.
        wrap_shared_call: Applied to the key and the function of every call of `once`.
    """

    def __init__(self, original: Batch, wrap_shared_call: SharedCallWrapper | None = None) -> None:
        super().__init__(original.load_images, original.load_features, original._shared_results)
        self._original, self._wrap_shared_call = original, wrap_shared_call
        self._views: dict[str, Tensor] = {}

    @cached_property
    def images(self) -> Tensor:
        return self._original.images.clone()

    def view(self, name: str) -> Tensor:
        if name not in self._views:
            self._views[name] = self._original.view(name).clone()
        return self._views[name]

    def once[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        return super().once(key, self._wrap_shared_call(key, compute) if self._wrap_shared_call else compute)
