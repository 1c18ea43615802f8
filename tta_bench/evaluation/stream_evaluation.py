"""Runs an algorithm's settings over a stream: the order of arrival, adaptation and the forgetting probe."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.data.streams import StreamSpec
from tta_bench.evaluation.batch_loader import BatchLoader
from tta_bench.evaluation.feature_extraction import read_feature_cost
from tta_bench.evaluation.grid_evaluator import GridEvaluator
from tta_bench.records import RunResult

_FEATURE_COST_NAMES = ("standalone_seconds", "peak_memory_bytes")


@dataclass(frozen=True, eq=False)
class StreamBatches:
    """The batches of a stream, each an array of indices into a `BatchLoader`.

    Attributes:
        adapted: The batches that an algorithm adapts on, in order of arrival.
        probed: The batches that measure forgetting. Each is predicted from the state after the last adapted batch.
    """

    adapted: list[IntArray]
    probed: list[IntArray]


@dataclass(frozen=True, eq=False)
class DomainResult:
    """Every setting's predictions on one domain.

    Attributes:
        domain_index: The domain's index in its `BatchLoader`.
        indices: The images' indices in the `BatchLoader`, in order of arrival, shape [image_count].
        probabilities: Shape [settings_count, image_count, class_count]; NaN for a setting that failed.
        runs: One result for each setting, without metrics.
    """

    domain_index: int
    indices: IntArray
    probabilities: FloatArray
    runs: list[RunResult]


def make_stream_batches(
    loader: BatchLoader, indices: IntArray, stream: StreamSpec, batch_size: int, seed: int
) -> StreamBatches:
    """Order some of a loader's images into batches.

    Args:
        loader: The domains. The last domain of a continual stream is probed, and not adapted on.
        indices: The images to include.
        stream: The order of arrival.
        batch_size: The largest number of images in a batch.
        seed: The seed of the order.
    """

    def make_batches(subset: IntArray) -> list[IntArray]:
        if not len(subset):
            return []
        batches = stream.make_batch_indices(loader.labels[subset], loader.domain_indices[subset], seed, batch_size)
        return [subset[batch] for batch in batches]

    is_probed = np.zeros(len(indices), dtype=bool)
    if stream.name == "continual":
        is_probed = loader.domain_indices[indices] == loader.domain_indices[-1]
    return StreamBatches(make_batches(indices[~is_probed]), make_batches(indices[is_probed]))


def evaluate_stream(evaluator: GridEvaluator, loader: BatchLoader, batches: StreamBatches) -> Iterator[DomainResult]:
    """Adapt on a stream, probe the final state, and yield each domain's predictions."""
    results = evaluator.evaluate_with_probe(
        map(loader.make_batch, batches.adapted), map(loader.make_batch, batches.probed)
    )
    image_counts = np.bincount(loader.domain_indices[np.concatenate(batches.adapted)])
    batch_size = max(map(len, batches.adapted))
    for phase_batches, result in zip((batches.adapted, batches.probed), results, strict=True):
        if not phase_batches:
            continue
        runs = []
        for run, views in zip(result.runs, result.used_views, strict=True):
            feature_caches = [
                (path, int(image_count))
                for domain, image_count in zip(loader.domains, image_counts, strict=False)
                for view, path in domain.feature_paths.items()
                if view in views
            ]
            runs.append(run.model_copy(update={"costs": _add_feature_costs(run.costs, feature_caches, batch_size)}))
        indices = np.concatenate(phase_batches)
        for domain_index in np.unique(loader.domain_indices[indices]).tolist():
            domain_mask = loader.domain_indices[indices] == domain_index
            yield DomainResult(domain_index, indices[domain_mask], result.probabilities[:, domain_mask], runs)


def _add_feature_costs(
    costs: dict[str, float], feature_caches: Sequence[tuple[Path, int]], batch_size: int
) -> dict[str, float]:
    """Return `costs` with the time and memory of computing the cached features that the run read.

    Args:
        costs: The run's own costs on the whole stream. Empty for a failed run.
        feature_caches: The path of each cache, and the number of images that were read from it.
        batch_size: The largest batch of the stream.
    """
    seconds, memory_bytes = 0.0, 0
    for path, image_count in feature_caches:
        if (cost := read_feature_cost(path)) is None:  # without the backbone's share, both would be understated
            return {name: value for name, value in costs.items() if name not in _FEATURE_COST_NAMES}
        seconds += cost.seconds_per_image * image_count
        memory_bytes = max(memory_bytes, cost.model_bytes + round(cost.activation_bytes_per_image * batch_size))
    additions = dict(zip(_FEATURE_COST_NAMES, (seconds, memory_bytes), strict=True))
    return {name: value + additions.get(name, 0) for name, value in costs.items()}
