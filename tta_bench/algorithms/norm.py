from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, algorithms
from tta_bench.algorithms.parts.batch_norm import SourcePriorBatchNorm, wrap_batch_norm_layers
from tta_bench.algorithms.parts.declarations import PredictionOrder
from tta_bench.algorithms.parts.export import export_classifier
from tta_bench.algorithms.parts.trainable import AdaptableModel, Trains


@algorithms.register("norm")
class Norm(Adapter):
    """Normalise each batch with its own BatchNorm statistics, and train nothing (Nado et al., 2020)."""

    display_name = "Norm"
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.STATELESS
    needs_batch_norm = True
    no_update_form = "source"
    backbone_passes = (1, 0)
    matches_official_code = True

    def start(self) -> None:
        self.model = AdaptableModel(self.source, Trains.NOTHING, batch_statistics=True)

    def export_model(self) -> nn.Module:
        return export_classifier(self.source, self.model)

    def step(self, batch: Batch) -> Tensor:
        logits: Tensor = self.model(batch)
        return logits


@algorithms.register("norm-prior")
class SourcePriorNorm(Norm):
    """Normalise each batch with a mixture of the source's BatchNorm statistics and its own (Schneider et al., 2020).

    The authors' code has no default for `source_weight`; 0.9 is the default in ROID's repository. The batch's variance
    is the unbiased one, so a weight of 0 is close to `norm` but not equal to it.
    """

    class Settings(Norm.Settings):
        source_weight: float = Field(0.9, ge=0, le=1, description="Weight of the source's mean and variance.")

    display_name = "Norm (source prior)"
    grid = {"source_weight": [0.25, 0.5, 0.75, 0.9]}
    matches_official_code = True

    def start(self) -> None:
        self.model = AdaptableModel(self.source, Trains.NOTHING)
        wrap_batch_norm_layers(self.model, lambda layer: SourcePriorBatchNorm(layer, self.settings.source_weight))
