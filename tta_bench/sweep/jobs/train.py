"""Trains a source model, or imports the user's."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
lazy import torch

from tta_bench.core.hashing import derive_seed, hash_bytes
from tta_bench.models.backbones import hash_backbone_source
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.base import Job, JobContext, require_unchanged
from tta_bench.sweep.jobs.prepare import PrepareJob
from tta_bench.sweep.jobs.specs import SourceModelSpec, VerificationSpec
from tta_bench.sweep.jobs.verify import VerifyJob
lazy from tta_bench.models.checkpoints import Checkpoint, SourceImages
lazy from tta_bench.models.training import LabeledImages, Trainer
lazy from tta_bench.sweep.jobs.site_loading import load_augmentation, load_cached_sites, load_site_signatures
lazy from tta_bench.sweep.jobs.source_split import find_source_groups, make_validation_mask


@dataclass(frozen=True, eq=False)
class TrainJob(Job):
    stage = "train"

    model: SourceModelSpec
    verification: VerificationSpec

    @property
    def key(self) -> str:
        return self.model.key

    @property
    def title(self) -> str:
        return f"{'import' if self.model.backbone.is_imported else 'train'} {self.model.name}"

    @property
    def dependencies(self) -> Sequence[Job]:
        model = self.model
        unmasked_sites = [] if model.backbone.is_imported else model.list_unmasked_sites(model.source)
        return [*map(PrepareJob, (*model.source, *unmasked_sites)), VerifyJob(self.verification)]

    def get_output_path(self, output_directory: OutputDirectory) -> Path:
        return self.model.get_checkpoint_path(output_directory)

    def run(self, context: JobContext) -> None:
        model, output_directory = self.model, context.output_directory
        backbone = model.backbone
        require_unchanged(f"the backbone {backbone.name}", backbone.plugin_hash, hash_backbone_source(backbone.name))
        # Any features and validation indices came from a deleted checkpoint, which this one need not equal bit for bit.
        shutil.rmtree(model.get_features_directory(output_directory), ignore_errors=True)
        output_directory.get_validation_indices_path(model.key).unlink(missing_ok=True)
        if backbone.is_imported:
            checkpoint = backbone.import_checkpoint(model.output_classes, model.preprocessing)
            checkpoint.reorder_classes(model.classes).save(self.get_output_path(output_directory))
        else:
            self._train_model(context)

    def _train_model(self, context: JobContext) -> None:
        model, output_directory = self.model, context.output_directory
        is_validation = make_validation_mask(model, find_source_groups(model, output_directory))
        # The name covers the split, so that training never resumes from weights that have seen a validation image.
        resume_path = (
            output_directory.training_directory / f"{self.key}.{hash_bytes(is_validation.tobytes())}.safetensors"
        )
        torch.manual_seed(derive_seed("weights", model.seed))
        network, metadata = model.backbone.create_initial_model(model.classes, model.preprocessing)
        source = load_cached_sites(model.source, output_directory)
        normalizer = metadata.create_normalizer(context.device_config.device)
        augmentation = load_augmentation(model, model.source, output_directory, normalizer)
        images = LabeledImages(lambda indices: normalizer(source.pixels[indices]), source.labels, augmentation)
        trainer = Trainer(network, images, model.training, model.seed, context.device_config)
        metadata.validation = trainer.fit(np.flatnonzero(~is_validation), np.flatnonzero(is_validation), resume_path)
        signatures = np.concatenate([load_site_signatures(spec, output_directory) for spec in model.source])
        source_images = SourceImages(source.file_hashes, source.pixel_hashes, signatures, is_validation)
        checkpoint = Checkpoint(metadata, network.state_dict(), source_images=source_images)
        checkpoint.save(self.get_output_path(output_directory))
        resume_path.unlink(missing_ok=True)
