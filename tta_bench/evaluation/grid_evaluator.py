"""Runs all settings of one algorithm over one stream, batch by batch, so that they can share work."""

import gc
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tta_bench.algorithms import Adapter, Batch, SourceModel
from tta_bench.algorithms.parts.global_generators import preserve_global_generators
from tta_bench.algorithms.parts.stack import create_stack, get_setting_counts, group_into_stacks
from tta_bench.algorithms.parts.state import deserialize_state, serialize_state
from tta_bench.core.arrays import FloatArray
from tta_bench.evaluation.costs import CostAccount, CostMeter, MeteredResults, MeteredSourceModel, Work
from tta_bench.evaluation.memory_usage import count_state_bytes, list_trained_parameters
from tta_bench.evaluation.no_update import find_unchanged_settings
from tta_bench.records import RunResult

MAX_CONCURRENT_MODELS = 4
"""Settings that copy the backbone run in groups of this size, so that peak memory is independent of the grid size."""


@dataclass(frozen=True, eq=False)
class GridResult:
    """Every setting's results on a sequence of batches.

    Attributes:
        probabilities: Shape [settings_count, image_count, class_count]; NaN for a setting that failed.
        runs: One result for each setting, without metrics. The costs are those of the adapted stream. They count a
            forward pass for each cached view that the setting read, but not the time or memory of that pass.
        used_views: For each setting, the names of the views whose frozen features it read.
    """

    probabilities: FloatArray
    runs: list[RunResult]
    used_views: list[set[str]]


@dataclass(eq=False)
class _StackRun:
    """One adapter, which runs the settings `settings_indices`. Most algorithms have one adapter for each setting."""

    adapter: Adapter
    settings_indices: list[int]
    account: CostAccount
    seconds: float = 0
    error: str | None = None


