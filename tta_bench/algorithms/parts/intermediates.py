"""Captures the outputs of a backbone's inner layers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tta_bench.core.errors import InputError, format_unknown_name


def list_stage_names(backbone: nn.Module) -> list[str]:
    """Return the module names of timm's feature stages or, for another model, of its top-level layers with weights."""
    modules = dict(backbone.named_modules())
    feature_info: Any = getattr(backbone, "feature_info", ())
    names = [stage["module"] for stage in getattr(feature_info, "info", feature_info) if stage["module"] in modules]
    return names or [name for name, layer in backbone.named_children() if any(True for _ in layer.parameters())]


@contextmanager
def capture_layer_outputs(backbone: nn.Module, layer_names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Yield a dictionary that forward passes inside the block fill with the outputs of `layer_names`."""
    modules = dict(backbone.named_modules())
    outputs: dict[str, Tensor] = {}

    def store_output(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        tensor = output if isinstance(output, Tensor) else output[0]
        outputs[name] = tensor.to(torch.float32, copy=True)  # a copy, since the next layer may work in place

    with ExitStack() as hooks:
        for name in layer_names:
            if name not in modules:
                raise InputError(format_unknown_name("layer", name, list(modules)))
            hooks.enter_context(modules[name].register_forward_hook(partial(store_output, name)))
        yield outputs
