"""Expands an experiment into its jobs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from tta_bench.data.streams import StreamSpec
from tta_bench.storage.sweep_index import AlgorithmGrid, IndexEntry, Role
from tta_bench.sweep.algorithm_catalog import AlgorithmCatalog
from tta_bench.sweep.config import SweepConfig, UpperBoundConfig
from tta_bench.sweep.jobs.adapt import AdaptJob, format_stream_title
from tta_bench.sweep.jobs.base import STAGES, Job
from tta_bench.sweep.jobs.scoring import ScoringJob
from tta_bench.sweep.jobs.source_statistics import SourceStatisticsJob
from tta_bench.sweep.jobs.specs import DomainSpec, ExperimentSpec, SourceModelSpec, VerificationSpec
from tta_bench.sweep.jobs.upper_bound import UpperBoundJob
from tta_bench.sweep.jobs.verify import VerifyJob


@dataclass(frozen=True, eq=False)
class JobGraph:
    """The jobs of one experiment.

    Attributes:
        jobs: Every job, in the order of `STAGES`.
        entries: The position of each record in the tables.
        algorithm_grids: The rows of the tables, including the upper bound.
    """

    jobs: tuple[Job, ...]
    entries: tuple[IndexEntry, ...]
    algorithm_grids: tuple[AlgorithmGrid, ...]


def build_job_graph(
    sweep: SweepConfig,
    catalog: AlgorithmCatalog,
    experiment: ExperimentSpec,
    verification: VerificationSpec,
    upper_bound: AlgorithmGrid | None,
) -> JobGraph:
    """Return the jobs that write an experiment's records and source statistics, and all that they depend on."""
    result_jobs: list[Job] = []
    entries: list[IndexEntry] = []
    for model in experiment.models:
        result_jobs.append(SourceStatisticsJob(model, verification, catalog.statistics_versions))
        for stream, batch_size in product(sweep.streams, sweep.batch_sizes):
            jobs: list[ScoringJob] = [
                AdaptJob(experiment, verification, domains, grid, job_stream, batch_size, catalog)
                for grid in verification.algorithm_grids
                for domains, job_stream in _iterate_streams(
                    model, experiment, stream, sweep.source_val and grid.searched > 1
                )
            ]
            if sweep.upper_bound and upper_bound and stream.name != "prevalence":
                domains = _list_upper_bound_domains(model, experiment, sweep.upper_bound)
                jobs += [UpperBoundJob(experiment, verification, (domain,), upper_bound) for domain in domains]
            result_jobs += jobs
            entries += [*_make_entries(job, format_stream_title(stream, batch_size)) for job in jobs]
    grids = (*verification.algorithm_grids, *filter(None, [upper_bound]))
    return JobGraph(_add_dependencies([VerifyJob(verification), *result_jobs]), tuple(entries), grids)


def _iterate_streams(
    model: SourceModelSpec, experiment: ExperimentSpec, stream: StreamSpec, with_validation: bool
) -> Iterator[tuple[tuple[DomainSpec, ...], StreamSpec]]:
    """Yield the domains and the order of each stream. An algorithm is reset before each."""
    validation = DomainSpec(model)
    targets = tuple(DomainSpec(model, target) for target in experiment.targets)
    if stream.name == "continual":
        yield (*targets, validation), stream
    elif stream.spans_sites:
        yield targets, stream
    else:
        yield from (((target,), stream) for target in targets)
    if with_validation:
        yield (validation,), StreamSpec() if stream.spans_sites else stream


def _list_upper_bound_domains(
    model: SourceModelSpec, experiment: ExperimentSpec, config: UpperBoundConfig
) -> list[DomainSpec]:
    if config.seeds and model.seed not in config.seeds:
        return []
    return [
        DomainSpec(model, target)
        for target in experiment.targets
        if not config.targets or target.name in config.targets
    ]


def _make_entries(job: ScoringJob, stream_title: str) -> Iterator[IndexEntry]:
    source_role: Role = "retention" if len(job.domains) > 1 else "validation"
    for key, domain in zip(job.record_keys, job.domains, strict=True):
        yield IndexEntry(
            key=key,
            job=job.key,
            backbone=job.model.label,
            stream=stream_title,
            method=job.algorithm_grid.label,
            target=domain.name,
            role="target" if domain.target else source_role,
            seed=job.model.seed,
        )


def _add_dependencies(jobs: Iterable[Job]) -> tuple[Job, ...]:
    """Return `jobs` and their transitive dependencies, each once, in the order of `STAGES`."""
    jobs_by_key: dict[str, Job] = {}
    stack = list(jobs)[::-1]
    while stack:
        job = stack.pop()
        if job.key not in jobs_by_key:
            jobs_by_key[job.key] = job
            stack += reversed(job.dependencies)
    return tuple(sorted(jobs_by_key.values(), key=lambda job: STAGES.index(job.stage)))
