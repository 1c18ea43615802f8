"""Results that the settings of a grid compute once and share."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class SharedResults:
    """A cache by key. The grid evaluator overrides the methods to charge each result's cost to all of its users."""

    def __init__(self) -> None:
        self.results: dict[Hashable, Any] = {}

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return the result for `key`, and call `compute` if there is none yet."""
        if key not in self.results:
            try:
                self.results[key] = compute()
            except FloatingPointError as error:  # `compute` may have changed shared state, so it is not repeated
                self.results[key] = error
        result: Result = self.results[key]
        if isinstance(result, FloatingPointError):
            raise result
        return result

    def get_or_compute_rows(
        self, key: Hashable, selection_mask: NDArray[np.bool_], compute: Callable[[list[int]], Tensor]
    ) -> Tensor:
        """Return the rows for `key`, after computing the new ones in `selection_mask`, shape [..., row_count]."""
        is_requested = np.atleast_2d(selection_mask).any(axis=0)
        rows: Tensor
        rows, is_computed = self.results.get(key, (None, np.zeros_like(is_requested)))
        if missing_indices := np.flatnonzero(is_requested & ~is_computed).tolist():
            new_rows = compute(missing_indices)
            if not is_computed.any():
                rows = new_rows.new_zeros(len(is_requested), *new_rows.shape[1:])
            rows = rows.index_copy(0, torch.tensor(missing_indices, device=rows.device), new_rows)
            self.results[key] = rows, is_computed | is_requested
        return rows

    def run_for_settings[Result](self, settings_mask: NDArray[np.bool_], function: Callable[[], Result]) -> Result:
        """Return `function()`, which only the settings of a stack in `settings_mask` need."""
        return function()
