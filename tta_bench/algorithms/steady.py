import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from tta_bench.algorithms import Adapter, Batch, PredictionOrder, SourceData, SourceModel, algorithms
from tta_bench.algorithms.parts.export import LogitSum, ViewAverage, export_rescaled_classifier
from tta_bench.algorithms.parts.moment_alignment import (
    MomentAligner,
    get_running_moments,
    list_normalization_layers,
    measure_input_moments,
)
from tta_bench.algorithms.parts.state import INITIAL_VALUE
from tta_bench.algorithms.parts.trainable import Trains
from tta_bench.models.transforms import PLAIN_VIEW, VIEWS

_ALIGNED_VIEWS = (PLAIN_VIEW, "cropped", "mirrored-cropped", "upside-down")
_SOURCE_VIEWS = ("mirrored", "zoomed")
_ALL_VIEWS = _ALIGNED_VIEWS + _SOURCE_VIEWS
_ALIGNED_WEIGHT = len(_ALIGNED_VIEWS) / len(_ALL_VIEWS)
_MAX_EXAMPLE_COUNT = 256
_MOMENTS_PREFIX = "steady.moments."


@algorithms.register("steady")
class Steady(Adapter):
    """Align each layer's input with the source's moments, early layers most, and average views with the source model.

    This suite's own method, described and measured in steady.md. It trains nothing, and an image's result depends only
    on it and earlier images, at any batch size. It estimates the target's moments on the first images and then keeps
    them. It uses the statistics that a sweep saves with a checkpoint. Without them, it warns and does less: it aligns
    only the BatchNorm layers, using their running statistics, and its only views are the image and its mirror image.
    """

    class Settings(Adapter.Settings):
        warmup_images: int = Field(32, ge=0, description="Images from which the target's moments are estimated.")
        patience: float = Field(1, ge=0, description="Weight of the source's moments in that estimate, in images.")
        temperature: float = Field(2, gt=0, description="Divides the logits, which are overconfident at a new site.")

    display_name = "Steady"
    version = 2
    previous_defaults = {1: {"patience": 64}}
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.AFTER_UPDATE
    source_data = SourceData.OPTIONAL
    views = _SOURCE_VIEWS
    backbone_passes = (len(_ALL_VIEWS), 0)
    transient_attributes = ("model",)

    @classmethod
    def summarise(cls, source: SourceModel, labels: Tensor) -> dict[str, Tensor]:
        examples = list(_select_class_examples(source, labels))
        # A view is kept if the model's loss on it is close to the plain view's. That excludes rotations for a model
        # that was trained without them, as is usual for ultrasound.
        losses = torch.zeros(len(_ALL_VIEWS), device=source.device)
        for images, image_labels, weight in examples:
            logits = [source.head(source.frozen(VIEWS[name](images))) for name in _ALL_VIEWS]
            losses += weight * torch.stack([cross_entropy(view_logits, image_labels) for view_logits in logits])
        view_mask = losses <= 1.25 * losses[0] + 0.05
        aligned_views = _filter_views(_ALIGNED_VIEWS, view_mask)
        batches = ((VIEWS[name](images), weight) for images, _, weight in examples for name in aligned_views)
        moments = measure_input_moments(source.classifier, batches)
        return {"steady.view_mask": view_mask} | {f"{_MOMENTS_PREFIX}{index}": row for index, row in moments.items()}

    def start(self) -> None:
        self.model, statistics = self.source.copy_classifier(), self.source.statistics
        if (view_mask := statistics.get("steady.view_mask")) is not None:
            keys = [key for key in statistics if key.startswith(_MOMENTS_PREFIX)]
            moments = {int(key.removeprefix(_MOMENTS_PREFIX)): statistics[key] for key in keys}
        else:
            warnings.warn(
                "steady has no source statistics, so it aligns only BatchNorm layers and uses only two views; "
                "a sweep adds the statistics to its checkpoints, without training them again",
                stacklevel=1,
            )
            view_mask = torch.tensor([name in {PLAIN_VIEW, "mirrored"} for name in _ALL_VIEWS])
            moments = get_running_moments(self.model.backbone)
        self.aligned_views = _filter_views(_ALIGNED_VIEWS, view_mask)
        self.source_views = _filter_views(_SOURCE_VIEWS, view_mask)
        self.counts["views"] = len(self.aligned_views + self.source_views)
        self.image_count = 0
        self.aligners, layers = nn.ModuleList(), list_normalization_layers(self.model.backbone)
        for depth, index in enumerate(sorted(moments)):
            # Later layers describe the classes more than the camera, and the target's class mix is unknown.
            self.aligners.append(MomentAligner(moments[index], 1 - depth / len(moments), self.settings.patience))
            layers[index].register_forward_pre_hook(self.aligners[-1])

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Version 1 kept a mean feature, from which no layer's moments follow, so the estimate starts again."""
        names = "counts", "aligned_views", "source_views", "image_count", "aligners"
        return dict.fromkeys(names, INITIAL_VALUE)

    def step(self, batch: Batch) -> Tensor:
        images, remaining_count = batch.images, max(self.settings.warmup_images - self.image_count, 0)
        self.image_count += len(images)
        # Fixed moments make later scores comparable with one another, even if the stream's class mix changes.
        features = [self._update_moments(image[None]) for image in images[:remaining_count]]
        if len(later_images := images[remaining_count:]):
            view_features = [self.model.features(VIEWS[name](later_images)) for name in self.aligned_views]
            features.append(torch.stack(view_features).mean(dim=0))
        source_features = torch.stack([batch.view(name) for name in self.source_views]).mean(dim=0)
        logits: Tensor = self.source.head(source_features.lerp(torch.cat(features), _ALIGNED_WEIGHT))
        return logits / float(self.settings.temperature)

    def _update_moments(self, image: Tensor) -> Tensor:
        """Add one image [1, 3, height, width] to the target's moments, and return its mean feature over the views."""
        self.aligners.train()
        features = self.model.features(torch.cat([VIEWS[name](image) for name in self.aligned_views]))
        self.aligners.eval()
        return features.mean(dim=0, keepdim=True)

    def export_model(self) -> nn.Module:
        source_model, aligned_model = (
            export_rescaled_classifier(self.source, weight / self.settings.temperature, 0)
            for weight in (1 - _ALIGNED_WEIGHT, _ALIGNED_WEIGHT)
        )
        # One call copies both, so that the backbone's hooks are the submodules that `to` moves.
        aligned_model.backbone, aligned_model.aligners = copy.deepcopy((self.model.backbone, self.aligners))
        return LogitSum(ViewAverage(source_model, self.source_views), ViewAverage(aligned_model, self.aligned_views))


def _filter_views(names: Sequence[str], view_mask: Tensor) -> list[str]:
    """Return those of `names` that `view_mask` keeps, or else the plain view."""
    return [name for name in names if view_mask[_ALL_VIEWS.index(name)]] or [PLAIN_VIEW]


def _select_class_examples(source: SourceModel, labels: Tensor) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Yield batches of one class each as images, labels and a weight. Every class has the same total weight."""
    assert source.examples
    class_indices = labels.unique(return_inverse=True)[1]
    memberships = one_hot(class_indices)
    class_count = memberships.shape[1]
    is_selected = (memberships.cumsum(dim=0) * memberships).sum(dim=1) <= math.ceil(_MAX_EXAMPLE_COUNT / class_count)
    selected_counts, start = class_indices[is_selected].bincount(), 0
    for batch in source.examples():
        rows = slice(start, start := start + len(batch.images))
        for class_index in class_indices[rows][is_selected[rows]].unique():
            mask = is_selected[rows] & (class_indices[rows] == class_index)
            weight = float(mask.sum() / selected_counts[class_index]) / class_count
            yield batch.images[mask], labels[rows][mask], weight
