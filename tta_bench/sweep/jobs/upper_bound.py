"""The supervised upper bound: cross-validated fine-tuning on a target's own labels."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tta_bench.core.hashing import derive_seed
from tta_bench.data import splits
from tta_bench.data.protocols import PROTOCOLS
from tta_bench.models.training_config import TrainingConfig
from tta_bench.records import RunResult
from tta_bench.sweep.jobs.base import Job, JobContext
from tta_bench.sweep.jobs.features import FeaturesJob
from tta_bench.sweep.jobs.prepare import PrepareJob
from tta_bench.sweep.jobs.scoring import ScoringJob
lazy from tta_bench.evaluation.stream_evaluation import DomainResult
lazy from tta_bench.models.checkpoints import Checkpoint
lazy from tta_bench.models.training import LabeledImages, Trainer, predict_probabilities
lazy from tta_bench.sweep.jobs.domain_loading import create_source_loader, load_domain
lazy from tta_bench.sweep.jobs.site_loading import load_augmentation


@dataclass(frozen=True, eq=False)
class UpperBoundJob(ScoringJob):
    """Fine-tunes the source model on all folds of its one domain but one, and predicts that fold."""

    @property
    def stream_title(self) -> str:
        return f"{splits.FOLD_COUNT} folds"

    @property
    def dependencies(self) -> Sequence[Job]:
        features_job = FeaturesJob(self.domains[0], self.verification)
        sites = *self.model.source, *self.model.list_unmasked_sites(self.domains[0].sites)
        return [features_job, *features_job.dependencies, *map(PrepareJob, sites)]

    def get_key_inputs(self) -> object:
        inputs = super().get_key_inputs()
        # The key of an imported model does not cover the order of augmentation.
        return (inputs, "before-preprocessing") if self.model.augments_first else inputs

    def run(self, context: JobContext) -> None:
        start_time = time.perf_counter()
        model, output_directory, device_config = self.model, context.output_directory, context.device_config
        (domain,), (settings,) = self.domains, self.algorithm_grid.settings
        training = TrainingConfig(**{key: value for key, value in settings.items() if key != "epochs"})
        checkpoint = Checkpoint.load(model.get_checkpoint_path(output_directory))
        source_loader = create_source_loader(model, context)
        loader = source_loader.create_batch_loader([load_domain(domain, output_directory)])
        augmentation = load_augmentation(model, domain.sites, output_directory, source_loader.normalizer)
        images = LabeledImages(loader.load_images, loader.labels, augmentation)
        group_ids = self.load_group_ids(loader, output_directory)
        indices = np.flatnonzero(group_ids >= 0)
        groups_by_patient = PROTOCOLS[model.protocol].groups_by_patient
        fold_group_ids = group_ids if groups_by_patient else splits.assign_group_ids(loader.pixel_hashes)
        consecutive_group_ids = np.unique(fold_group_ids[indices], return_inverse=True)[1]
        folds = splits.assign_folds(loader.labels[indices], consecutive_group_ids, model.seed)
        probabilities = np.empty((1, len(indices), len(model.classes)), dtype=np.float32)
        for fold in np.unique(folds).tolist():
            network, is_held_out = checkpoint.build_model(), folds == fold
            trainer = Trainer(network, images, training, derive_seed("fold", model.seed, fold), device_config)
            trainer.fine_tune(indices[~is_held_out], settings["epochs"])
            probabilities[0, is_held_out] = predict_probabilities(network, images, indices[is_held_out], device_config)
        run = RunResult(settings=settings, seconds=time.perf_counter() - start_time)
        self.write_record(DomainResult(0, indices, probabilities, [run]), loader, group_ids, context, folds)
