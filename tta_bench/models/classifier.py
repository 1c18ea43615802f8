"""Splits any classifier into a backbone and a linear head."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tta_bench.core.errors import InputError
from tta_bench.models.device import DeviceConfig


class Classifier(nn.Module):
    """A frozen copy of `network` in evaluation mode, with its last linear layer as `head` and the rest as `backbone`.

    Args:
        network: Maps images, [batch, 3, height, width], to logits, [batch, class_count].
        device_config: The device of the copy, and the precision of its backbone.
    """

    def __init__(self, network: nn.Module, device_config: DeviceConfig) -> None:
        super().__init__()
        self.device_config = device_config
        self.backbone = copy.deepcopy(network).float()
        self.head = _extract_head(self.backbone)
        move_to_device(self, device_config).eval().requires_grad_(False).zero_grad()

    def features(self, images: Tensor) -> Tensor:
        """Return the input of the head, float32 [batch, feature_count]."""
        with self.device_config.autocast():
            features: Tensor = self.backbone(images)
        return features.flatten(1).float()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits


def move_to_device(module: nn.Module, device_config: DeviceConfig) -> nn.Module:
    """Move `module` to the device, with its convolutions channels-last."""
    for layer in module.to(device_config.device).modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return module


class _FeaturePadding(nn.Module):
    """Replaces one of several averaged heads, so that the average concatenates their inputs."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.padding = (before, after)

    def forward(self, features: Tensor) -> Tensor:
        return pad(features, self.padding)


def find_head_layers(network: Any) -> list[Any]:
    """Return the layer that gives the logits, or the two that a distilled transformer averages."""
    declared = network.get_classifier() if hasattr(network, "get_classifier") else network
    if declared is not network and hasattr(declared, "head_dist"):  # RepViT keeps both heads in one module
        declared = declared.head, declared.head_dist
    layers = []
    for part in declared if isinstance(declared, tuple) else [declared]:
        linear_layers = [layer for layer in part.modules() if isinstance(layer, nn.Linear) or _is_pointwise(layer)]
        if not linear_layers:
            raise InputError(f"{type(network).__name__} does not end in a linear layer")
        layers.append(linear_layers[-1])
    return layers


def list_head_keys(network: nn.Module) -> list[str]:
    """Return the state dict keys of the layers that give the logits."""
    names = {module: name for name, module in network.named_modules()}
    return [*layer.state_dict(prefix=f"{names[layer]}.") for layer in find_head_layers(network)]


def _is_pointwise(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)


def _extract_head(network: nn.Module) -> nn.Linear:
    layers = find_head_layers(network)
    names = {module: name for name, module in network.named_modules()}
    widths = [layer.weight.shape[1] for layer in layers]
    for index, layer in enumerate(layers):
        replacement = (
            _FeaturePadding(sum(widths[:index]), sum(widths[index + 1 :])) if len(layers) > 1 else nn.Identity()
        )
        network.set_submodule(names[layer], replacement)
    weight = torch.cat([layer.weight.flatten(1) for layer in layers], dim=1)
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return make_frozen_linear(weight, sum(biases, weight.new_zeros(len(weight))) / len(layers))


def make_frozen_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Return a frozen layer with these values. Unlike `nn.Linear(...)`, it draws no random numbers."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.load_state_dict({"weight": weight.detach().clone(), "bias": bias.detach().clone()}, assign=True)
    return layer.requires_grad_(False)


@torch.no_grad()
def require_linear_head(network: nn.Module, image: Tensor) -> None:
    """Raise `InputError` unless the output of `network` on `image`, [1, 3, height, width], is its last layer's."""
    network_copy = copy.deepcopy(network).float().eval().to(image.device)
    for _ in range(2):
        expected, classifier = network_copy(image), Classifier(network_copy, DeviceConfig(image.device))
        features = classifier.features(image)
        if (
            not isinstance(expected, Tensor)
            or features.shape[1] != classifier.head.in_features
            or expected.shape != (len(image), classifier.head.out_features)
            or (classifier.head(features) - expected).abs().max() > 0.02 * expected.abs().max() + 1e-6
        ):
            raise InputError(f"the output of {type(network).__name__} is not the logits of a last linear layer")
        for parameter in (parameter for layer in find_head_layers(network_copy) for parameter in layer.parameters()):
            parameter.neg_()  # a ReLU after the layer shows only on negative logits
