import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.batch_norm import BatchNormWrapper, compute_batch_moments, wrap_batch_norm_layers
from tta_bench.algorithms.parts.export import freeze_running_moments
from tta_bench.algorithms.parts.gradient import LearningRate
from tta_bench.algorithms.parts.losses import compute_masked_mean, compute_softmax_entropy, update_ema
from tta_bench.algorithms.parts.optimizer_choice import OptimizerChoiceAdapter
from tta_bench.algorithms.parts.trainable import Trains


class BatchRenorm(BatchNormWrapper):
    """Batch renormalization: the values follow the running moments, and the gradient follows the batch's."""

    is_initialized: Tensor

    def __init__(self, layer: _BatchNorm, momentum: float) -> None:
        super().__init__(layer)
        self.momentum = momentum
        self.register_buffer("is_initialized", self.running_mean.new_zeros((), dtype=torch.bool))

    def compute_moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = compute_batch_moments(inputs)
        std = (variance + self.layer.eps).sqrt()
        with torch.no_grad():
            running_mean = torch.where(self.is_initialized, self.running_mean, mean)
            running_std = torch.where(self.is_initialized, (self.running_var + self.layer.eps).sqrt(), std)
            scale, shift = std / running_std, (mean - running_mean) / running_std
            self.running_mean = mean.lerp(running_mean, self.momentum)
            self.running_var = std.lerp(running_std, self.momentum).square() - self.layer.eps
            self.is_initialized = torch.ones_like(self.is_initialized)
        # These moments normalize x to (x - mean) / std * scale + shift.
        return mean - shift * std / scale, (std / scale).square() - self.layer.eps


@algorithms.register("delta")
class Delta(OptimizerChoiceAdapter):
    """Minimise a class-balanced entropy under batch renormalisation (Zhao et al., 2023).

    The running statistics are initialised from the first batch, and not from the source model. On a backbone without
    BatchNorm, only the class balancing remains. The authors' pseudo-label loss is not included.
    """

    class Settings(OptimizerChoiceAdapter.Settings):
        lr: LearningRate = 2.5e-4
        statistics_momentum: float = Field(0.95, ge=0, le=1, description="Momentum of the running statistics.")
        class_frequency_momentum: float = Field(0.95, ge=0, le=1, description="Momentum of the class frequencies (λ).")
        entropy_weighting: bool = Field(False, description="Whether to select and weight samples by their entropy.")

    display_name = "DELTA"
    grid = {"lr": [2.5e-5, 2.5e-4, 2.5e-3], "entropy_weighting": [False, True]}
    trains = Trains.NORMS
    matches_official_code = True

    def start(self) -> None:
        super().start()
        wrap_batch_norm_layers(self.model, lambda layer: BatchRenorm(layer, self.settings.statistics_momentum))
        class_count = self.source.class_count
        self.class_frequencies = torch.full((class_count,), 1 / class_count, device=self.source.device)

    def export_model(self) -> nn.Module:
        return freeze_running_moments(super().export_model())

    def loss(self, logits: Tensor) -> Tensor | None:
        class_weights = 1 / self.class_frequencies[logits.argmax(dim=1)].clamp(min=1e-12)
        mean_prediction = logits.detach().softmax(dim=1).mean(dim=0)
        momentum = self.settings.class_frequency_momentum
        self.class_frequencies = update_ema(self.class_frequencies, mean_prediction, momentum)
        entropies = compute_softmax_entropy(logits)
        losses: Tensor = class_weights / class_weights.mean() * entropies
        if not self.settings.entropy_weighting:
            return losses.mean()
        entropy_weights = (math.log(self.source.class_count) / 2 - entropies.detach()).exp()
        selection_mask = entropy_weights > 1
        return compute_masked_mean(entropy_weights * losses, selection_mask) if self.select(selection_mask) else None
