from torch import Tensor

from tta_bench.algorithms import GradientAdapter, algorithms
from tta_bench.algorithms.parts.gradient import HEAD_GRID, ClassifierOnly, LearningRate, WeightDecay
from tta_bench.algorithms.parts.losses import compute_softmax_entropy
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("tent")
class Tent(GradientAdapter):
    """Minimise the entropy of the predictions (Wang et al., 2021).

    On a backbone without BatchNorm, the LayerNorm or GroupNorm layers are trained. If a BatchNorm layer receives only
    one value for each channel, it uses the source's statistics for that pass.
    """

    class Settings(GradientAdapter.Settings):
        lr: LearningRate = 1e-3

    display_name = "TENT"
    matches_official_code = True
    grid = {"lr": [1e-4, 1e-3, 1e-2], "steps": [1, 3]}
    trains = Trains.NORMS
    batch_statistics = True

    def loss(self, logits: Tensor) -> Tensor:
        return compute_softmax_entropy(logits).mean(dim=-1)


@algorithms.register("tent-clf")
class TentClassifier(ClassifierOnly, Tent):
    """TENT on the classifier alone."""

    class Settings(Tent.Settings):
        lr: LearningRate = 1e-4
        weight_decay: WeightDecay = 1e-4

    display_name = "TENT†"
    matches_official_code = True
    grid = HEAD_GRID
    stackable_settings = ("lr", "steps", "weight_decay")
