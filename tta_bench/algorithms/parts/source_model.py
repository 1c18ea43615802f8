"""The source model that every algorithm starts from."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from tta_bench.algorithms.parts.batch import Batch, PrivateBatch
from tta_bench.algorithms.parts.state import Stateful
from tta_bench.core.errors import InputError
from tta_bench.models.classifier import Classifier
from tta_bench.models.frozen import FrozenBackbone
from tta_bench.models.transforms import VIEWS


@dataclass(eq=False)
class SourceModel(Stateful):
    """A trained classifier with its source statistics. The backbone is built on first access."""

    head: nn.Linear
    build: Callable[[], Classifier]
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """Statistics of the source images, saved with the model. Empty for a model that another program trained."""
    examples: Callable[[], Iterable[Batch]] | None = None
    """Returns batches of unlabeled source images, or is None if there are none."""
    pixel_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    pixel_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    """The normalization of `Batch.images`: `images * pixel_std + pixel_mean` are pixel values in [0, 1]."""
    original: SourceModel | None = None
    """The model of which this one is a private copy."""

    transient_attributes = ("build", "examples", "pixel_mean", "pixel_std", "original", "frozen")

    @classmethod
    def from_classifier(cls, classifier: Classifier) -> SourceModel:
        return cls(classifier.head, lambda: classifier)

    @cached_property
    def classifier(self) -> Classifier:
        """The whole network, from images to logits."""
        return self.build()

    @cached_property
    def frozen(self) -> Callable[[Tensor], Tensor]:
        """The inference-only backbone, from images to features. All private copies share it."""
        return FrozenBackbone(self.classifier) if self.original is None else self.original.frozen

    @property
    def class_count(self) -> int:
        return self.head.out_features

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def copy_classifier(self) -> Classifier:
        """Return a copy of `classifier` to train, without building this model's private `classifier` first."""
        if self.original is None or "classifier" in vars(self):
            return copy.deepcopy(self.classifier)
        return self.original.copy_classifier()

    def make_private_copy(self) -> SourceModel:
        """Return a model that an algorithm can change in place without affecting this one."""
        head, examples = copy.deepcopy(self.head), self.examples

        def build_classifier() -> Classifier:
            classifier = self.copy_classifier()
            classifier.head = head
            return classifier

        return SourceModel(
            head,
            build_classifier,
            {name: tensor.clone() for name, tensor in self.statistics.items()},
            None if examples is None else lambda: map(PrivateBatch, examples()),
            self.pixel_mean,
            self.pixel_std,
            self,
        )

    def compute_example_logits(self) -> Tensor:
        """Return the logits of `examples`, shape [example_count, class_count]."""
        if self.examples is None:
            raise InputError("source statistics require source_images")
        return torch.cat([self.head(batch.features) for batch in self.examples()])

    def compute_view_features(self, batch: Batch, name: str) -> Tensor:
        """Return the frozen features of the view `name` of `batch`, shape [batch_size, feature_count]."""
        return self.frozen(VIEWS[name](batch.images))

    def make_batch(self, images: Tensor) -> Batch:
        """Wrap normalized `images`, shape [batch_size, 3, height, width]."""
        return Batch(lambda: images, self.compute_view_features)


def add_statistics_namespace(algorithm: str, summary: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Prefix the keys of `summary`, so that a subclass does not overwrite the statistics of its base algorithm."""
    return {key if key.startswith(f"{algorithm}.") else f"{algorithm}/{key}": value for key, value in summary.items()}


def select_statistics(algorithm: str, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `saved`, with the statistics of `algorithm` also under their keys without its prefix."""
    prefix = f"{algorithm}/"
    return dict(saved) | {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
