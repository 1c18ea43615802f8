import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from tta_bench.algorithms import Batch, algorithms
from tta_bench.algorithms.parts.export import export_classifier
from tta_bench.algorithms.parts.losses import compute_kl_divergence, compute_softmax_entropy, normalize_l2
from tta_bench.algorithms.parts.memory_bank import BankSize, select_lowest_per_group
from tta_bench.algorithms.parts.optimizer_choice import OptimizerChoiceAdapter, OptimizerName
from tta_bench.algorithms.parts.trainable import Trains

_NEIGHBOR_COUNT = 3


@algorithms.register("tsd")
class Tsd(OptimizerChoiceAdapter):
    """Distil the model's predictions into a prototype classifier built from a memory bank (Wang et al., 2023).

    Four details of the authors' code look unintended, and all four are kept, so that this is the released method:
    similarities use the L1 norm, the distillation target is a softmax of probabilities, the clustering loss subtracts
    probabilities from logits, and its sign rewards a larger difference. Their default leaves the clustering loss off,
    so the classifier gets no gradient.
    """

    class Settings(OptimizerChoiceAdapter.Settings):
        optimizer: OptimizerName = "adam"
        bank_size: BankSize = 100
        clustering_weight: float = Field(0, ge=0, description="Weight of the clustering loss.")

    display_name = "TSD"
    grid = {"lr": [1e-6, 1e-5, 1e-4], "clustering_weight": [0, 0.1]}
    trains = Trains.EVERYTHING
    batch_statistics = True
    matches_official_code = True

    def start(self) -> None:
        super().start()
        self.bank_features = self.source.head.weight.detach().clone()
        self.bank_logits: Tensor = self.source.head(self.bank_features).detach()

    def export_model(self) -> nn.Module:
        return export_classifier(self.source, self.model)

    @torch.enable_grad()
    def step(self, batch: Batch) -> Tensor:
        for _ in range(self.settings.steps):
            features = self.model.features(batch)
            logits: Tensor = self.model.head(features)
            self.update_bank(features.detach(), logits.detach())
            loss = self.compute_distillation_loss(features, logits.detach())
            if self.settings.clustering_weight:
                loss = loss + self.settings.clustering_weight * self.compute_clustering_loss(features.detach(), logits)
            self.step_optimizer(loss)
        return logits

    def update_bank(self, features: Tensor, logits: Tensor) -> None:
        features, logits = torch.cat([self.bank_features, features]), torch.cat([self.bank_logits, logits])
        entries_per_class = self.settings.bank_size or len(logits)
        entropies, labels = compute_softmax_entropy(logits), logits.argmax(dim=1)
        kept_indices = select_lowest_per_group(entropies, labels, self.source.class_count, entries_per_class)
        self.bank_features, self.bank_logits = features[kept_indices], logits[kept_indices]

    def compute_distillation_loss(self, features: Tensor, logits: Tensor) -> Tensor:
        memberships = one_hot(self.bank_logits.argmax(dim=1), self.source.class_count).to(features.dtype)
        similarities = _compute_l1_similarities(features, memberships.T @ normalize_l2(self.bank_features))
        return compute_kl_divergence(similarities.log_softmax(dim=1), logits.softmax(dim=1).log_softmax(dim=1)).mean()

    def compute_clustering_loss(self, features: Tensor, logits: Tensor) -> Tensor:
        similarities = _compute_l1_similarities(features, self.bank_features)
        nearest = similarities.topk(min(_NEIGHBOR_COUNT, len(self.bank_features)), dim=1)
        differences = logits[:, None] - self.bank_logits.softmax(dim=1)[nearest.indices]
        return -(nearest.values * differences.square().sum(dim=2)).mean()


def _compute_l1_similarities(vectors: Tensor, other_vectors: Tensor) -> Tensor:
    return normalize(vectors, p=1, dim=1) @ normalize(other_vectors, p=1, dim=1).T
