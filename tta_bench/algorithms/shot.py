from pydantic import Field
from torch import Tensor

from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.gradient import HEAD_GRID, ClassifierOnly
from tta_bench.algorithms.parts.losses import compute_softmax_entropy
from tta_bench.algorithms.parts.trainable import Trains
from tta_bench.algorithms.pl import PseudoLabel


@algorithms.register("shot")
class Shot(PseudoLabel):
    """Minimise each prediction's entropy and maximise the batch mean's, plus pseudo-labels (Liang et al., 2020).

    This is the online form of T3A's benchmark. The paper's SHOT is offline and labels by class centroids.
    """

    class Settings(PseudoLabel.Settings):
        pseudo_label_weight: float = Field(0.1, ge=0, description="Weight of the pseudo-label loss (κ).")

    display_name = "SHOT"
    trains = Trains.BACKBONE
    matches_official_code = True

    def loss(self, logits: Tensor) -> Tensor:
        entropy = compute_softmax_entropy(logits).mean(dim=-1, keepdim=True)
        mean_prediction = logits.softmax(dim=-1).mean(dim=-2)
        diversity_loss = (mean_prediction * (mean_prediction + 1e-5).log()).sum(dim=-1, keepdim=True)
        pseudo_label_loss, selection_mask = self.compute_pseudo_label_loss(logits)
        self.add_count("selected", selection_mask)
        loss: Tensor = entropy + diversity_loss + self.settings.pseudo_label_weight * pseudo_label_loss
        return loss


@algorithms.register("shot-clf")
class ShotClassifier(ClassifierOnly, Shot):
    """SHOT on the classifier alone, which is the part that SHOT freezes."""

    display_name = "SHOT†"
    grid = HEAD_GRID
    stackable_settings = ("lr", "steps", "weight_decay", "threshold", "pseudo_label_weight")
    matches_official_code = True
