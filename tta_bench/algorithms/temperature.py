import logging

from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, SourceModel, algorithms
from tta_bench.algorithms.parts.calibration import fit_temperature_and_bias
from tta_bench.algorithms.parts.declarations import PredictionOrder, SourceData
from tta_bench.algorithms.parts.export import export_rescaled_classifier
from tta_bench.algorithms.parts.trainable import Trains

logger = logging.getLogger(__name__)

_SCALE_KEY = "temperature.scale"


@algorithms.register("temperature")
class TemperatureScaling(Adapter):
    """The source model, with one temperature fitted on its validation images (Guo et al., 2017).

    It adapts nothing and keeps every predicted class: it is the control that tells adaptation from calibration. A model
    without source statistics keeps a temperature of 1, with a warning.
    """

    display_name = "Temperature"
    needs_backbone = False
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.STATELESS
    source_data = SourceData.OPTIONAL

    @classmethod
    def summarise(cls, source: SourceModel, labels: Tensor) -> dict[str, Tensor]:
        scale, _ = fit_temperature_and_bias(source.compute_example_logits(), labels, fit_bias=False)
        return {_SCALE_KEY: scale}

    def start(self) -> None:
        if _SCALE_KEY not in self.source.statistics:
            logger.warning("temperature has no source statistics, so it equals the source model")

    def export_model(self) -> nn.Module:
        return export_rescaled_classifier(self.source, self.source.statistics.get(_SCALE_KEY, 1), 0)

    def step(self, batch: Batch) -> Tensor:
        logits: Tensor = self.source.statistics.get(_SCALE_KEY, 1) * self.source.head(batch.features)
        return logits
