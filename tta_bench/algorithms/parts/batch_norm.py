"""BatchNorm layers whose statistics an algorithm defines."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class BatchNormWrapper(nn.Module):
    """Normalizes with the moments that `compute_moments` returns.

    The wrapped layer then applies only its scale and shift, and any activation that it contains, as timm's layers do.
    An input with one value per channel has no variance, so it is normalized with the running moments.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__()
        assert layer.running_mean is not None
        assert layer.running_var is not None
        self.register_buffer("running_mean", layer.running_mean.clone())
        self.register_buffer("running_var", layer.running_var.clone())
        layer.running_mean.zero_()
        layer.running_var.fill_(1 - layer.eps)
        self.layer = layer

    def compute_moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance, both [channels], for float32 `inputs` [batch_size, channels, ...]."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        values, channel_count = inputs.float(), inputs.shape[1]
        has_variance = inputs.numel() > channel_count
        mean, variance = self.compute_moments(values) if has_variance else (self.running_mean, self.running_var)
        shape = [channel_count] + [1] * (inputs.ndim - 2)
        normalized = (values - mean.view(shape)) * (variance + self.layer.eps).rsqrt().view(shape)
        outputs: Tensor = self.layer(normalized.to(inputs.dtype))
        return outputs


class SourcePriorBatchNorm(BatchNormWrapper):
    """Mixes the source's moments with the mean and unbiased variance of each input (Schneider et al., 2020).

    Args:
        layer: The layer to wrap.
        source_weight: The weight of the source's moments. The input's moments get the rest, and no gradient.
    """

    def __init__(self, layer: _BatchNorm, source_weight: float) -> None:
        super().__init__(layer)
        self.source_weight = source_weight

    def compute_moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = compute_batch_moments(inputs.detach(), unbiased=True)
        return mean.lerp(self.running_mean, self.source_weight), variance.lerp(self.running_var, self.source_weight)


def compute_batch_moments(inputs: Tensor, unbiased: bool = False) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of each channel of `inputs` [batch_size, channels, ...], both [channels]."""
    variance, mean = torch.var_mean(inputs, dim=[0, *range(2, inputs.ndim)], correction=int(unbiased))
    return mean, variance


def wrap_batch_norm_layers(network: nn.Module, wrap: Callable[[_BatchNorm], BatchNormWrapper]) -> None:
    """Replace, in place, each BatchNorm layer of `network` that has running statistics with `wrap(layer)`."""
    wrap_once = cache(wrap)  # a layer can be registered under several names
    for name, layer in list(network.named_modules(remove_duplicate=False)):
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None:
            network.set_submodule(name, wrap_once(layer))


def find_layers[Layer: nn.Module](network: nn.Module, layer_type: type[Layer]) -> list[Layer]:
    """Return the submodules of `network` that are instances of `layer_type`."""
    return [layer for layer in network.modules() if isinstance(layer, layer_type)]
