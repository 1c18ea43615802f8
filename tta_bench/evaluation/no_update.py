"""Detects settings whose predictions equal those of their algorithm's no-update form."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.algorithms import Adapter, Batch, SourceModel, algorithms
from tta_bench.algorithms.parts.trainable import AdaptableModel, Trains, has_batch_norm
from tta_bench.core.arrays import FloatArray

PROBABILITY_TOLERANCE = 1e-4


class _UnadaptedCopy(Adapter):
    """The source model with a trainable copy's arithmetic. In bfloat16, cached features are rounded differently."""

    def start(self) -> None:
        self.model = AdaptableModel(self.source, Trains.NOTHING)

    def step(self, batch: Batch) -> Tensor:
        logits: Tensor = self.model(batch)
        return logits


def _select_reference(algorithm: type[Adapter], form_name: str, source: SourceModel) -> type[Adapter]:
    if form_name == "source":
        trains_backbone = algorithm.needs_backbone and algorithm.trains not in {None, Trains.HEAD, Trains.NOTHING}
        return _UnadaptedCopy if trains_backbone else algorithms[form_name]
    if form_name == "norm" and not has_batch_norm(source.classifier):
        return _UnadaptedCopy
    return algorithms[form_name]


def find_unchanged_settings(
    algorithm: type[Adapter], source: SourceModel, batches: Iterable[Batch], probabilities: FloatArray, seed: int
) -> NDArray[np.bool_]:
    """Run the no-update form until every setting has differed from it, which usually takes two batches.

    Args:
        algorithm: An algorithm that declares `no_update_form`.
        source: The source model.
        batches: The stream.
        probabilities: The settings' predictions on the stream, shape [settings_count, image_count, class_count].
        seed: The seed of the run.

    Returns:
        Whether each setting is within `PROBABILITY_TOLERANCE` on every image, shape [settings_count].
    """
    assert algorithm.no_update_form is not None
    reference_class = _select_reference(algorithm, algorithm.no_update_form, source)
    reference = reference_class(source, reference_class.Settings(), seed)
    is_unchanged, start = np.ones(len(probabilities), dtype=bool), 0
    for batch in batches:
        try:
            expected = reference(batch).cpu().numpy()
        except FloatingPointError:
            return np.zeros_like(is_unchanged)
        actual, start = probabilities[:, start : start + len(expected)], start + len(expected)
        is_unchanged &= (np.abs(actual - expected) <= PROBABILITY_TOLERANCE).all(axis=(1, 2))
        if not is_unchanged.any():
            break
    return is_unchanged
