"""The base of the jobs that write records. Only this module compares a target's labels with predictions."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
lazy from importlib.metadata import version

import numpy as np

import tta_bench
from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.core.hashing import hash_json
from tta_bench.core.versions import list_raised_versions
from tta_bench.metrics import compute_metric
from tta_bench.records import RECORDED_METRICS, Predictions, Provenance, Record, RunResult, Scores, write_record
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import AlgorithmGrid
from tta_bench.sweep.completion import hash_trained_head
from tta_bench.sweep.jobs.base import Job, JobContext
from tta_bench.sweep.jobs.specs import DomainSpec, ExperimentSpec, SourceModelSpec, VerificationSpec
from tta_bench.sweep.jobs.verify import load_target_groups
lazy from tta_bench.evaluation.batch_loader import BatchLoader
lazy from tta_bench.evaluation.stream_evaluation import DomainResult
lazy from tta_bench.models.checkpoints import load_checkpoint_metadata
lazy from tta_bench.sweep.jobs.site_loading import load_cached_sites

_VALIDATION_SHARE = 0.2
_COST_PER_EPOCH = 10


@dataclass(frozen=True, eq=False)
class ScoringJob(Job):
    """Writes one record for each of its domains, which share one source model."""

    stage = "adapt"

    experiment: ExperimentSpec
    verification: VerificationSpec
    domains: tuple[DomainSpec, ...]
    algorithm_grid: AlgorithmGrid

    @property
    @abstractmethod
    def stream_title(self) -> str: ...

    @property
    def model(self) -> SourceModelSpec:
        return self.domains[0].model

    @property
    def title(self) -> str:
        names = ", ".join(domain.name for domain in self.domains)
        return f"{self.algorithm_grid.label} on {names} ({self.stream_title}): {self.model.name}"

    @property
    def estimated_cost(self) -> float:
        image_count = sum(
            len(spec.site) * (1 if domain.target else _VALIDATION_SHARE)
            for domain in self.domains
            for spec in domain.sites
        )
        return image_count * sum(
            settings.get("epochs", 0) * _COST_PER_EPOCH + 1 for settings in self.algorithm_grid.settings
        )

    def get_key_inputs(self) -> object:
        """Return everything that the records depend on. A subclass wraps it in a tuple with its own inputs."""
        grid = self.algorithm_grid
        return (
            self.model.key,
            [domain.key_inputs for domain in self.domains],
            (grid.algorithm, grid.version, grid.settings),
            self.experiment.overlap == "drop",
            *list_raised_versions("features", "metrics"),
        )

    @cached_property
    def key(self) -> str:
        return hash_json(self.stage, self.get_key_inputs())

    @property
    def record_keys(self) -> list[str]:
        return [hash_json(self.key, domain_index) for domain_index in range(len(self.domains))]

    def get_output_path(self, output_directory: OutputDirectory) -> Path:
        return output_directory.get_record_path(self.record_keys[-1])

    def load_group_ids(self, loader: BatchLoader, output_directory: OutputDirectory) -> IntArray:
        """Return each of the loader's images' group id within its domain. It is negative for a dropped image."""
        group_ids = []
        for domain_index, domain in enumerate(self.domains):
            if domain.target:
                group_ids.append(load_target_groups(self.verification, domain.target, output_directory))
            else:
                source_group_ids = load_cached_sites(domain.sites, output_directory).assign_group_ids()
                group_ids.append(source_group_ids[loader.site_indices[loader.domain_indices == domain_index]])
        return np.concatenate(group_ids)

    def write_record(
        self,
        result: DomainResult,
        loader: BatchLoader,
        group_ids: IntArray,
        context: JobContext,
        folds: IntArray | None = None,
    ) -> None:
        """Score one domain's predictions, and store them.

        Args:
            result: The predictions.
            loader: The loader that `result` indexes.
            group_ids: The result of `load_group_ids`.
            context: The running job's context.
            folds: Each image's cross-validation fold, shape [image_count]. Metrics are then means over the folds.
        """
        indices, model = result.indices, self.model
        labels = loader.labels[indices]
        predictions = Predictions(
            probabilities=result.probabilities,
            unadapted=loader.predict_unadapted(indices),
            labels=labels,
            images=loader.file_hashes[indices],
            groups=group_ids[indices],
            folds=np.zeros(len(labels), np.int8) if folds is None else folds,
            site_indices=loader.site_indices[indices],
        )
        record = Record(
            key=self.record_keys[result.domain_index],
            dataset=self.experiment.dataset,
            protocol=model.protocol,
            synthetic=self.experiment.synthetic,
            source=[spec.site.name for spec in model.source],
            backbone=model.backbone.options.name,
            seed=model.seed,
            target=self.domains[result.domain_index].name,
            stream=self.stream_title,
            algorithm=self.algorithm_grid.algorithm,
            classes=list(model.classes),
            class_counts=np.bincount(labels, minlength=len(model.classes)).tolist(),
            unadapted=_compute_scores(predictions.unadapted, predictions),
            runs=[
                _score_run(run, probabilities, predictions)
                for run, probabilities in zip(result.runs, result.probabilities, strict=True)
            ],
            provenance=self._describe_provenance(context),
        )
        write_record(context.output_directory.get_record_path(record.key), record, predictions)

    def _describe_provenance(self, context: JobContext) -> Provenance:
        checkpoint_path = self.model.get_checkpoint_path(context.output_directory)
        metadata = load_checkpoint_metadata(checkpoint_path)
        return Provenance(
            versions=_get_package_versions(),
            algorithm_version=self.algorithm_grid.version,
            checkpoint=self.model.key,
            trained_hash=hash_trained_head(checkpoint_path),
            weights_tag=metadata.weights_tag,
            weights_hash=metadata.weights_hash,
            device=context.device_config.name,
            precision=context.device_config.precision,
            threads=context.thread_count,
        )


def _compute_scores(probabilities: FloatArray, predictions: Predictions) -> Scores:
    return {
        name: compute_metric(name, probabilities, predictions.labels, predictions.folds) for name in RECORDED_METRICS
    }


def _score_run(run: RunResult, probabilities: FloatArray, predictions: Predictions) -> RunResult:
    if run.error:
        return run
    largest_class_share = float(np.bincount(probabilities.argmax(axis=1)).max() / len(probabilities))
    diagnostics = run.diagnostics | {"largest_class_share": largest_class_share}
    return run.model_copy(update={"metrics": _compute_scores(probabilities, predictions), "diagnostics": diagnostics})


@cache
def _get_package_versions() -> dict[str, str]:
    return {"tta_bench": tta_bench.__version__} | {name: version(name) for name in ("torch", "timm", "numpy", "pillow")}
