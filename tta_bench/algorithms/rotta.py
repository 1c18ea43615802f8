import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tta_bench.algorithms import Batch, algorithms
from tta_bench.algorithms.parts.augmentation import apply_cotta_transform, augment_images
from tta_bench.algorithms.parts.batch_norm import (
    BatchNormWrapper,
    compute_batch_moments,
    find_layers,
    wrap_batch_norm_layers,
)
from tta_bench.algorithms.parts.class_balanced_memory import ClassBalancedMemory
from tta_bench.algorithms.parts.export import export_classifier, freeze_running_moments
from tta_bench.algorithms.parts.gradient import LearningRate
from tta_bench.algorithms.parts.losses import compute_soft_cross_entropy
from tta_bench.algorithms.parts.mean_teacher import MeanTeacherAdapter, compute_cross_entropy
from tta_bench.algorithms.parts.optimizer_choice import OptimizerName
from tta_bench.algorithms.parts.trainable import Trains


class RobustBatchNorm(BatchNormWrapper):
    """Normalizes with the running moments, after moving them towards the batch's if `is_updating`."""

    def __init__(self, layer: _BatchNorm, update_rate: float) -> None:
        super().__init__(layer)
        self.update_rate, self.is_updating = update_rate, False

    def compute_moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_updating:
            return self.running_mean, self.running_var
        batch_mean, batch_variance = compute_batch_moments(inputs)
        mean = self.running_mean.lerp(batch_mean, self.update_rate)
        variance = self.running_var.lerp(batch_variance, self.update_rate)
        self.running_mean, self.running_var = mean.detach(), variance.detach()
        return mean, variance


@algorithms.register("rotta")
class Rotta(MeanTeacherAdapter):
    """Learn from a mean teacher on a class-balanced memory of images, with running statistics (Yuan et al., 2023).

    The output is the teacher's logits. Until `update_interval` images have arrived, it is the source model's. A saved
    state contains the images in the memory, so it needs the same protection as those images.
    """

    class Settings(MeanTeacherAdapter.Settings):
        lr: LearningRate = 1e-3
        optimizer: OptimizerName = "adam"
        memory_size: int = Field(64, ge=1, description="Images that the memory holds (C).")
        update_interval: int = Field(64, ge=1, description="Images between two updates.")
        bn_momentum: float = Field(0.05, ge=0, le=1, description="Weight of the memory's statistics at each update.")
        age_weight: float = Field(1, ge=0, description="Weight of an entry's age in its eviction score.")
        entropy_weight: float = Field(1, ge=0, description="Weight of an entry's entropy in its eviction score.")

    display_name = "RoTTA"
    grid = {"lr": [1e-4, 1e-3, 1e-2], "bn_momentum": [0.05, 0.2]}
    trains = Trains.NORMS
    backbone_passes = (3, 1)
    matches_official_code = True

    def start(self) -> None:
        super().start()
        settings = self.settings
        for network in (self.model, self.teacher):
            wrap_batch_norm_layers(network, lambda layer: RobustBatchNorm(layer, settings.bn_momentum))
        self.memory = ClassBalancedMemory(
            settings.memory_size, self.source.class_count, settings.age_weight, settings.entropy_weight
        )

    def export_model(self) -> nn.Module:
        return freeze_running_moments(export_classifier(self.source, self.teacher))

    def step(self, batch: Batch) -> Tensor:
        logits: Tensor = self.teacher(batch)
        probabilities = logits.softmax(dim=1)
        entropies = compute_soft_cross_entropy(probabilities, (probabilities + 1e-6).log())
        for image, label, entropy in zip(batch.images, logits.argmax(dim=1).tolist(), entropies.tolist(), strict=True):
            self.memory.add(image, label, entropy)
            if self.memory.seen_count % self.settings.update_interval == 0:
                self.train_on_memory()
        return logits

    def train_on_memory(self) -> None:
        images, ages = self.memory.stack_entries()
        self.set_statistics_updating(True)
        for _ in range(self.settings.steps):
            teacher_logits = self.teacher(self.source.make_batch(images))
            with torch.enable_grad():
                logits = self.model(self.source.make_batch(self.augment(images)))
                self.step_optimizer(((-ages).sigmoid() * compute_cross_entropy(teacher_logits, logits)).mean())
        self.set_statistics_updating(False)

    def set_statistics_updating(self, is_updating: bool) -> None:
        for layer in find_layers(self.model, RobustBatchNorm) + find_layers(self.teacher, RobustBatchNorm):
            layer.is_updating = is_updating

    def augment(self, images: Tensor) -> Tensor:
        return augment_images(images, apply_cotta_transform, self.source)
