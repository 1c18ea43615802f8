from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, PredictionOrder, algorithms
from tta_bench.algorithms.parts.ensemble import BatchEnsembleProjection, EnsembleSize
from tta_bench.algorithms.parts.export import export_classifier, make_ensemble_vote_head
from tta_bench.algorithms.parts.gradient import (
    OPTIMIZER_STATE_KEYS,
    LearningRate,
    StepCount,
    create_adam,
    step_optimizer,
)
from tta_bench.algorithms.parts.losses import (
    compute_kl_divergence,
    compute_soft_cross_entropy,
    compute_softmax_entropy,
    normalize_l2,
)
from tta_bench.algorithms.parts.memory_bank import (
    BANK_SIZES,
    BankSize,
    ClassStatistics,
    EntropyFilteredBank,
    KMeansFilteredBank,
)
from tta_bench.algorithms.parts.neighbors import InverseTemperature, NeighborCount, Neighbors
from tta_bench.algorithms.parts.trainable import AdaptableModel, Trains


@algorithms.register("funotta")
class FunOTTA(Adapter):
    """TAST with a k-means filter, a contrastive loss and a trained classifier, as its authors' code computes it.

    It differs from that code in two edge cases: an empty cluster keeps its centre, and each image has at least one
    neighbour. λ₁ is 0.2, as in the paper. The probabilities are scored as they are, while the authors' code passes them
    through a second softmax.
    """

    class Settings(Adapter.Settings):
        bank_size: BankSize = 100
        neighbours: NeighborCount = 4
        members: EnsembleSize = 5
        sharpness: InverseTemperature = 10
        steps: StepCount = 1
        lr: LearningRate = Field(1e-3, description="Learning rate of the ensemble.")
        head_lr: LearningRate = Field(1e-4, description="Learning rate of the classifier.")
        contrastive_weight: float = Field(0.2, ge=0, description="Weight of the contrastive loss, CCL (λ₁).")
        alignment_weight: float = Field(1, ge=0, description="Weight of the dual-level alignment, DAL (λ₂).")
        filter: Literal["dynamic", "entropy"] = Field("dynamic", description="k-means, or T3A's entropy filter.")

    display_name = "FunOTTA"
    trains = Trains.HEAD
    trained_extras = "an ensemble of projections"
    prediction_order = PredictionOrder.AFTER_UPDATE
    matches_official_code = True
    state_keys = OPTIMIZER_STATE_KEYS
    grid = {"bank_size": BANK_SIZES, "neighbours": [1, 2, 4, 8]}
    needs_backbone = False
    returns_logits = False

    def start(self) -> None:
        settings, head = self.settings, self.source.head
        self.model = AdaptableModel(self.source, Trains.HEAD)
        self.ensemble = BatchEnsembleProjection(head.in_features, settings.members, self.generator("ensemble"))
        self.ensemble.to(self.source.device)
        groups = [{"params": self.ensemble.parameters()}, {"params": self.model.parameters(), "lr": settings.head_lr}]
        self.optimizer = create_adam(groups, settings.lr)
        self.bank, self.classes = self.create_bank()
        self.bank.reserve_top_k(settings.neighbours)

    def export_model(self) -> nn.Module:
        head = make_ensemble_vote_head(
            self.bank, self.classes, self.ensemble, self.settings.sharpness, self.get_neighbor_count()
        )
        return export_classifier(self.source, head=head)

    @torch.enable_grad()
    def step(self, batch: Batch) -> Tensor:
        settings, vectors = self.settings, self.transform_features(batch.features)
        logits = self.model(batch)
        self.update_bank(batch, vectors, logits.detach())
        neighbors = Neighbors.find(self.bank, batch, self.get_neighbor_count())
        source_log_p = batch.once("source", lambda: self.source.head(batch.features).log_softmax(dim=1))
        for step_index in range(settings.steps):
            log_p = (self.model(batch) if step_index else logits).log_softmax(dim=1)
            prototypes, queries, class_anchors = self.embed(vectors)
            votes, output = neighbors.classify(self.ensemble, prototypes, settings.sharpness)
            cosines = queries.bmm(prototypes.mT)
            log_q = (settings.sharpness * cosines).log_softmax(dim=2)
            confidence = (-compute_softmax_entropy(log_p)).softmax(dim=0)
            scores, sample_weights = self.compute_contrastive_scores(queries, class_anchors, cosines, confidence)
            positives = scores.log_softmax(dim=2).gather(2, cosines.argmax(dim=2, keepdim=True)).squeeze(2)

            training = compute_soft_cross_entropy(votes, log_q).mean()  # Eq. 10
            contrastive = -(positives @ sample_weights).mean()  # Eq. 11
            ensemble_divergence = self.compute_alignment_loss(votes, log_q, log_p)
            source_divergence = compute_kl_divergence(source_log_p, log_p)
            alignment = (ensemble_divergence + source_divergence).mean()  # Eq. 12
            loss = training + settings.contrastive_weight * contrastive + settings.alignment_weight * alignment
            step_optimizer(self.optimizer, loss)
        return output

    def update_bank(self, batch: Batch, vectors: Tensor, logits: Tensor) -> None:
        bank = self.bank
        if isinstance(bank, EntropyFilteredBank):
            bank.update(batch.features, logits)
        else:  # the filter depends on no trained parameter, so all settings with one bank_size share it
            self.classes.sync_with_bank(bank, logits.argmax(dim=1), batch.once(bank, lambda: bank.update(vectors)))

    # The release and the paper's equations differ only in the methods below.

    def create_bank(self) -> tuple[KMeansFilteredBank | EntropyFilteredBank, ClassStatistics]:
        head, size = self.source.head, self.settings.bank_size
        if self.settings.filter == "entropy":
            entropy_bank = EntropyFilteredBank(head, size)
            return entropy_bank, entropy_bank.classes
        bank = self.share(size, lambda: KMeansFilteredBank(head.weight, size, self.generator("k-means")))
        return bank, ClassStatistics(head.weight, head(head.weight).argmax(dim=1))

    def transform_features(self, features: Tensor) -> Tensor:
        return features

    def get_neighbor_count(self) -> int:
        return max(int(min(self.settings.neighbours, self.classes.counts.min())), 1)

    def embed(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the prototypes, the queries, and the contrastive anchors: the embeddings of the class sums."""
        prototypes, queries, anchors = self.ensemble.embed(self.classes, vectors, includes_sums=True)
        return prototypes, queries, anchors

    def compute_contrastive_scores(
        self, queries: Tensor, anchors: Tensor, cosines: Tensor, confidence: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and the sample weights. The score is a distance, so the loss repels the positive."""
        return torch.cdist(queries, anchors - 1e-6, compute_mode="donot_use_mm_for_euclid_dist"), confidence

    def compute_alignment_loss(self, votes: Tensor, log_q: Tensor, log_p: Tensor) -> Tensor:
        return compute_kl_divergence(log_q, log_p).sum(dim=0)


@algorithms.register("funotta-equations")
class FunOTTAEquations(FunOTTA):
    """FunOTTA as the paper's equations state it.

    It follows the authors' code on three points that the equations leave open or cannot mean literally: the
    temperature, the labels of unit vectors, and which prediction is returned.
    """

    display_name = "FunOTTA (equations)"

    def create_bank(self) -> tuple[KMeansFilteredBank | EntropyFilteredBank, ClassStatistics]:
        head, size = self.source.head, self.settings.bank_size
        classes = ClassStatistics(
            normalize_l2(head.weight), torch.arange(self.source.class_count, device=self.source.device)
        )
        if self.settings.filter == "entropy":
            bank = EntropyFilteredBank(head, size, normalizes=True)
            bank.classes = classes
            return bank, classes
        return self.share(size, lambda: KMeansFilteredBank(normalize_l2(head.weight), size, None)), classes

    def transform_features(self, features: Tensor) -> Tensor:
        return normalize_l2(features)

    def get_neighbor_count(self) -> int:
        return int(min(self.settings.neighbours, len(self.bank)))

    def embed(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prototypes, queries = self.ensemble.embed(self.classes, vectors)
        return prototypes, queries, prototypes

    def compute_contrastive_scores(
        self, queries: Tensor, anchors: Tensor, cosines: Tensor, confidence: Tensor
    ) -> tuple[Tensor, Tensor]:
        return cosines, confidence.detach()

    def compute_alignment_loss(self, votes: Tensor, log_q: Tensor, log_p: Tensor) -> Tensor:
        return compute_soft_cross_entropy(votes.mean(dim=0), log_p)  # the KL divergence, up to a constant
