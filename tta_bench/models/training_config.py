"""The options of supervised training, and the optimizer and learning-rate schedule that they define."""

import math
from typing import Any, Literal

from pydantic import Field
lazy import torch
lazy from timm.optim._param_groups import param_groups_layer_decay, param_groups_weight_decay
lazy from torch import nn

from tta_bench.core.config import StrictModel
from tta_bench.core.errors import InputError

_SGD_MOMENTUM = 0.9


class TrainingConfig(StrictModel):
    """A sweep file's `train`.

    A dump is hashed into job keys. It omits the fields with `exclude_if` at their defaults, so that keys from before
    those fields stay valid.
    """

    steps: int = Field(1000, ge=0, le=10**7, description="0 uses a pretrained classifier as it is.")
    batch_size: int = Field(64, ge=2, le=4096)
    lr: float = Field(1e-4, gt=0)
    weight_decay: float = Field(1e-4, ge=0)
    balance: bool = Field(True, description="Draw every class equally often.")
    validate_every: int = Field(100, ge=1)
    least_area: float = Field(0.7, gt=0, le=1, description="The smallest random crop; 1 is no crop.")
    rotation: float = Field(180, ge=0, le=180, description="The largest random rotation, in degrees.")
    horizontal_flip: bool = Field(True, exclude_if=lambda value: value is True)
    optimizer: Literal["adam", "adamw", "sgd"] = Field("adam", exclude_if=lambda value: value == "adam")
    warmup_steps: int = Field(
        0, ge=0, description="Steps over which the learning rate rises linearly.", exclude_if=lambda value: value == 0
    )
    layer_decay: float = Field(
        1,
        gt=0,
        le=1,
        description="A layer's learning rate relative to the next layer's.",
        exclude_if=lambda value: value == 1,
    )
    freeze_backbone: bool = Field(False, description="Train the head alone.", exclude_if=lambda value: value is False)

    def merge(self, overrides: TrainingConfig) -> TrainingConfig:
        """Return a copy with the fields that `overrides` sets explicitly."""
        merged = self.model_copy(update={name: getattr(overrides, name) for name in overrides.model_fields_set})
        if merged.warmup_steps > merged.steps > 0:
            raise InputError(f"train.warmup_steps is {merged.warmup_steps}, above train.steps, {merged.steps}")
        return merged

    def get_key_inputs(self) -> dict[str, Any]:
        return self.model_dump()

    def describe(self) -> str:
        """Return a phrase for captions, such as "1000 steps at batch 64 (AdamW, frozen backbone)"."""
        phrases = {
            "optimizer": {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}[self.optimizer],
            "freeze_backbone": "frozen backbone",
            "warmup_steps": f"{self.warmup_steps} warm-up steps",
            "layer_decay": f"layer decay {self.layer_decay:g}",
            "horizontal_flip": "no flips",
        }
        details = ", ".join(phrase for name, phrase in phrases.items() if name in self.get_key_inputs())
        return f"{self.steps} steps at batch {self.batch_size}" + (f" ({details})" if details else "")

    def compute_learning_rate(self, step_index: int) -> float:
        """Return the rate of a linear warm-up followed by a cosine decay.

        It is a closed form of the step, where torch's schedulers are recursive, so a resumed run has the same values.
        """
        if step_index < self.warmup_steps:
            return self.lr * (step_index + 1) / self.warmup_steps
        angle = math.pi * (step_index - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.lr * (1 + math.cos(angle)) / 2

    def validate_network(self, network: nn.Module) -> None:
        """Raise `InputError` if these options cannot train `network`."""
        if self.layer_decay < 1 and not hasattr(network, "group_matcher"):
            raise InputError(
                f"train.layer_decay is {self.layer_decay}, but {type(network).__name__} does not define its layers "
                "with a `group_matcher` method, as timm's models do"
            )

    def create_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        """Return an optimizer of the trainable parameters. Under layer decay, its groups have an `lr_scale`."""
        self.validate_network(network)
        # AdamW follows the usual recipe for transformers: no decay of biases, normalization layers or embeddings.
        is_adamw = self.optimizer == "adamw"
        excluded_names: set[str] = getattr(network, "no_weight_decay", set)() if is_adamw else set()
        if self.layer_decay < 1:
            groups = param_groups_layer_decay(
                network,
                self.weight_decay,
                excluded_names,
                weight_decay_exclude_1d=is_adamw,
                layer_decay=self.layer_decay,
            )
        elif is_adamw:
            groups = param_groups_weight_decay(network, self.weight_decay, no_weight_decay_list=excluded_names)
        else:
            parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
            groups = [{"params": parameters, "weight_decay": self.weight_decay}]
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, momentum=_SGD_MOMENTUM)
        return torch.optim.Adam(groups, self.lr, fused=True, decoupled_weight_decay=is_adamw)
