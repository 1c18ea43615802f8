import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tta_bench.algorithms import Batch, algorithms
from tta_bench.algorithms.parts.batch_norm import find_layers
from tta_bench.algorithms.parts.declarations import PredictionOrder
from tta_bench.algorithms.parts.export import export_classifier
from tta_bench.algorithms.parts.gradient import LearningRate
from tta_bench.algorithms.parts.losses import compute_kl_divergence, compute_softmax_entropy
from tta_bench.algorithms.parts.optimizer_choice import OptimizerChoiceAdapter
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("tipi")
class Tipi(OptimizerChoiceAdapter):
    """Make the predictions invariant to a small adversarial perturbation, and confident (Nguyen et al., 2023).

    The output comes from a new pass after the update, with running statistics that start at the source's. The defaults
    are the authors' configuration for ImageNet-C. They scale the learning rate with the batch size. Here `lr` is not
    scaled, and its default is their value for a batch of 32.
    """

    class Settings(OptimizerChoiceAdapter.Settings):
        lr: LearningRate = 1.25e-4
        epsilon: float = Field(2 / 255, ge=0, description="Largest perturbation of a normalised input value (ε).")
        entropy_weight: float = Field(1, ge=0, description="Weight of the entropy loss.")

    display_name = "TIPI"
    grid = {"lr": [1.25e-5, 1.25e-4, 1.25e-3], "entropy_weight": [0, 1]}
    trains = Trains.NORMS
    prediction_order = PredictionOrder.AFTER_UPDATE
    backbone_passes = (4, 3)
    matches_official_code = True

    def start(self) -> None:
        super().start()
        # The sign of a near-zero gradient depends on rounding, so use the memory format, and with it the kernels, of
        # the authors' code.
        self.model.to(memory_format=torch.contiguous_format)
        for layer in find_layers(self.model, _BatchNorm):
            layer.momentum = 0.1
            layer.register_forward_pre_hook(_use_running_statistics_for_one_value)

    def export_model(self) -> nn.Module:
        return export_classifier(self.source, self.model)

    def step(self, batch: Batch) -> Tensor:
        batch = self.source.make_batch(batch.images.contiguous())
        for _ in range(self.settings.steps):
            self.set_batch_norm_mode(use_batch_statistics=True, track_running_stats=True)
            with torch.enable_grad():
                self.update(batch, self.model(batch))
        self.set_batch_norm_mode(use_batch_statistics=False, track_running_stats=True)
        logits: Tensor = self.model(batch)
        return logits

    def update(self, batch: Batch, logits: Tensor) -> None:
        epsilon, log_targets = self.settings.epsilon, logits.detach().log_softmax(dim=1)

        def compute_divergence(perturbation: Tensor) -> Tensor:
            perturbed_logits = self.model(self.source.make_batch(batch.images + perturbation))
            return compute_kl_divergence(perturbed_logits.log_softmax(dim=1), log_targets).mean()

        self.set_batch_norm_mode(use_batch_statistics=True, track_running_stats=False)
        initial_perturbation = ((2 * self.sample_uniform(batch.images) - 1) * epsilon).requires_grad_()
        (gradient,) = torch.autograd.grad(compute_divergence(initial_perturbation), initial_perturbation)
        perturbation = (initial_perturbation.detach() + epsilon * gradient.sign()).clamp(-epsilon, epsilon)
        entropy = compute_softmax_entropy(logits).mean()
        self.step_optimizer(compute_divergence(perturbation) + self.settings.entropy_weight * entropy)

    def set_batch_norm_mode(self, use_batch_statistics: bool, track_running_stats: bool) -> None:
        for layer in find_layers(self.model, _BatchNorm):
            layer.training, layer.track_running_stats = use_batch_statistics, track_running_stats

    def sample_uniform(self, images: Tensor) -> Tensor:
        return torch.rand(images.shape).to(images.device, non_blocking=True)


def _use_running_statistics_for_one_value(layer: nn.Module, inputs: tuple[Tensor]) -> None:
    """One value per channel has no variance."""
    layer.training = layer.training and inputs[0].numel() > inputs[0].shape[1]
