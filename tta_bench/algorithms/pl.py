from pydantic import Field
from torch import Tensor

from tta_bench.algorithms import GradientAdapter, algorithms
from tta_bench.algorithms.parts.gradient import HEAD_GRID, ClassifierOnly, WeightDecay
from tta_bench.algorithms.parts.losses import compute_masked_mean
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("pl")
class PseudoLabel(GradientAdapter):
    """Train on the model's own confident predictions (Lee, 2013).

    A batch without a confident prediction causes no update. The public code takes an optimizer step even then.
    """

    class Settings(GradientAdapter.Settings):
        weight_decay: WeightDecay = 1e-4
        threshold: float = Field(0.9, gt=0, lt=1, description="Minimum confidence of a pseudo-label (β).")

    display_name = "PL"
    grid = {"lr": [1e-7, 1e-6, 1e-5, 1e-4], "steps": [1, 3]}
    trains = Trains.EVERYTHING
    matches_official_code = True

    def loss(self, logits: Tensor) -> Tensor | None:
        loss, selection_mask = self.compute_pseudo_label_loss(logits)
        # A step with a zero gradient would still apply momentum and weight decay.
        return loss if self.select(selection_mask) else None

    def compute_pseudo_label_loss(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy of the confident samples against their predicted classes, and their mask."""
        log_confidences = logits.log_softmax(dim=-1).max(dim=-1).values
        selection_mask = log_confidences.detach().exp() > self.settings.threshold
        return -compute_masked_mean(log_confidences, selection_mask), selection_mask


@algorithms.register("pl-clf")
class PseudoLabelClassifier(ClassifierOnly, PseudoLabel):
    """PL on the classifier alone."""

    display_name = "PL†"
    grid = HEAD_GRID
    stackable_settings = ("lr", "steps", "weight_decay", "threshold")
    matches_official_code = True
