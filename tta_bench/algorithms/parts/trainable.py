"""Selects the parameters that an algorithm trains, and the statistics that its BatchNorm layers use."""

import copy
import re
from collections.abc import Sequence
from enum import Enum

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from tta_bench.algorithms.parts.batch import Batch
from tta_bench.algorithms.parts.intermediates import capture_layer_outputs, list_stage_names
from tta_bench.algorithms.parts.source_model import SourceModel
from tta_bench.core.errors import InputError

_NORMALIZATION_TYPES = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)  # _NormBase: BatchNorm and InstanceNorm
# timm's RmsNorm and SimpleNorm, and many models' own layers, derive directly from nn.Module.
_NORMALIZATION_CLASS_NAME = re.compile(r"(rms|simple|layer|group|instance)norm", re.IGNORECASE)

_LAST_STAGE_PATHS = ("layer4", "features.denseblock4", "s4", "stage4", "Mixed_7a")
_STAGE_CONTAINER_PATHS = ("stages", "transformers", "levels")
_BLOCK_CONTAINER_PATHS = ("stages", "blocks", "layers", "encoder.layers", "trunk_output", "features")


class Trains(Enum):
    """The trained parameters of the source model. Each value is the text that listings show."""

    HEAD = "the classifier"
    BACKBONE = "the backbone"
    EVERYTHING = "the backbone and the classifier"
    NORMS = "every normalisation layer's scale and shift"
    EARLY_NORMS = "normalisation scales and shifts before the last stage"
    NOTHING = "nothing"


class AdaptableModel(nn.Module):
    """A copy of the source model in which only the selected parameters require gradients.

    Args:
        source: The model to copy.
        trains: The parameters to train. With `Trains.HEAD` the backbone is not copied, and cached features are used.
        batch_statistics: Whether BatchNorm layers use each batch's statistics in place of the source's.
    """

    def __init__(self, source: SourceModel, trains: Trains, batch_statistics: bool = False) -> None:
        super().__init__()
        self.head = copy.deepcopy(source.head).requires_grad_(trains in {Trains.HEAD, Trains.EVERYTHING})
        self.classifier = None
        if trains is not Trains.HEAD:
            self.classifier = source.copy_classifier()
            for parameter in select_backbone_parameters(self.classifier.backbone, trains):
                parameter.requires_grad_()
            if batch_statistics:
                use_batch_statistics(self.classifier)

    @property
    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def features(self, batch: Batch) -> Tensor:
        """Return the adapted backbone's features, shape [batch_size, feature_count]."""
        return batch.features if self.classifier is None else self.classifier.features(batch.images)

    def forward(self, batch: Batch) -> Tensor:
        """Return logits, shape [batch_size, class_count]."""
        logits: Tensor = self.head(self.features(batch))
        return logits

    def forward_intermediates(
        self, batch: Batch, layer_names: Sequence[str] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits and the outputs of inner layers, from one forward pass.

        Args:
            batch: The images.
            layer_names: Names from the backbone's `named_modules()`. By default, its stages.

        Returns:
            The logits, and each layer's output by name, in that layer's own shape and in order of execution.
        """
        if self.classifier is None:
            raise InputError("intermediate features require the backbone; use Trains.NOTHING in place of Trains.HEAD")
        backbone = self.classifier.backbone
        with capture_layer_outputs(backbone, layer_names or list_stage_names(backbone)) as outputs:
            return self(batch), outputs


def select_backbone_parameters(backbone: nn.Module, trains: Trains) -> list[nn.Parameter]:
    """Return the parameters of `backbone` that `trains` names.

    Raises:
        InputError: If `trains` names a part of the backbone that has no parameters.
    """
    if trains in {Trains.HEAD, Trains.NOTHING}:
        return []
    if trains in {Trains.BACKBONE, Trains.EVERYTHING}:
        parameters = list(backbone.parameters())
    else:
        last_stage = _find_last_stage(backbone) if trains is Trains.EARLY_NORMS else None
        parameters = []
        for layer in backbone.modules():
            if layer is last_stage:
                break
            if is_normalization_layer(layer):
                parameters += layer.parameters(recurse=isinstance(layer, _NORMALIZATION_TYPES))
    if not parameters and trains is not Trains.EVERYTHING:
        raise InputError(f"the algorithm trains {trains.value}, and the backbone has none")
    return parameters


def is_normalization_layer(layer: nn.Module) -> bool:
    return isinstance(layer, _NORMALIZATION_TYPES) or bool(_NORMALIZATION_CLASS_NAME.search(type(layer).__name__))


def _find_last_stage(backbone: nn.Module) -> nn.Module | None:
    """Return the first module of the last stage, or of the last quarter of the blocks. None if it has no stages."""
    modules: dict[str, nn.Module] = dict(backbone.named_modules())
    for path in _LAST_STAGE_PATHS:
        if path in modules:
            return modules[path]
    for path in _BLOCK_CONTAINER_PATHS:
        if path in modules and len(blocks := list(modules[path].children())) >= 4:
            return blocks[-(len(blocks) // 4)]
    for path in _STAGE_CONTAINER_PATHS:
        if path in modules and len(stages := list(modules[path].children())) >= 2:
            return stages[-1]
    return None


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in network.modules())


def use_batch_statistics(network: nn.Module) -> None:
    """Make every BatchNorm layer of `network` normalize with the batch's statistics, and keep its running ones."""
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            layer.track_running_stats = False
            layer.register_forward_pre_hook(_select_batch_norm_mode)


def _select_batch_norm_mode(layer: nn.Module, inputs: tuple[Tensor]) -> None:
    # One value per channel has no variance, so such a pass uses the running statistics.
    layer.training = inputs[0].numel() > inputs[0].shape[1]
