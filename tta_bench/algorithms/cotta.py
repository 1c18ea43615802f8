from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Batch, algorithms
from tta_bench.algorithms.parts.augmentation import apply_cotta_transform, augment_images
from tta_bench.algorithms.parts.export import export_classifier
from tta_bench.algorithms.parts.gradient import LearningRate
from tta_bench.algorithms.parts.mean_teacher import (
    MeanTeacherAdapter,
    compute_cross_entropy,
    compute_symmetric_cross_entropy,
)
from tta_bench.algorithms.parts.optimizer_choice import Nesterov
from tta_bench.algorithms.parts.trainable import AdaptableModel, Trains
from tta_bench.core.errors import InputError

_LOSSES = {"cross_entropy": compute_cross_entropy, "symmetric_cross_entropy": compute_symmetric_cross_entropy}


@algorithms.register("cotta")
class Cotta(MeanTeacherAdapter):
    """Learn from a mean teacher, and restore random weights to the source's (Wang et al., 2022).

    The output is the teacher's logits. They are averaged over augmented copies of the batch when the mean confidence of
    the source weights, under batch statistics, is below `confidence_limit`.

    The defaults are the authors' configuration for ResNet-50 on ImageNet-C. That configuration's confidence limit, 0.1,
    suits 1,000 classes. With ten classes or fewer, the confidence is never below it, so the default limit here depends
    on the number of classes, as in the authors' other configurations. Their CIFAR configuration is `optimizer: adam`,
    `lr: 1e-3`, `loss: cross_entropy` and `restore: 0.01`. That loss has no gradient until a batch is augmented.
    """

    class Settings(MeanTeacherAdapter.Settings):
        lr: LearningRate = 1e-2
        nesterov: Nesterov = True
        loss: Literal["cross_entropy", "symmetric_cross_entropy"] = Field(
            "symmetric_cross_entropy", description="The student's loss: `cross_entropy` or `symmetric_cross_entropy`."
        )
        restore: float = Field(0.001, ge=0, le=1, description="Probability that a weight is restored at each step.")
        augmentations: int = Field(32, ge=1, description="Augmented copies of a low-confidence batch (N).")
        confidence_limit: float | None = Field(
            None,
            ge=0,
            le=1,
            description="Augment below this confidence. Null is 0.92 for K ≤ 10, 0.72 for K ≤ 100, and otherwise 0.1.",
        )

    display_name = "CoTTA"
    version = 2
    previous_defaults = {1: {"restore": 0.01}}
    grid = {"lr": [1e-3, 1e-2, 1e-1]}
    trains = Trains.EVERYTHING
    batch_statistics = True
    backbone_passes = (34, 1)
    matches_official_code = True
    state_keys = {"source_parameters": "origin"}

    def start(self) -> None:
        super().start()
        self.source_parameters = [parameter.detach().clone() for parameter in self.parameters]
        self.counts["augmented_batches"] = 0

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return {key: entry for key, entry in state.items() if key != "random"}

    def export_model(self) -> nn.Module:
        if self.confidence_limit > 0:
            raise InputError(
                f"it averages random augmentations of each batch whose confidence is below {self.confidence_limit}; "
                "with confidence_limit=0 it does not, and its teacher is exported"
            )
        return export_classifier(self.source, self.teacher)

    def step(self, batch: Batch) -> Tensor:
        for _ in range(self.settings.steps):
            teacher_logits = self.compute_teacher_logits(batch)
            with torch.enable_grad():
                self.step_optimizer(_LOSSES[self.settings.loss](teacher_logits, self.model(batch)).mean())
            for parameter, source_parameter in zip(self.parameters, self.source_parameters, strict=True):
                parameter.copy_(torch.where(self.sample_restore_mask(parameter), source_parameter, parameter))
        return teacher_logits

    def compute_teacher_logits(self, batch: Batch) -> Tensor:
        anchor = self.share("anchor", lambda: AdaptableModel(self.source, Trains.NOTHING, batch_statistics=True))
        confidence = batch.once("confidence", lambda: float(anchor(batch).softmax(dim=1).amax(dim=1).mean()))
        if confidence >= self.confidence_limit:
            logits: Tensor = self.teacher(batch)
            return logits
        self.counts["augmented_batches"] += 1
        views = (self.source.make_batch(self.augment(batch.images)) for _ in range(self.settings.augmentations))
        return torch.stack([self.teacher(view) for view in views]).mean(dim=0)

    @property
    def confidence_limit(self) -> float:
        if self.settings.confidence_limit is not None:
            return float(self.settings.confidence_limit)
        if self.source.class_count <= 10:
            return 0.92
        return 0.72 if self.source.class_count <= 100 else 0.1

    def augment(self, images: Tensor) -> Tensor:
        return augment_images(images, apply_cotta_transform, self.source)

    def sample_restore_mask(self, parameter: Tensor) -> Tensor:
        mask: Tensor = torch.rand(parameter.shape) < self.settings.restore
        return mask.to(parameter.device, non_blocking=True)
