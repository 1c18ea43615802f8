"""An inference-only backbone."""

import copy

import torch
from torch import Tensor, nn
lazy from torch.fx.experimental.optimization import fuse

from tta_bench.models.classifier import Classifier, move_to_device

_FUSIBLE_MODULES = {"timm.models.resnet", "torchvision.models.resnet"}


class FrozenBackbone:
    """A copy of a classifier's backbone with fused BatchNorm layers, and weights in the precision of its passes."""

    def __init__(self, classifier: Classifier) -> None:
        frozen = copy.deepcopy(classifier)
        if type(frozen.backbone).__module__ in _FUSIBLE_MODULES:
            frozen.backbone = move_to_device(fuse(frozen.backbone, inplace=True), frozen.device_config)
        for layer in frozen.backbone.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(frozen.device_config.dtype)  # once, where autocast would convert them on every batch
        self._classifier = frozen.requires_grad_(False)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Map images, [batch, 3, height, width], to float32 features, [batch, feature_count]."""
        return self._classifier.features(images)
