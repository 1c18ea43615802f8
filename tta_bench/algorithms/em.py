import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, PredictionOrder, SourceData, SourceModel, algorithms
from tta_bench.algorithms.parts.calibration import fit_temperature_and_bias
from tta_bench.algorithms.parts.export import export_rescaled_classifier
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("em")
class PriorCorrection(Adapter):
    """Estimate the target's class prior by EM, and reweight calibrated outputs by it (Saerens et al., 2002).

    The original method needs the whole target at once. Here, EM continues on the latest images after each batch. It
    also counts a few pseudo-images with the source's prior, so that the first batches cannot drive a class's share to
    zero. The calibration is bias-corrected temperature scaling on the source's validation images (Alexandari et al.,
    2020). A model that was saved without a calibration is assumed to be calibrated for a uniform prior.
    """

    class Settings(Adapter.Settings):
        window: int = Field(4096, ge=1, description="Latest images from which the prior is estimated.")
        pseudo_images: float = Field(10, gt=0, description="Weight of the source's class prior in the estimate.")
        rounds: int = Field(10, ge=1, description="EM rounds after each batch.")

    display_name = "EM"
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.AFTER_UPDATE
    source_data = SourceData.OPTIONAL
    needs_backbone = False

    @classmethod
    def summarise(cls, source: SourceModel, labels: Tensor) -> dict[str, Tensor]:
        logits = source.compute_example_logits()
        scale, biases = fit_temperature_and_bias(logits, labels)
        return {
            "em.scale": scale,
            "em.biases": biases,
            "em.prior": (scale * logits + biases).softmax(dim=1).mean(dim=0),
        }

    def start(self) -> None:
        class_count = self.source.class_count
        uniform_prior = torch.full((class_count,), 1 / class_count, device=self.source.device)
        self.prior = self.source_prior = self.source.statistics.get("em.prior", uniform_prior)
        self.likelihoods = uniform_prior.new_zeros(0, class_count)

    def export_model(self) -> nn.Module:
        offset = self.source.statistics.get("em.biases", 0) + (self.prior / self.source_prior).log()
        return export_rescaled_classifier(self.source, self.source.statistics.get("em.scale", 1), offset)

    def step(self, batch: Batch) -> Tensor:
        statistics, settings = self.source.statistics, self.settings
        logits = self.source.head(batch.features)
        calibrated = statistics.get("em.scale", 1) * logits + statistics.get("em.biases", 0)
        log_likelihoods: Tensor = calibrated - self.source_prior.log()
        self.likelihoods = torch.cat([self.likelihoods, log_likelihoods.softmax(dim=1)])[-settings.window :]
        for _ in range(settings.rounds):
            joint = self.likelihoods * self.prior
            counts = (joint / joint.sum(dim=1, keepdim=True)).sum(dim=0) + settings.pseudo_images * self.source_prior
            self.prior = counts / counts.sum()
        return log_likelihoods + self.prior.log()
