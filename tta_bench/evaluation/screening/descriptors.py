"""Describes an image by the mean activations of a backbone's middle stages.

A fine-tuned model's last features keep little but the class, and its first ones follow a camera's color and gain. The
stages between them change most with the modality.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from tta_bench.algorithms.parts.intermediates import capture_layer_outputs, list_stage_names
from tta_bench.algorithms.parts.losses import normalize_l2
from tta_bench.models.classifier import Classifier

_RELATIVE_DEPTHS = (0.6, 0.8)
_MIN_STAGE_COUNT = 4


@torch.no_grad()
def compute_descriptors(classifier: Classifier, batches: Iterable[Tensor]) -> Tensor:
    """Return a unit vector for each image, on the CPU, shape [image_count, descriptor_size].

    Args:
        classifier: The source model.
        batches: Normalized images, each of shape [batch_size, 3, size, size].
    """
    stage_names, descriptors = _select_stage_names(classifier.backbone), []
    for images in batches:
        with capture_layer_outputs(classifier.backbone, stage_names) as outputs:
            features = classifier.features(images)
        # A stage has no output if its parent calls its layers directly, and other rows if it folds windows into them.
        activations = [output for output in outputs.values() if len(output) == len(images)] or [features]
        parts = [normalize_l2(_average_positions(output.relu()).sqrt()) for output in activations]
        descriptors.append(normalize_l2(torch.cat(parts, dim=1)).cpu())
    return torch.cat(descriptors)


def _select_stage_names(backbone: nn.Module) -> list[str]:
    """Return the stages at `_RELATIVE_DEPTHS`. With too few stages, those of the largest one are used."""

    def count_parameters(name: str) -> int:
        return sum(parameter.numel() for parameter in backbone.get_submodule(name).parameters())

    names = list_stage_names(backbone)
    while 0 < len(names) < _MIN_STAGE_COUNT:
        parent = max(names, key=count_parameters)
        if not (children := list_stage_names(backbone.get_submodule(parent))):
            break
        names = [f"{parent}.{child}" for child in children]
    return [names[round(depth * len(names)) - 1] for depth in _RELATIVE_DEPTHS] if names else []


def _average_positions(output: Tensor) -> Tensor:
    """Reduce a square map in either layout, or a sequence of tokens, to shape [batch_size, channel_count]."""
    if output.ndim == 4 and output.shape[2] == output.shape[3]:
        return output.mean(dim=(2, 3))
    return output.reshape(len(output), -1, output.shape[-1]).mean(dim=1)
