from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Batch, algorithms
from tta_bench.algorithms.parts.augmentation import apply_roid_transform, augment_images
from tta_bench.algorithms.parts.export import LogitTransform
from tta_bench.algorithms.parts.gradient import LearningRate
from tta_bench.algorithms.parts.losses import (
    compute_soft_cross_entropy,
    compute_softmax_entropy,
    normalize_l2,
    update_ema,
)
from tta_bench.algorithms.parts.mean_teacher import average_parameters, compute_symmetric_cross_entropy
from tta_bench.algorithms.parts.optimizer_choice import Nesterov, OptimizerChoiceAdapter
from tta_bench.algorithms.parts.state import INITIAL_VALUE
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("roid")
class Roid(OptimizerChoiceAdapter):
    """Self-train on certain and diverse samples, stay near the source, and correct the prior (Marsden et al., 2024).

    The defaults are the authors' configuration for ImageNet-C. As in their code, the class prior multiplies the logits,
    not the probabilities. That divides the logits by about K and flattens the probabilities, so set `correct_prior:
    false` to study calibration. The loss is divided by the largest batch size seen so far, and not by a configured
    batch size as in the authors' code.
    """

    class Settings(OptimizerChoiceAdapter.Settings):
        lr: LearningRate = 2.5e-4
        nesterov: Nesterov = True
        source_momentum: float = Field(0.99, ge=0, le=1, description="Momentum of the average with the source weights.")
        temperature: float = Field(1 / 3, gt=0, description="Temperature of the sample weights (τ).")
        probability_momentum: float = Field(0.9, ge=0, le=1, description="Momentum of the mean prediction (β).")
        consistency_loss: bool = Field(True, description="Whether to add the loss on augmented images.")
        correct_prior: bool = Field(
            True, description="Whether to scale the logits by the batch's smoothed class prior."
        )

    display_name = "ROID"
    version = 2
    grid = {"lr": [2.5e-5, 2.5e-4, 2.5e-3]}
    trains = Trains.NORMS
    batch_statistics = True
    backbone_passes = (2, 2)
    matches_official_code = True
    state_keys = {"source_parameters": "origin", "mean_prediction": "tendency"}

    def start(self) -> None:
        super().start()
        class_count = self.source.class_count
        self.source_parameters = [parameter.detach().clone() for parameter in self.parameters]
        self.mean_prediction = torch.full((class_count,), 1 / class_count, device=self.source.device)
        self.max_batch_size = 0

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return {key: entry for key, entry in state.items() if key != "random"} | {"max_batch_size": INITIAL_VALUE}

    def export_model(self) -> nn.Module:
        model = super().export_model()
        return LogitTransform(model, _correct_prior) if self.settings.correct_prior else model

    def step(self, batch: Batch) -> Tensor:
        logits = super().step(batch).detach()
        return _correct_prior(logits) if self.settings.correct_prior else logits

    def update(self, batch: Batch, logits: Tensor) -> None:
        self.max_batch_size = max(self.max_batch_size, len(logits))
        weights, selection_mask = self.compute_sample_weights(logits.detach())
        if not self.select(selection_mask):
            return
        indices = selection_mask.nonzero().squeeze(1)  # indexing by the mask would synchronize a GPU each time
        selected_logits = logits[indices]
        clipped = selected_logits.softmax(dim=1).clamp(max=0.99)
        losses = compute_soft_cross_entropy(clipped, (clipped / (1 - clipped) + 1e-5).log())  # soft likelihood ratio
        if self.settings.consistency_loss:
            augmented_logits = self.model(self.source.make_batch(self.augment(batch.images[indices])))
            losses = losses + compute_symmetric_cross_entropy(selected_logits, augmented_logits)
        self.step_optimizer((weights[indices] * losses).sum() / self.max_batch_size)
        self.ensemble_weights()

    def compute_sample_weights(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sample weights and the mask of samples with at least average diversity, both [batch_size]."""
        probabilities = logits.softmax(dim=1)
        diversity = _scale_min_max(1 - normalize_l2(probabilities) @ normalize_l2(self.mean_prediction))
        certainty = _scale_min_max(-compute_softmax_entropy(logits))
        momentum = self.settings.probability_momentum
        self.mean_prediction = update_ema(self.mean_prediction, probabilities.mean(dim=0), momentum)
        return (diversity * certainty / self.settings.temperature).exp(), diversity >= diversity.mean()

    def ensemble_weights(self) -> None:
        average_parameters(self.parameters, self.source_parameters, self.settings.source_momentum)

    def augment(self, images: Tensor) -> Tensor:
        return augment_images(images, apply_roid_transform, self.source)


def _correct_prior(logits: Tensor) -> Tensor:
    """Scale `logits` [batch_size, class_count] by the batch's smoothed class prior."""
    batch_size, class_count = logits.shape
    prior = logits.softmax(dim=1).mean(dim=0)
    smoothing = max(1 / batch_size, 1 / class_count) / prior.max()
    return logits * (prior + smoothing) / (1 + class_count * smoothing)


def _scale_min_max(values: Tensor) -> Tensor:
    """Map `values` linearly to [0, 1], or to 0 if they are all equal."""
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
