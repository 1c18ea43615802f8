import math
import warnings
from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Batch, GradientAdapter, SourceData, algorithms
from tta_bench.algorithms.parts.export import export_classifier
from tta_bench.algorithms.parts.gradient import HEAD_GRID, ClassifierOnly, LearningRate, WeightDecay, create_sgd
from tta_bench.algorithms.parts.losses import (
    compute_masked_mean,
    compute_softmax_entropy,
    normalize_l2,
    update_masked_ema,
)
from tta_bench.algorithms.parts.trainable import Trains

FisherWeight = Annotated[
    float, Field(ge=0, description="Weight of the penalty on distance from the source weights (φ).")
]
SIMILARITIES = [0.2, 0.4, 0.6, 0.8, 0.95]


@algorithms.register("eata")
class Eata(GradientAdapter):
    """Minimise the entropy of reliable, non-redundant samples, regularised by Fisher weights (Niu et al., 2022).

    The published values of ε were chosen for 1,000 classes. With two or five classes they select no sample, so the grid
    and the default here are larger. The Fisher weights are computed from up to 2,000 of the source's validation images,
    in batches of 64. If there are no source images, the method warns and uses the target's first batch.
    """

    class Settings(GradientAdapter.Settings):
        lr: LearningRate = 2.5e-4
        entropy_limit: float = Field(0.4, ge=0, description="Highest entropy selected (E₀), in units of ln K.")
        similarity_limit: float = Field(0.8, ge=0, description="Highest cosine to the mean prediction (ε).")
        fisher_weight: FisherWeight = 2000

    display_name = "EATA"
    source_data = SourceData.OPTIONAL
    matches_official_code = True
    grid = {"lr": [2.5e-5, 2.5e-4, 2.5e-3], "steps": [1, 3], "similarity_limit": SIMILARITIES}
    trains = Trains.NORMS
    batch_statistics = True
    create_optimizer = staticmethod(create_sgd)
    state_keys = {"source_parameters": "anchors"}

    def start(self) -> None:
        super().start()
        self.mean_prediction: Tensor | None = None
        self.source_parameters = [parameter.detach().clone() for parameter in self.parameters]
        self.fisher: list[Tensor] = []

    def export_model(self) -> nn.Module:
        return export_classifier(self.source, self.model)

    def step(self, batch: Batch) -> Tensor:
        if self.settings.fisher_weight and not self.fisher:
            if self.source.examples is None:
                warnings.warn("EATA has no source images: its Fisher weights come from the first batch", stacklevel=1)
            examples = self.source.examples or (lambda: [batch])
            self.fisher = self.share(("fisher", self.stack_shape), lambda: self.estimate_fisher(examples()))
        return super().step(batch)

    @torch.enable_grad()
    def estimate_fisher(self, batches: Iterable[Batch]) -> list[Tensor]:
        """Return the diagonal Fisher information of each trained parameter, from pseudo-labels of `batches`."""
        squared_gradients = []
        for logits in map(self.model, batches):
            cross_entropy = -logits.log_softmax(dim=-1).max(dim=-1).values.mean(dim=-1)
            gradients = torch.autograd.grad(cross_entropy.sum(), self.parameters, materialize_grads=True)
            squared_gradients.append([gradient.square() for gradient in gradients])
        return [torch.stack(per_batch).mean(dim=0) for per_batch in zip(*squared_gradients, strict=True)]

    def loss(self, logits: Tensor) -> Tensor | None:
        entropies, probabilities = compute_softmax_entropy(logits), logits.detach().softmax(dim=-1)
        max_entropy = self.settings.entropy_limit * math.log(self.source.class_count)
        selection_mask = entropies < max_entropy
        if self.mean_prediction is not None:
            similarities = (normalize_l2(probabilities) * normalize_l2(self.mean_prediction).unsqueeze(-2)).sum(dim=-1)
            selection_mask &= ~(similarities >= self.settings.similarity_limit)  # NaN until the first selection
        if not self.select(selection_mask):
            return None
        batch_mean = compute_masked_mean(probabilities.mT, selection_mask.unsqueeze(-2)).squeeze(-1)
        has_selection = selection_mask.any(dim=-1, keepdim=True)
        self.mean_prediction = update_masked_ema(self.mean_prediction, batch_mean, has_selection)
        loss = compute_masked_mean((max_entropy - entropies.detach()).exp() * entropies, selection_mask)
        if self.fisher:
            displacement = self.flatten_parameters(self.parameters) - self.flatten_parameters(self.source_parameters)
            penalty = (self.flatten_parameters(self.fisher) * displacement.square()).sum(dim=-1, keepdim=True)
            loss = loss + self.settings.fisher_weight * penalty
        return loss


@algorithms.register("eata-clf")
class EataClassifier(ClassifierOnly, Eata):
    """EATA on the classifier alone. As in the FunOTTA paper's tables, the Fisher term is off unless you set it."""

    class Settings(Eata.Settings):
        lr: LearningRate = 1e-4
        weight_decay: WeightDecay = 1e-4
        fisher_weight: FisherWeight = 0

    display_name = "EATA†"
    matches_official_code = True
    grid = HEAD_GRID | {"similarity_limit": SIMILARITIES}
    stackable_settings = ("lr", "steps", "weight_decay", "entropy_limit", "similarity_limit")
