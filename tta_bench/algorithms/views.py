import torch
from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, PredictionOrder, algorithms
from tta_bench.algorithms.parts.export import ViewAverage, export_classifier
from tta_bench.algorithms.parts.trainable import Trains
from tta_bench.models.transforms import PLAIN_VIEW


@algorithms.register("views")
class Views(Adapter):
    """The source model's logits, averaged over the image, its two flips and its transpose.

    It adapts nothing: it is the control that separates the effect of augmentation from that of adaptation.
    """

    display_name = "Views"
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.STATELESS
    needs_backbone = False
    views = (PLAIN_VIEW, "mirrored", "upside-down", "transposed")

    def export_model(self) -> nn.Module:
        return ViewAverage(export_classifier(self.source), self.views)

    def step(self, batch: Batch) -> Tensor:
        logits: Tensor = self.source.head(torch.stack([batch.view(name) for name in self.views]).mean(dim=0))
        return logits
