"""The base of algorithms whose official configurations differ in their optimizer."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from tta_bench.algorithms.parts.gradient import GradientAdapter, create_adam

OptimizerName = Annotated[Literal["sgd", "adam"], Field(description="The optimizer: `sgd` or `adam`.")]
Momentum = Annotated[float, Field(ge=0, lt=1, description="Momentum of `sgd`.")]
Nesterov = Annotated[bool, Field(description="Whether `sgd` uses Nesterov momentum.")]


class OptimizerChoiceAdapter(GradientAdapter):
    """A `GradientAdapter` whose optimizer is a setting. The default is SGD with plain momentum."""

    class Settings(GradientAdapter.Settings):
        optimizer: OptimizerName = "sgd"
        momentum: Momentum = 0.9
        nesterov: Nesterov = False

    def create_optimizer(self, parameters: Iterable[Any], lr: float, weight_decay: float = 0) -> torch.optim.Optimizer:
        if self.settings.optimizer == "adam":
            return create_adam(parameters, lr, weight_decay)
        # Without momentum, the Nesterov update equals the plain one, and torch rejects the combination.
        nesterov = self.settings.nesterov and self.settings.momentum > 0
        return torch.optim.SGD(parameters, lr, self.settings.momentum, weight_decay=weight_decay, nesterov=nesterov)
