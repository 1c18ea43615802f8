import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, PredictionOrder, algorithms
from tta_bench.algorithms.parts.export import export_classifier, make_prototype_head
from tta_bench.algorithms.parts.gradient import (
    OPTIMIZER_STATE_KEYS,
    LearningRate,
    WeightDecay,
    create_adam,
    step_optimizer,
)
from tta_bench.algorithms.parts.losses import compute_softmax_entropy
from tta_bench.algorithms.parts.memory_bank import BANK_SIZES, BankSize, PrototypeClassifier
from tta_bench.algorithms.parts.trainable import AdaptableModel, Trains


@algorithms.register("unidg")
class UniDG(Adapter):
    """Minimise entropy with the features held near the source's, and classify as T3A does (Zhang et al., 2023).

    The memory bank is initialised from the source model's classifier. The public code initialises it after one update
    of that classifier.
    """

    class Settings(Adapter.Settings):
        lr: LearningRate = 1e-4
        weight_decay: WeightDecay = 1e-4
        margin_weight: float = Field(
            1, ge=0, description="Weight of the penalty on distance from the source features (λ)."
        )
        margin: float = Field(0.1, ge=0, description="Squared change of a feature that is not penalised (sigma).")
        bank_size: BankSize = 100

    display_name = "UniDG"
    backbone_passes = (2, 1)
    trains = Trains.EVERYTHING
    prediction_order = PredictionOrder.AFTER_UPDATE
    matches_official_code = True
    state_keys = OPTIMIZER_STATE_KEYS
    grid = {"lr": [1e-4, 1e-3], "margin_weight": [0.1, 1], "bank_size": BANK_SIZES}

    def start(self) -> None:
        settings = self.settings
        # The bank does not affect training, so settings that differ only in bank_size share one model.
        training_settings = settings.model_copy(update={"bank_size": None})
        self.model = self.share(training_settings, lambda: AdaptableModel(self.source, Trains.EVERYTHING))
        parameters = self.model.trainable_parameters.values()
        self.optimizer = self.share(self.model, lambda: create_adam(parameters, settings.lr, settings.weight_decay))
        self.bank = PrototypeClassifier(self.source.head, settings.bank_size)

    def export_model(self) -> nn.Module:
        return export_classifier(self.source, self.model, make_prototype_head(self.bank.classes.sums))

    def step(self, batch: Batch) -> Tensor:
        return self.bank.classify(*batch.once(self.model, lambda: self.train_on_batch(batch)))

    @torch.enable_grad()
    def train_on_batch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Take one gradient step, and return the features and logits from before it."""
        features = self.model.features(batch)
        logits = self.model.head(features)
        excess = ((features - batch.features).square() - self.settings.margin).relu()
        loss = compute_softmax_entropy(logits).mean() + self.settings.margin_weight * excess.mean()
        step_optimizer(self.optimizer, loss)
        return features.detach(), logits.detach()
