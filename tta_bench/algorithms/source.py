from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, PredictionOrder, algorithms
from tta_bench.algorithms.parts.export import export_classifier
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("source")
class Unadapted(Adapter):
    """The source model, without adaptation."""

    display_name = "Source"
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.STATELESS
    needs_backbone = False

    def export_model(self) -> nn.Module:
        return export_classifier(self.source)

    def step(self, batch: Batch) -> Tensor:
        logits: Tensor = self.source.head(batch.features)
        return logits