class GridEvaluator:
    """Evaluates settings of one algorithm. A setting whose output is not finite fails, and the others continue.

    Args:
        algorithm: The algorithm's class.
        source: The source model, which is not changed.
        settings: The keyword arguments of `algorithm.Settings`, for each setting.
        seed: The seed of every setting.
    """

    def __init__(
        self, algorithm: type[Adapter], source: SourceModel, settings: Sequence[dict[str, Any]], seed: int
    ) -> None:
        self._algorithm, self._source, self._settings, self._seed = algorithm, source, settings, seed
        self._validated_settings = [algorithm.Settings(**values) for values in settings]
        self._meter = CostMeter(source.device)

    def evaluate(self, batches: Iterable[Batch]) -> GridResult:
        """Adapt every setting on `batches`, starting from the source model."""
        return self.evaluate_with_probe(batches, ())[0]

    def evaluate_with_probe(
        self, batches: Iterable[Batch], probe_batches: Iterable[Batch]
    ) -> tuple[GridResult, GridResult]:
        """Adapt on `batches`, then measure forgetting on `probe_batches`.

        Each probe batch is predicted from the state after the last of `batches`, so probing cannot undo forgetting.

        Returns:
            The results on `batches`, and those on `probe_batches`.
        """
        stream, probe_stream = list(batches), list(probe_batches)  # cheap: a batch loads its tensors on first access
        pending_stacks = deque(group_into_stacks(self._algorithm, self._validated_settings))
        results: dict[int, tuple[GridResult, GridResult]] = {}
        with preserve_global_generators(self._source.device):
            while pending_stacks:
                if self._meter.backbones:  # reference cycles keep the previous group's models alive
                    gc.collect()
                results |= self._evaluate_group(pending_stacks, stream, probe_stream)
        adapted, probed = (
            _concatenate_results([results[index][phase] for index in sorted(results)]) for phase in range(2)
        )
        if self._algorithm.no_update_form is not None:
            replayed = map(self._meter.make_metered_batch, stream)
            flags = find_unchanged_settings(self._algorithm, self._source, replayed, adapted.probabilities, self._seed)
            for run, probe_run, is_unchanged in zip(adapted.runs, probed.runs, flags, strict=True):
                run.diagnostics["equals_no_update_form"] = float(is_unchanged)
                probe_run.diagnostics["equals_no_update_form"] = float(is_unchanged)
        return adapted, probed

    def _evaluate_group(
        self, pending_stacks: deque[list[int]], stream: list[Batch], probe_stream: list[Batch]
    ) -> dict[int, tuple[GridResult, GridResult]]:
        """Run the first of `pending_stacks`, and return each setting's two results by its index."""
        runs = self._start_group(pending_stacks)
        adapted = self._summarize_runs(runs, self._predict(runs, stream))
        probe_probabilities = self._predict(runs, self._roll_back_after_each(runs, probe_stream))
        results = {}
        for run, stack_probabilities in zip(runs, probe_probabilities, strict=True):
            if run.error is not None and len(run.settings_indices) > 1:  # only the diverging settings may fail
                pending_stacks += [[index] for index in run.settings_indices]
                continue
            for index, probabilities in zip(run.settings_indices, stack_probabilities, strict=True):
                update = {"error": run.error, "seconds": run.seconds / len(run.settings_indices)}
                probe_run = adapted[index].runs[0].model_copy(update=update, deep=True)
                results[index] = adapted[index], GridResult(probabilities[None], [probe_run], adapted[index].used_views)
        return results

    def _start_group(self, pending_stacks: deque[list[int]]) -> list[_StackRun]:
        """Remove and start the first of `pending_stacks`, up to the last one within `MAX_CONCURRENT_MODELS`."""
        source, shared = MeteredSourceModel(self._source, self._meter), MeteredResults(self._meter)
        runs: list[_StackRun] = []
        model_count = 0
        while pending_stacks:
            work, previous_copy_count = Work(), source.copy_count
            settings = [self._validated_settings[index] for index in pending_stacks[0]]
            adapter = self._meter.measure(
                work, partial(create_stack, self._algorithm, source, settings, self._seed, shared)
            )
            model_count += source.copy_count > previous_copy_count
            if model_count > MAX_CONCURRENT_MODELS:
                break
            runs.append(run := _StackRun(adapter, pending_stacks.popleft(), CostAccount(len(settings))))
            run.account.charge(work)
            seconds, forward_image_counts, _ = run.account.additive_costs.T
            if not forward_image_counts.any():  # only setup, such as copying models and lazy imports
                seconds[:] = 0
        return runs

    def _predict(self, runs: list[_StackRun], batches: Iterable[Batch]) -> list[FloatArray]:
        """Return each run's probabilities, shape [stack_size, image_count, class_count]."""
        class_count, largest_batch_size, image_count = self._source.class_count, 0, 0
        split_indices = np.cumsum([len(run.settings_indices) for run in runs]).tolist()
        outputs = [np.empty((split_indices[-1], 0, class_count), dtype=np.float32)]
        for batch in map(self._meter.make_metered_batch, batches):
            batch_size = batch.image_count
            outputs.append(np.empty((split_indices[-1], batch_size, class_count), dtype=np.float32))
            tracks_memory, largest_batch_size = batch_size > largest_batch_size, max(largest_batch_size, batch_size)
            for run, stop in zip(runs, split_indices, strict=True):
                if run.error is None:
                    try:
                        with self._meter.activations.track() if tracks_memory else nullcontext():
                            outputs[-1][stop - len(run.settings_indices) : stop] = self._step(run, batch).cpu().numpy()
                    except FloatingPointError as error:
                        run.error = f"{error} after {image_count} images"
            image_count += batch_size
        probabilities = np.split(np.concatenate(outputs, axis=1), split_indices[:-1])
        for run, stack_probabilities in zip(runs, probabilities, strict=True):
            if run.error is not None:
                stack_probabilities[:] = np.nan
        return probabilities

    def _step(self, run: _StackRun, batch: Batch) -> Tensor:
        work, start_time = Work(), time.perf_counter()
        try:
            return self._meter.measure(work, lambda: run.adapter(batch, preserve_generators=False))
        finally:
            run.seconds += time.perf_counter() - start_time
            run.account.charge(work)

    def _summarize_runs(self, runs: list[_StackRun], probabilities: list[FloatArray]) -> dict[int, GridResult]:
        results = {}
        for run, stack_probabilities in zip(runs, probabilities, strict=True):
            costs = _summarize_costs(run, stack_probabilities.shape[1])
            for row, index in enumerate(run.settings_indices):
                seconds = run.seconds / len(run.settings_indices)
                result = RunResult(settings=self._settings[index], seconds=seconds, error=run.error, costs=costs[row])
                result.diagnostics = get_setting_counts(run.adapter, row)
                results[index] = GridResult(stack_probabilities[row, None], [result], [set(run.account.view_names)])
        return results

    def _roll_back_after_each(self, runs: list[_StackRun], batches: list[Batch]) -> Iterator[Batch]:
        adapters = [run.adapter for run in runs]
        tensors: dict[str, Tensor] = {}
        state = serialize_state(adapters, tensors) if batches else None
        for batch in batches:
            yield batch
            deserialize_state(adapters, state, tensors, self._source.device, is_rollback=True)


def _summarize_costs(run: _StackRun, image_count: int) -> list[dict[str, float]]:
    """Return the costs of each setting of `run`. Each has an equal share of a stack's tensors."""
    stack_size = len(run.settings_indices)
    if run.error is not None or not image_count:
        return [{} for _ in range(stack_size)]
    parameters = list_trained_parameters(run.adapter)
    source_bytes = count_state_bytes(run.adapter.source)
    stacked_bytes = count_state_bytes(run.adapter) - source_bytes + sum(parameter.nbytes for parameter in parameters)
    return [
        {
            "forward_passes": forward_image_count / image_count,
            "backward_passes": backward_image_count / image_count,
            "trained_parameters": sum(parameter.numel() for parameter in parameters) // stack_size,
            "peak_memory_bytes": source_bytes + stacked_bytes // stack_size + run.account.activation_bytes,
            "standalone_seconds": seconds,
        }
        for seconds, forward_image_count, backward_image_count in run.account.additive_costs.tolist()
    ]


def _concatenate_results(results: Sequence[GridResult]) -> GridResult:
    return GridResult(
        np.concatenate([result.probabilities for result in results]),
        [run for result in results for run in result.runs],
        [views for result in results for views in result.used_views],
    )
