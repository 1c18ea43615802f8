"""Caches a domain's frozen features, for every algorithm that does not train the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tta_bench.models.names import PLAIN_VIEW
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.base import Job, JobContext
from tta_bench.sweep.jobs.prepare import PrepareJob
from tta_bench.sweep.jobs.specs import DomainSpec, VerificationSpec
from tta_bench.sweep.jobs.train import TrainJob
from tta_bench.sweep.jobs.verify import VerifyJob
lazy from tta_bench.data.images.cache import ConcatenatedMemmap
lazy from tta_bench.evaluation.feature_extraction import write_features
lazy from tta_bench.models.checkpoints import Checkpoint
lazy from tta_bench.sweep.jobs.domain_loading import load_domain


@dataclass(frozen=True, eq=False)
class FeaturesJob(Job):
    stage = "features"

    domain: DomainSpec
    verification: VerificationSpec
    view: str = PLAIN_VIEW

    @cached_property
    def key(self) -> str:
        return self.domain.get_features_key(self.view)

    @property
    def title(self) -> str:
        return f"{self.view} features of {self.domain.name}: {self.domain.model.name}"

    @property
    def dependencies(self) -> Sequence[Job]:
        return [
            TrainJob(self.domain.model, self.verification),
            *map(PrepareJob, self.domain.sites),
            VerifyJob(self.verification),
        ]

    def get_output_path(self, output_directory: OutputDirectory) -> Path:
        return self.domain.get_features_path(output_directory, self.view)

    def run(self, context: JobContext) -> None:
        output_directory = context.output_directory
        domain = load_domain(self.domain, output_directory)
        write_features(
            self.get_output_path(output_directory),
            Checkpoint.load(self.domain.model.get_checkpoint_path(output_directory)),
            ConcatenatedMemmap(domain.image_paths),
            domain.site_indices,
            self.view,
            context.device_config,
        )
