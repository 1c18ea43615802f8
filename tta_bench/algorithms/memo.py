import torch
from pydantic import Field
from torch import Tensor

from tta_bench.algorithms import Batch, algorithms
from tta_bench.algorithms.parts.augmentation import apply_augmix, augment_images
from tta_bench.algorithms.parts.batch_norm import SourcePriorBatchNorm, wrap_batch_norm_layers
from tta_bench.algorithms.parts.declarations import PredictionOrder
from tta_bench.algorithms.parts.gradient import LearningRate
from tta_bench.algorithms.parts.losses import compute_softmax_entropy
from tta_bench.algorithms.parts.optimizer_choice import Momentum, OptimizerChoiceAdapter
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("memo")
class Memo(OptimizerChoiceAdapter):
    """For each image alone, minimise the entropy of its mean prediction over augmentations (Zhang et al., 2022).

    Each image starts from the source weights, and is predicted after its own update. This is the authors' ImageNet
    program, with torchvision's AugMix. It is by far the slowest method here; `target_images` limits a sweep's cost.
    """

    class Settings(OptimizerChoiceAdapter.Settings):
        lr: LearningRate = 2.5e-4
        momentum: Momentum = 0
        augmentations: int = Field(64, ge=1, description="Augmented copies of each image (N).")
        prior_strength: float = Field(16, ge=0, description="Weight of the source's BatchNorm statistics, in passes.")

    display_name = "MEMO"
    grid = {"lr": [2.5e-5, 2.5e-4, 2.5e-3]}
    trains = Trains.EVERYTHING
    prediction_order = PredictionOrder.STATELESS
    backbone_passes = (65, 64)
    matches_official_code = True
    export_limitation = "it trains on each image alone, and then returns to the source weights"

    def start(self) -> None:
        super().start()
        source_weight = self.settings.prior_strength / (self.settings.prior_strength + 1)
        wrap_batch_norm_layers(self.model, lambda layer: SourcePriorBatchNorm(layer, source_weight))

    def step(self, batch: Batch) -> Tensor:
        # AugMix draws its weights on the image's device, and only the CPU's draws are equal on every machine.
        return torch.cat([self.predict_image(image) for image in batch.images.cpu().split(1)])

    def predict_image(self, image: Tensor) -> Tensor:
        """Adapt on `image` [1, channels, height, width], return its logits [1, class_count], and undo the update."""
        source_parameters = self.share("source parameters", lambda: [each.clone() for each in self.parameters])
        for _ in range(self.settings.steps):
            views = torch.cat([self.augment(image) for _ in range(self.settings.augmentations)])
            with torch.enable_grad():
                log_probabilities = self.compute_logits(views).log_softmax(dim=1)
                self.step_optimizer(compute_softmax_entropy(log_probabilities.logsumexp(dim=0)))
        logits = self.compute_logits(image)
        torch._foreach_copy_(list(self.parameters), source_parameters)
        self.optimizer.state.clear()
        return logits

    def compute_logits(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(self.source.make_batch(images.to(self.source.device, non_blocking=True)))
        return logits

    def augment(self, images: Tensor) -> Tensor:
        return augment_images(images, apply_augmix, self.source)
