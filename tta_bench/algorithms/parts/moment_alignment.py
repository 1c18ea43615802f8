"""Aligns the inputs of a backbone's normalization layers with their moments on the source's images."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from tta_bench.algorithms.parts.trainable import is_normalization_layer
from tta_bench.models.classifier import Classifier

_EPSILON = 1e-5


class MomentAligner(nn.Module):
    """A forward pre-hook that scales and shifts each channel of a layer's input.

    In training mode, each call adds its input to the target's moments as one observation. In evaluation mode the scale
    and the shift are constant.

    Args:
        source_moments: The mean and the variance of each channel, shape [2, channel_count].
        strength: The fraction of the difference between the target's and the source's moments that is removed.
        prior_count: The weight of the source's moments in the estimate of the target's, in observations.
    """

    source_moments: Tensor
    power_sums: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, source_moments: Tensor, strength: float, prior_count: float) -> None:
        super().__init__()
        self.strength, self.prior_count, self.observation_count = strength, prior_count, 0
        self.register_buffer("source_moments", source_moments.float().clone())
        self.register_buffer("power_sums", torch.zeros_like(source_moments, dtype=torch.float64))
        self.register_buffer("scale", torch.ones_like(self.source_moments[0]))
        self.register_buffer("shift", torch.zeros_like(self.scale))
        self.eval()

    def forward(self, layer: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        inputs, axis = arguments[0], _get_channel_axis(layer, arguments[0])
        if self.training:
            self._update(_compute_raw_moments(layer, inputs))
        aligned = torch.addcmul(self.shift, inputs.movedim(axis, -1), self.scale)
        return aligned.to(inputs.dtype).movedim(-1, axis), *arguments[1:]

    def _update(self, raw_moments: Tensor) -> None:
        self.power_sums += raw_moments
        self.observation_count += 1
        target_moments = _center_moments(self.power_sums / self.observation_count)
        weight = self.strength * self.observation_count / (self.observation_count + self.prior_count)
        mean, variance = self.source_moments.lerp(target_moments, weight)
        source_mean, source_variance = self.source_moments
        self.scale = ((source_variance + _EPSILON) / (variance + _EPSILON)).sqrt()
        self.shift = source_mean - self.scale * mean


def list_normalization_layers(network: nn.Module) -> list[nn.Module]:
    """Return the normalization layers that have one weight for each channel."""
    return [
        layer
        for layer in network.modules()
        if is_normalization_layer(layer) and isinstance(getattr(layer, "weight", None), Tensor)
        if layer.get_parameter("weight").ndim == 1
    ]


def measure_input_moments(classifier: Classifier, batches: Iterable[tuple[Tensor, float]]) -> dict[int, Tensor]:
    """Return the mean and the variance [2, channel_count] of each normalization layer's input, by the layer's index.

    Args:
        classifier: The model. A layer that its forward pass does not call is left out.
        batches: Normalized images, each batch with its weight.
    """
    power_sums: dict[int, Tensor] = {}
    weight_sums: dict[int, float] = {}

    def accumulate(index: int, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        power_sums[index] = power_sums.get(index, 0) + weight * _compute_raw_moments(layer, arguments[0])
        weight_sums[index] = weight_sums.get(index, 0) + weight

    with ExitStack() as hooks:
        for index, layer in enumerate(list_normalization_layers(classifier.backbone)):
            hooks.enter_context(layer.register_forward_pre_hook(partial(accumulate, index)))
        for images, weight in batches:  # noqa: B007 - `accumulate` reads `weight`
            classifier.features(images)
    return {index: _center_moments(sums / weight_sums[index]) for index, sums in power_sums.items()}


def get_running_moments(network: nn.Module) -> dict[int, Tensor]:
    """Return the running statistics of the BatchNorm layers, in the form that `measure_input_moments` returns."""
    return {
        index: torch.stack([layer.running_mean, layer.running_var])
        for index, layer in enumerate(list_normalization_layers(network))
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None and layer.running_var is not None
    }


def _get_channel_axis(layer: nn.Module, inputs: Tensor) -> int:
    is_channels_first = isinstance(layer, _NormBase | nn.GroupNorm) or "2d" in type(layer).__name__
    return 1 if is_channels_first or inputs.shape[-1] != len(layer.get_parameter("weight")) else -1


def _compute_raw_moments(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return each channel's mean and mean square, float64 [2, channel_count]."""
    values = inputs.movedim(_get_channel_axis(layer, inputs), -1).flatten(0, -2).float()
    mean = values.mean(dim=0)
    variance = (values - mean).square_().mean(dim=0)  # faster on a CPU than `var_mean`
    return torch.stack([mean.double(), variance.double() + mean.double().square()])


def _center_moments(raw_moments: Tensor) -> Tensor:
    mean, mean_square = raw_moments
    return torch.stack([mean, (mean_square - mean.square()).clamp(min=0)]).float()
