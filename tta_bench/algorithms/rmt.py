import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms import Batch, SourceModel, algorithms
from tta_bench.algorithms.parts.augmentation import apply_cotta_transform, augment_images
from tta_bench.algorithms.parts.declarations import SourceData
from tta_bench.algorithms.parts.export import LogitSum, export_classifier
from tta_bench.algorithms.parts.gradient import LearningRate
from tta_bench.algorithms.parts.losses import normalize_l2
from tta_bench.algorithms.parts.mean_teacher import MeanTeacherAdapter, compute_symmetric_cross_entropy
from tta_bench.algorithms.parts.optimizer_choice import Nesterov
from tta_bench.algorithms.parts.trainable import AdaptableModel, Trains
from tta_bench.core.errors import InputError

_PROTOTYPES_KEY = "rmt.prototypes"


@algorithms.register("rmt")
class Rmt(MeanTeacherAdapter):
    """Learn from a mean teacher, and contrast features with the source's class prototypes (Döbler et al., 2023).

    This is the source-free form, with the authors' settings for ImageNet-C: it has neither their replay of source
    images nor their warm-up. The prototypes are the class means of the source's validation images. As in the authors'
    code, the output is the sum of the student's and the teacher's logits, not their mean, which sharpens the
    probabilities.
    """

    class Settings(MeanTeacherAdapter.Settings):
        lr: LearningRate = 1e-2
        nesterov: Nesterov = True
        self_training_weight: float = Field(1, ge=0, description="Weight of the self-training loss.")
        contrastive_weight: float = Field(1, ge=0, description="Weight of the contrastive loss.")
        temperature: float = Field(0.1, gt=0, description="Temperature of the contrastive loss (τ).")
        projection_dim: int = Field(128, ge=1, description="Outputs of each of the projector's two layers.")

    display_name = "RMT"
    grid = {"lr": [1e-4, 1e-3, 1e-2]}
    trains = Trains.EVERYTHING
    trained_extras = "a projector"
    batch_statistics = True
    source_data = SourceData.REQUIRED
    backbone_passes = (3, 2)
    matches_official_code = True

    @classmethod
    def summarise(cls, source: SourceModel, labels: Tensor) -> dict[str, Tensor]:
        assert source.examples, "source statistics require source images"
        model = AdaptableModel(source, Trains.NOTHING, batch_statistics=True)
        features = torch.cat([model.features(batch) for batch in source.examples()])
        return {_PROTOTYPES_KEY: torch.stack([features[labels == label].mean(dim=0) for label in labels.unique()])}

    def start(self) -> None:
        super().start()
        width = self.settings.projection_dim
        layers = nn.Linear(self.source.head.in_features, width), nn.ReLU(), nn.Linear(width, width)
        self.projector = nn.Sequential(*layers).to(self.source.device)
        self.optimizer.add_param_group({"params": list(self.projector.parameters())})

    def export_model(self) -> nn.Module:
        return LogitSum(super().export_model(), export_classifier(self.source, self.teacher))

    def step(self, batch: Batch) -> Tensor:
        if _PROTOTYPES_KEY not in self.source.statistics:  # not in `start`: a sweep's check runs that before training
            raise InputError(
                f"rmt requires the source statistic {_PROTOTYPES_KEY}, which this model lacks: use a checkpoint that a "
                "sweep has completed, or pass source_images and source_labels to tta_bench.adapt"
            )
        for _ in range(self.settings.steps):
            teacher_logits: Tensor = self.teacher(batch)
            logits = self.train_student(batch, teacher_logits)
        return logits + teacher_logits

    @torch.enable_grad()
    def train_student(self, batch: Batch, teacher_logits: Tensor) -> Tensor:
        """Take one step, and return the student's logits from before it, shape [batch_size, class_count]."""
        features = self.model.features(batch)
        augmented_features = self.model.features(self.source.make_batch(self.augment(batch.images)))
        logits: Tensor = self.model.head(torch.cat([features, augmented_features]))
        self_training_loss = compute_symmetric_cross_entropy(teacher_logits.repeat(2, 1), logits).mean()
        self.step_optimizer(
            self.settings.self_training_weight * self_training_loss
            + self.settings.contrastive_weight * self.compute_contrastive_loss(features, augmented_features)
        )
        return logits[: len(features)]

    def compute_contrastive_loss(self, features: Tensor, augmented_features: Tensor) -> Tensor:
        """An image's feature, augmented feature and nearest prototype are each other's positives."""
        prototypes = self.source.statistics[_PROTOTYPES_KEY]
        nearest_prototypes = prototypes[(features.detach() @ normalize_l2(prototypes).T).argmax(dim=1)]
        embeddings = normalize_l2(self.projector(torch.cat([nearest_prototypes, features, augmented_features])))
        is_self = torch.eye(len(embeddings), dtype=torch.bool, device=features.device)
        is_positive = torch.eye(len(features), dtype=torch.bool, device=features.device).repeat(3, 3) & ~is_self
        similarities: Tensor = embeddings @ embeddings.T / self.settings.temperature
        log_probabilities = similarities.masked_fill(is_self, -torch.inf).log_softmax(dim=1)
        return -log_probabilities.where(is_positive, 0).sum() / is_positive.sum()

    def augment(self, images: Tensor) -> Tensor:
        return augment_images(images, apply_cotta_transform, self.source)
