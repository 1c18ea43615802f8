import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, algorithms
from tta_bench.algorithms.parts.declarations import PredictionOrder
from tta_bench.algorithms.parts.export import export_rescaled_classifier
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("neo")
class Neo(Adapter):
    """Subtract the mean of all target features so far (Murphy et al., 2026).

    The mean is over images, so a short last batch has less weight. NEO was designed for vision transformers, whose
    source features have a mean near zero. That does not hold for a ResNet.
    """

    display_name = "NEO"
    needs_backbone = False
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.AFTER_UPDATE
    no_update_form = "source"
    matches_official_code = True
    state_keys = {"feature_sum": "total", "image_count": "seen"}

    def start(self) -> None:
        self.feature_sum = torch.zeros(self.source.head.in_features, dtype=torch.float64, device=self.source.device)
        self.image_count = 0

    def export_model(self) -> nn.Module:
        return export_rescaled_classifier(self.source, 1, -self.source.head.weight @ self.get_center())

    def step(self, batch: Batch) -> Tensor:
        logits: Tensor = self.source.head(batch.features - self.update_center(batch.features))
        return logits

    def update_center(self, features: Tensor) -> Tensor:
        """Add `features` [batch_size, feature_count] to the estimate, and return the center [feature_count]."""
        self.feature_sum += features.sum(dim=0)
        self.image_count += len(features)
        return self.get_center()

    def get_center(self) -> Tensor:
        return (self.feature_sum / max(self.image_count, 1)).float()


@algorithms.register("neo-continual")
class ContinualNeo(Neo):
    """NEO with an exponential moving average of the features, for a target that changes.

    As in the authors' code, the average starts at zero and has no bias correction.
    """

    class Settings(Neo.Settings):
        update_rate: float = Field(0.1, gt=0, le=1, description="Weight of each batch's mean feature (r).")

    display_name = "NEO (continual)"
    grid = {"update_rate": [0.01, 0.1, 0.5]}
    matches_official_code = True

    def start(self) -> None:
        self.center = torch.zeros(self.source.head.in_features, device=self.source.device)

    def update_center(self, features: Tensor) -> Tensor:
        self.center = self.center.lerp(features.mean(dim=0), self.settings.update_rate)
        return self.center

    def get_center(self) -> Tensor:
        return self.center
