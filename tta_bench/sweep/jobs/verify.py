"""The checks that need decoded images or a built backbone. No training starts before they have passed."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
lazy import torch
lazy from torch import nn

from tta_bench.core.arrays import IntArray
from tta_bench.core.errors import InputError
from tta_bench.core.file_io import open_atomic
from tta_bench.data.identity import find_image_groups
from tta_bench.data.validation import validate_sites
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.base import Job, JobContext, ResourceClass
from tta_bench.sweep.jobs.prepare import PrepareJob
from tta_bench.sweep.jobs.specs import ExperimentSpec, SourceModelSpec, TargetSpec, VerificationSpec
lazy from tta_bench.algorithms import SourceModel, algorithms
lazy from tta_bench.models.checkpoints import Checkpoint, load_source_images
lazy from tta_bench.models.classifier import Classifier, require_linear_head
lazy from tta_bench.models.device import DeviceConfig
lazy from tta_bench.sweep.jobs.site_loading import load_image_set
lazy from tta_bench.sweep.jobs.source_split import (
    find_source_groups,
    make_imported_validation_mask,
    make_validation_mask,
)

logger = logging.getLogger(__name__)

_DROPPED = -1


def load_target_groups(
    verification: VerificationSpec, target: TargetSpec, output_directory: OutputDirectory
) -> IntArray:
    """Return the verify job's group id of each of a target's images, shape [image_count].

    The images of one patient and near-duplicates have one id. It is negative for an image that `overlap: drop` removes.
    """
    with np.load(verification.get_result_path(output_directory)) as arrays:
        group_ids: IntArray = arrays[target.groups_key]
    return group_ids


@dataclass(frozen=True, eq=False)
class VerifyJob(Job):
    stage = "verify"

    spec: VerificationSpec

    @property
    def key(self) -> str:
        return self.spec.key

    @property
    def title(self) -> str:
        return "check the sites, backbones and algorithms"

    @property
    def resource_class(self) -> ResourceClass:
        return ResourceClass.CORES

    @property
    def dependencies(self) -> Sequence[Job]:
        return [*map(PrepareJob, (*experiment.source, *experiment.base_sites)) for experiment in self.spec.experiments]

    def get_output_path(self, output_directory: OutputDirectory) -> Path:
        return self.spec.get_result_path(output_directory)

    def run(self, context: JobContext) -> None:
        output_directory = context.output_directory
        target_groups: dict[str, IntArray] = {}
        for experiment in self.spec.experiments:
            target_groups |= self._check_targets(experiment, context)
            _check_source_splits(experiment.models, output_directory)
        models = {(model.label, model.backbone.weights_hash): model for model in self.spec.experiments[0].models}
        for model in models.values():
            self._check_backbone(model, output_directory)
        with open_atomic(self.get_output_path(output_directory)) as file:
            np.savez_compressed(file, allow_pickle=False, **target_groups)

    def _check_targets(self, experiment: ExperimentSpec, context: JobContext) -> dict[str, IntArray]:
        """Refuse overlap and impossible streams, and return the targets' group ids by `TargetSpec.groups_key`."""
        source, targets = (
            [load_image_set(spec, context.output_directory, context.thread_count) for spec in sites]
            for sites in (experiment.source, experiment.base_sites)
        )
        result = validate_sites(
            source,
            targets,
            experiment.checkpoint_images,
            overlap=experiment.overlap,
            patient_ids=experiment.patient_ids,
        )
        result.raise_for_errors()
        for note in result.notes:
            logger.info("%s", note)
        group_ids = {}
        for spec, images in zip(experiment.base_sites, targets, strict=True):
            group_ids[spec] = find_image_groups([images])
            group_ids[spec][result.dropped_indices[images.name]] = _DROPPED
            labels = spec.site.labels[group_ids[spec] != _DROPPED]
            for stream in self.spec.streams:
                stream.make_batch_indices(labels, np.zeros_like(labels), 0, len(labels))
        return {target.groups_key: group_ids[target.base] for target in experiment.targets}

    def _check_backbone(self, model: SourceModelSpec, output_directory: OutputDirectory) -> None:
        size, description = model.preprocessing.size, f"the backbone {model.label}"
        try:
            network = _build_network(model, output_directory)
            if not model.backbone.is_imported:
                model.training.validate_network(network)
            require_linear_head(network, torch.linspace(-1, 1, 3 * size**2).view(1, 3, size, size))
            source = SourceModel.from_classifier(Classifier(network, DeviceConfig(torch.device("cpu"))))
            for grid in self.spec.algorithm_grids:
                description = f"the algorithm {grid.label} on the backbone {model.label}"
                algorithm = algorithms[grid.algorithm]
                if algorithm.needs_backbone:  # the constructor refuses a backbone without the layers that it requires
                    with warnings.catch_warnings(action="ignore"):  # an untrained model has no source statistics
                        algorithm(source, algorithm.Settings(**grid.settings[grid.default]))
        except (InputError, RuntimeError, AssertionError, OSError) as error:
            raise InputError(f"{description} cannot be used (at {size} pixels): {error}") from error


def _check_source_splits(models: Sequence[SourceModelSpec], output_directory: OutputDirectory) -> None:
    """The models share their source and protocol, and so their groups."""
    load_groups = cache(lambda: find_source_groups(models[0], output_directory))
    for model in models:
        if model.backbone.is_imported and (weights_path := model.backbone.weights_path):
            make_imported_validation_mask(model, load_source_images(weights_path), output_directory)
        else:
            make_validation_mask(model, load_groups())


def _build_network(model: SourceModelSpec, output_directory: OutputDirectory) -> nn.Module:
    if (checkpoint_path := model.get_checkpoint_path(output_directory)).exists():  # it needs no pretrained weights
        return Checkpoint.load(checkpoint_path).build_model()
    if model.backbone.is_imported:
        return model.backbone.import_checkpoint(model.output_classes, model.preprocessing).build_model()
    return model.backbone.create_initial_model(model.classes, model.preprocessing)[0]
