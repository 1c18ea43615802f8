"""Adam and SGD for a parameter with one row for each setting. torch's cannot skip a row, or give it its own rate."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.algorithms.parts.gradient import SGD_MOMENTUM
from tta_bench.algorithms.parts.state import Stateful

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


class StackedOptimizer(Stateful, ABC):
    """Updates each row as the optimizer of `create_adam` or `create_sgd` would update it alone.

    Args:
        parameter: Shape [stack_size, value_count].
        lr: The learning rate, a number or shape [stack_size, 1].
        weight_decay: Coupled weight decay, a number or shape [stack_size, 1].

    Attributes:
        is_active: The rows that `step` updates, shape [stack_size]. The others keep their values and their state.
    """

    def __init__(self, parameter: Tensor, lr: float | Tensor, weight_decay: float | Tensor) -> None:
        self.parameter = parameter
        self.lr = torch.as_tensor(lr, dtype=torch.float64).flatten().cpu().numpy()
        self.weight_decay = torch.as_tensor(weight_decay, dtype=parameter.dtype, device=parameter.device)
        self.is_active = np.ones(len(parameter), dtype=bool)

    def step(self) -> None:
        assert self.parameter.grad is not None
        values = self.parameter.detach()
        self.update(values, self.parameter.grad.addcmul_(self.weight_decay, values))

    @abstractmethod
    def update(self, values: Tensor, gradient: Tensor) -> None:
        """Change `values` in place. `gradient` may be overwritten."""

    def zero_grad(self) -> None:
        self.parameter.grad = None

    def make_columns(self, *factors: NDArray[np.generic]) -> tuple[Tensor, ...]:
        """Convert arrays of shape [stack_size] to tensors of shape [stack_size, 1], with one transfer."""
        return torch.from_numpy(np.array(factors, dtype=np.float32)[:, :, None]).to(self.parameter.device).unbind()


class StackedSGD(StackedOptimizer):
    def __init__(self, parameter: Tensor, lr: float | Tensor, weight_decay: float | Tensor) -> None:
        super().__init__(parameter, lr, weight_decay)
        self.velocity = torch.zeros_like(parameter)

    def update(self, values: Tensor, gradient: Tensor) -> None:
        activity, step_size = self.make_columns(self.is_active, -self.lr * self.is_active)
        self.velocity.lerp_(gradient.add_(self.velocity, alpha=SGD_MOMENTUM), activity)
        values.addcmul_(step_size, self.velocity)

    def reset(self, is_reset: Tensor) -> None:
        """Clear the momentum of the rows where `is_reset`, shape [stack_size, 1], is true."""
        self.velocity.masked_fill_(is_reset, 0)


class StackedAdam(StackedOptimizer):
    def __init__(self, parameter: Tensor, lr: float | Tensor, weight_decay: float | Tensor) -> None:
        super().__init__(parameter, lr, weight_decay)
        self.mean, self.mean_square = torch.zeros_like(parameter), torch.zeros_like(parameter)
        self.step_counts = np.zeros(len(parameter), dtype=int)

    def update(self, values: Tensor, gradient: Tensor) -> None:
        self.step_counts += self.is_active
        exponents = np.maximum(self.step_counts, 1)
        mean_correction, root_correction = 1 - _BETA_1**exponents, np.sqrt(1 - _BETA_2**exponents)
        mean_rate, square_rate, epsilon, step_size = self.make_columns(
            self.is_active * (1 - _BETA_1),
            self.is_active * (1 - _BETA_2),
            _EPSILON * root_correction,
            self.is_active * -self.lr * root_correction / mean_correction,
        )
        self.mean.lerp_(gradient, mean_rate)
        self.mean_square.lerp_(gradient.mul_(gradient), square_rate)
        values.addcdiv_(step_size * self.mean, self.mean_square.sqrt().add_(epsilon))
