"""A paired cluster bootstrap over the patients of each target."""

import math
from collections.abc import Sequence

import numpy as np

from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.core.hashing import derive_seed
from tta_bench.metrics import compute_weighted_metric
from tta_bench.records import Predictions

_MAX_CHUNK_ELEMENTS = 2**21


class Bootstrap:
    """All algorithms, seeds and corruptions of a site share its resamples, so differences are paired."""

    def __init__(self, resample_count: int) -> None:
        self.resample_count = resample_count
        self._draw_counts: dict[tuple[str, int], IntArray] = {}

    def _get_draw_counts(self, site: str, group_count: int) -> IntArray:
        """Return how many times each group is drawn, shape [resample_count, group_count]."""
        if (site, group_count) not in self._draw_counts:
            rng = np.random.default_rng(derive_seed("bootstrap", site))
            counts = np.empty((self.resample_count, group_count), dtype=np.uint8)
            for row in counts:
                row[:] = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
            self._draw_counts[site, group_count] = counts
        return self._draw_counts[site, group_count]

    def compute_samples(self, site: str, seeds: Sequence[Predictions], settings_index: int, metric: str) -> FloatArray:
        """Return the mean over `seeds` of a metric in percent, shape [resample_count]."""
        by_seed = []
        for predictions in seeds:
            group_ids, group_indices = np.unique(predictions.groups, return_inverse=True)
            probabilities = predictions.probabilities[settings_index]
            chunk_size = math.ceil(_MAX_CHUNK_ELEMENTS / max(probabilities.shape))
            counts = self._get_draw_counts(site, len(group_ids))
            chunks = []
            for start in range(0, self.resample_count, chunk_size):
                weights = counts[start : start + chunk_size, group_indices].astype(np.float64)
                chunks.append(
                    compute_weighted_metric(metric, probabilities, predictions.labels, weights, predictions.folds)
                )
            by_seed.append(np.concatenate(chunks))
        samples: FloatArray = 100 * np.mean(by_seed, axis=0)
        return samples


def compute_confidence_interval(samples: FloatArray | None) -> tuple[float, float] | None:
    """Return the 95% percentile interval of the samples in which the metric is defined."""
    if samples is None or np.isnan(samples).all():
        return None
    low, high = np.nanpercentile(samples, [2.5, 97.5])
    return float(low), float(high)
