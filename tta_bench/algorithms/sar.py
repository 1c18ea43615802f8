import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from tta_bench.algorithms import Batch, GradientAdapter, algorithms
from tta_bench.algorithms.parts.gradient import HEAD_GRID, ClassifierOnly, LearningRate, WeightDecay, create_sgd
from tta_bench.algorithms.parts.losses import compute_masked_mean, compute_softmax_entropy, update_masked_ema
from tta_bench.algorithms.parts.trainable import Trains

RecoveryLimit = Annotated[float, Field(ge=0, description="Reset to the source model below this mean entropy (e₀).")]


@algorithms.register("sar")
class Sar(GradientAdapter):
    """Sharpness-aware entropy minimisation on reliable samples, with recovery from collapse (Niu et al., 2023).

    A recovery also clears the momentum and the mean entropy, which the public code does not. With two classes, a
    recovery can occur on every batch. Each record counts the recoveries.
    """

    class Settings(GradientAdapter.Settings):
        lr: LearningRate = 2.5e-4
        entropy_limit: float = Field(0.4, ge=0, description="Highest entropy selected (E₀), in units of ln K.")
        radius: float = Field(0.05, ge=0, description="Norm of the sharpness-aware perturbation (rho).")
        recovery_limit: RecoveryLimit = 0.2

    display_name = "SAR"
    backbone_passes = (2, 2)
    matches_official_code = True
    grid = {"lr": [2.5e-5, 2.5e-4, 2.5e-3], "steps": [1, 3], "recovery_limit": [0.1, 0.2]}
    trains = Trains.EARLY_NORMS
    batch_statistics = True
    create_optimizer = staticmethod(create_sgd)
    state_keys = {"source_parameters": "origin"}

    def start(self) -> None:
        super().start()
        self.source_parameters = [parameter.detach().clone() for parameter in self.parameters]
        self.mean_entropy: Tensor | None = None
        self.counts.update(selected=0, recoveries=0)

    def update(self, batch: Batch, logits: Tensor) -> None:
        max_entropy = self.settings.entropy_limit * math.log(self.source.class_count)
        entropies = compute_softmax_entropy(logits)
        selection_mask = entropies < max_entropy
        if not selection_mask.any():
            return
        loss = compute_masked_mean(entropies, selection_mask)
        gradient = self.flatten_parameters(torch.autograd.grad(loss.sum(), self.parameters, materialize_grads=True))
        scale = self.settings.radius / (gradient.norm(dim=-1, keepdim=True) + 1e-12)
        current_values = self.copy_parameters()
        self.load_parameters(current_values + scale * gradient)
        entropies = compute_softmax_entropy(self.model(batch))
        selection_mask = selection_mask & (entropies < max_entropy)
        if not self.select(selection_mask):
            self.load_parameters(current_values)
            return
        loss = compute_masked_mean(entropies, selection_mask)
        loss.sum().backward()
        # SAM: apply the gradient computed at the perturbed parameters to the unperturbed parameters.
        self.load_parameters(current_values)
        self.optimizer.step()
        self.optimizer.zero_grad()
        is_updated = selection_mask.any(dim=-1, keepdim=True)
        self.add_count("updates", is_updated)
        mean_entropy = update_masked_ema(self.mean_entropy, loss.detach(), is_updated)
        is_collapsed = mean_entropy < self.settings.recovery_limit
        self.mean_entropy = mean_entropy.masked_fill(is_collapsed, torch.nan)
        if is_collapsed.any():
            self.reset_to_source(is_collapsed)

    def reset_to_source(self, is_reset: Tensor) -> None:
        source_values = self.flatten_parameters(self.source_parameters)
        self.load_parameters(torch.where(is_reset, source_values, self.copy_parameters()))
        self.reset_optimizer(is_reset)
        self.add_count("recoveries", is_reset)

    def copy_parameters(self) -> Tensor:
        return self.flatten_parameters(parameter.detach() for parameter in self.parameters)

    def load_parameters(self, values: Tensor) -> None:
        """Set `parameters` to `values`, which has the layout of `flatten_parameters`."""
        sizes = [parameter.numel() // math.prod(self.stack_shape) for parameter in self.parameters]
        targets = [parameter.detach() for parameter in self.parameters]
        torch._foreach_copy_(targets, list(map(Tensor.view_as, values.split(sizes, dim=-1), targets, strict=True)))


@algorithms.register("sar-clf")
class SarClassifier(ClassifierOnly, Sar):
    """SAR on the classifier alone."""

    class Settings(Sar.Settings):
        lr: LearningRate = 1e-4
        weight_decay: WeightDecay = 1e-4
        recovery_limit: RecoveryLimit = 0.1

    display_name = "SAR†"
    backbone_passes = (1, 0)
    matches_official_code = True
    grid = HEAD_GRID | {"recovery_limit": [0.1, 0.2]}
    stackable_settings = ("lr", "steps", "weight_decay", "entropy_limit", "radius", "recovery_limit")
