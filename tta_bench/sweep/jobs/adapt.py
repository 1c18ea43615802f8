"""Runs every setting of one algorithm over one stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tta_bench.core import versions
from tta_bench.core.plugins import get_algorithm_version
from tta_bench.data.streams import StreamSpec
from tta_bench.models.names import PLAIN_VIEW
from tta_bench.records import read_predictions, read_record
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import DEFAULT_BATCH_SIZE
from tta_bench.sweep.algorithm_catalog import AlgorithmCatalog
from tta_bench.sweep.grid import list_shorter_searches
from tta_bench.sweep.jobs.base import Job, JobContext, ResourceClass, require_unchanged
from tta_bench.sweep.jobs.features import FeaturesJob
from tta_bench.sweep.jobs.prepare import PrepareJob
from tta_bench.sweep.jobs.scoring import ScoringJob
from tta_bench.sweep.jobs.source_statistics import SourceStatisticsJob
from tta_bench.sweep.jobs.specs import DomainSpec
from tta_bench.sweep.jobs.train import TrainJob
from tta_bench.sweep.jobs.verify import VerifyJob
lazy from tta_bench.algorithms import algorithms
lazy from tta_bench.algorithms.parts.source_model import select_statistics
lazy from tta_bench.evaluation.grid_evaluator import GridEvaluator
lazy from tta_bench.evaluation.stream_evaluation import DomainResult, evaluate_stream, make_stream_batches
lazy from tta_bench.sweep.jobs.domain_loading import create_source_loader, load_domain


def format_stream_title(stream: StreamSpec, batch_size: int) -> str:
    """Return the name of a stream and batch size in tables and records."""
    return stream.title + ("" if batch_size == DEFAULT_BATCH_SIZE else f", batch {batch_size}")


@dataclass(frozen=True, eq=False)
class AdaptJob(ScoringJob):
    """The last domain of a continual stream is the source's validation set, which is probed and not adapted on."""

    stream: StreamSpec
    batch_size: int
    catalog: AlgorithmCatalog

    @property
    def stream_title(self) -> str:
        return format_stream_title(self.stream, self.batch_size)

    @property
    def resource_class(self) -> ResourceClass:
        needs_backbone = self.catalog.traits[self.algorithm_grid.algorithm].needs_backbone
        return ResourceClass.ACCELERATOR if needs_backbone else ResourceClass.ONE_CORE

    @property
    def dependencies(self) -> Sequence[Job]:
        name, model, verification = self.algorithm_grid.algorithm, self.model, self.verification
        views = dict.fromkeys([PLAIN_VIEW, *self.catalog.traits[name].views])
        jobs: list[Job] = [TrainJob(model, verification), VerifyJob(verification), *map(PrepareJob, model.source)]
        jobs.append(FeaturesJob(DomainSpec(model), verification))
        for domain in self.domains:
            jobs += map(PrepareJob, domain.sites)
            jobs += [FeaturesJob(domain, verification, view) for view in views]
        if name in self.catalog.statistics_versions:
            jobs.append(SourceStatisticsJob(model, verification, self.catalog.statistics_versions))
        return jobs

    def get_key_inputs(self) -> object:
        return super().get_key_inputs(), versions.STREAMS_VERSION, self.stream.model_dump(), self.batch_size

    def run(self, context: JobContext) -> None:
        grid, output_directory = self.algorithm_grid, context.output_directory
        algorithm = algorithms[grid.algorithm]
        require_unchanged(f"the algorithm {grid.algorithm}", grid.version, get_algorithm_version(algorithm))
        source_loader = create_source_loader(self.model, context)
        source = source_loader.source
        source.statistics = select_statistics(grid.algorithm, source.statistics)
        loader = source_loader.create_batch_loader(
            [load_domain(domain, output_directory, algorithm.views) for domain in self.domains]
        )
        group_ids = self.load_group_ids(loader, output_directory)
        indices = np.flatnonzero(group_ids >= 0)
        batches = make_stream_batches(loader, indices, self.stream, self.batch_size, self.model.seed)
        earlier_job = self._find_shorter_search(output_directory)
        finished_settings = earlier_job.algorithm_grid.settings if earlier_job else []
        new_settings = [settings for settings in grid.settings if settings not in finished_settings]
        # No setting is new if the added trials drew only the default; one is then run again, for the stream's order.
        evaluator = GridEvaluator(algorithm, source, new_settings or grid.settings[-1:], self.model.seed)
        for result in evaluate_stream(evaluator, loader, batches):
            if earlier_job:
                record_path = output_directory.get_record_path(earlier_job.record_keys[result.domain_index])
                result = _add_finished_runs(result, record_path, grid.settings)
            self.write_record(result, loader, group_ids, context)

    def _find_shorter_search(self, output_directory: OutputDirectory) -> AdaptJob | None:
        """Return the longest complete job that differs from this one only by having fewer trials."""
        for settings in list_shorter_searches(self.algorithm_grid):
            job = replace(self, algorithm_grid=self.algorithm_grid.model_copy(update={"settings": settings}))
            if job.get_output_path(output_directory).exists() and job.is_complete(output_directory):
                return job
        return None


def _add_finished_runs(result: DomainResult, record_path: Path, all_settings: list[dict[str, Any]]) -> DomainResult:
    """Return `result` with the runs of a stored record of the same stream, in the order of `all_settings`."""
    record = read_record(record_path)
    runs = [*record.runs, *result.runs]
    probabilities = np.concatenate([read_predictions(record_path, record).probabilities, result.probabilities])
    run_settings = [run.settings for run in runs]
    order = [run_settings.index(settings) for settings in all_settings]
    return replace(result, probabilities=probabilities[order], runs=[runs[index] for index in order])
