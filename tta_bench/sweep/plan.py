"""Plans a sweep: from its configuration and its data to an immutable job graph."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tta_bench.data.datasets import Request
from tta_bench.data.loading import LoadedDataset, load_dataset
from tta_bench.models.training_config import TrainingConfig
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.plan_store import read_valid_indexes, store_plan
from tta_bench.storage.site_files import SiteFile, write_site_file
from tta_bench.storage.sweep_index import AlgorithmGrid, IndexEntry, SweepIndex
from tta_bench.sweep.completion import find_pending_keys
from tta_bench.sweep.config import SweepConfig, format_sweep
from tta_bench.sweep.config_checks import validate_against_data, validate_sweep
from tta_bench.sweep.grid import build_upper_bound_grid
from tta_bench.sweep.imported_models import resolve_imported_models
from tta_bench.sweep.index_builder import build_index
from tta_bench.sweep.job_graph import build_job_graph
from tta_bench.sweep.jobs.base import STAGES, Job
from tta_bench.sweep.jobs.specs import ExperimentSpec, VerificationSpec
from tta_bench.sweep.jobs.train import TrainJob
from tta_bench.sweep.spec_builder import build_experiment_spec, resolve_training


@dataclass(frozen=True, eq=False)
class SweepPlan:
    """A sweep's jobs, and the indexes that describe their records.

    Attributes:
        sweep: The configuration.
        output_directory: Where the jobs write.
        verification: The experiments and algorithms, as the plan's one verify job checks them.
        jobs: Every job, in the order of `STAGES`.
        indexes: One for each source.
        resolved_sweep_file: The text of a sweep file that gives this plan without any option but `--data`.
    """

    sweep: SweepConfig
    output_directory: OutputDirectory
    verification: VerificationSpec
    jobs: tuple[Job, ...]
    indexes: tuple[SweepIndex, ...]
    resolved_sweep_file: str

    @property
    def algorithm_grids(self) -> tuple[AlgorithmGrid, ...]:
        return self.verification.algorithm_grids

    @property
    def entries(self) -> list[IndexEntry]:
        return [*index.entries for index in self.indexes]

    def list_jobs(self, pending: bool = False) -> list[Job]:
        """Return the jobs in the order of their stages. With `pending`, only those that have to run."""
        if not pending:
            return list(self.jobs)
        stored_indexes = read_valid_indexes(self.output_directory).values()
        # Existing records do not show that this combination of sites was accepted. A stored plan does.
        is_accepted = any(job.key == self.verification.key for index in stored_indexes for job in index.jobs)
        required_keys = [] if is_accepted else [self.verification.key]
        pending_keys = {*find_pending_keys(self.output_directory, index, required_keys) for index in self.indexes}
        return [job for job in self.jobs if job.key in pending_keys]

    def resolve_weights(self) -> None:
        """Download the pretrained weights of the models that are still to be trained, so that no job has to."""
        train_jobs = [job for job in self.jobs if isinstance(job, TrainJob)]
        backbones = {
            job.model.label: job.model.backbone for job in train_jobs if not job.is_complete(self.output_directory)
        }
        for backbone in backbones.values():
            backbone.download_weights()

    def save(self) -> None:
        """Store the plan, so that `collect` shows its records. Call it only after the verify job has passed."""
        specs = [*(*experiment.source, *experiment.base_sites) for experiment in self.verification.experiments]
        for key, site in {spec.site.key: spec.site for spec in specs}.items():
            site_file = SiteFile(site.file_hashes, site.labels, np.array(site.paths), site.metadata)
            write_site_file(self.output_directory, key, site_file)
        store_plan(self.output_directory, self.indexes, self.resolved_sweep_file)


def build_plan(
    sweep: SweepConfig, data_directory: Path, output_directory: OutputDirectory, skip_missing: bool = False
) -> SweepPlan:
    """Read a sweep's data, and return its plan. It writes only to the cache.

    Args:
        sweep: The configuration.
        data_directory: The directory that the configuration's paths are relative to.
        output_directory: Where the jobs will write.
        skip_missing: Whether to leave out targets that are not found.

    Raises:
        InputError: The configuration or the data cannot be used.
    """
    catalog = validate_sweep(sweep, output_directory.catalogs_directory)
    request = Request(data_directory.absolute(), output_directory.generated_data_directory, sweep.protocol)
    imported = resolve_imported_models(sweep, data_directory)
    hash_directory = output_directory.file_hashes_directory
    datasets = [
        load_dataset(config, request, hash_directory, skip_missing, imported.has_foreign_model)
        for config in imported.dataset.expand_scheme(request)
    ]
    validate_against_data(sweep, catalog, datasets)
    experiments = tuple(build_experiment_spec(sweep, loaded, imported, data_directory) for loaded in datasets)
    verification = VerificationSpec(experiments, tuple(catalog.grids), tuple(sweep.streams), sweep.dataset.patient_ids)
    training = resolve_training(sweep, datasets[0])
    upper_bound = build_upper_bound_grid(sweep.upper_bound, training) if sweep.upper_bound else None
    jobs: dict[str, Job] = {}
    indexes = []
    for loaded, experiment in zip(datasets, experiments, strict=True):
        graph = build_job_graph(sweep, catalog, experiment, verification, upper_bound)
        jobs |= {job.key: job for job in graph.jobs}
        indexes.append(build_index(sweep, catalog, loaded, experiment, graph, output_directory))
    ordered_jobs = sorted(jobs.values(), key=lambda job: STAGES.index(job.stage))
    resolved_sweep_file = _format_resolved_sweep(sweep, datasets[0], experiments[0], request.root)
    return SweepPlan(sweep, output_directory, verification, tuple(ordered_jobs), tuple(indexes), resolved_sweep_file)


def _format_resolved_sweep(
    sweep: SweepConfig, loaded: LoadedDataset, experiment: ExperimentSpec, data_directory: Path
) -> str:
    """Return the sweep file with its overrides, and with the defaults that came from the dataset or the protocol."""
    preprocessing = experiment.models[0].preprocessing
    dataset_values: dict[str, object] = {"preprocess": preprocessing.recipe}
    if preprocessing.recipe != "plain":
        dataset_values["crop"] = preprocessing.crop
    if loaded.missing_targets:
        dataset_values["targets"] = [site.name for site in loaded.targets]
    # An integer default of a float field stays unset: keys hash a default as 180, but a given value as 180.0.
    values = dict(resolve_training(sweep, loaded))
    validated = TrainingConfig(**values)
    training = TrainingConfig(**{name: value for name, value in validated if type(value) is type(values[name])})
    resolved = sweep.model_copy(update={"dataset": sweep.dataset.model_copy(update=dataset_values), "train": training})
    unset_values = [f"train.{name} {value}" for name, value in values.items() if name not in training.model_fields_set]
    comments = f"# It ran with --data {str(data_directory)!r}.\n"
    if unset_values:
        comments += f"# Defaults that are not set below: {', '.join(unset_values)}.\n"
    return comments + format_sweep(resolved)
