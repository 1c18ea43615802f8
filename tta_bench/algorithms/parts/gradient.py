"""The base class of algorithms that minimize an unsupervised loss, and optimizer factories."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from tta_bench.algorithms.parts.adapter import Adapter
from tta_bench.algorithms.parts.batch import Batch
from tta_bench.algorithms.parts.declarations import PredictionOrder
from tta_bench.algorithms.parts.export import export_classifier
from tta_bench.algorithms.parts.trainable import AdaptableModel, Trains

LearningRate = Annotated[float, Field(ge=0, description="Learning rate (η).")]
StepCount = Annotated[int, Field(ge=1, le=1000, description="Updates on each batch (S).")]
WeightDecay = Annotated[float, Field(ge=0, description="Coupled weight decay.")]

HEAD_GRID: dict[str, list[Any]] = {"lr": [1e-5, 1e-4, 1e-3], "steps": [1, 3]}
OPTIMIZER_STATE_KEYS: Mapping[str, str] = {"optimizer": "optimiser"}
SGD_MOMENTUM = 0.9


def create_adam(parameters: Iterable[Any], lr: float, weight_decay: float = 0) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, lr, weight_decay=weight_decay, fused=True)


def create_sgd(parameters: Iterable[Any], lr: float, weight_decay: float = 0) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr, momentum=SGD_MOMENTUM, weight_decay=weight_decay)


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Backpropagate the scalar `loss`, update the parameters and clear their gradients."""
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


class GradientAdapter(Adapter):
    """Takes `steps` gradient steps on each batch, and returns the logits that the last step was computed from.

    Override `loss`, or `update` if the loss is not a function of the logits alone. Both run with gradients enabled.
    """

    class Settings(Adapter.Settings):
        lr: LearningRate = 1e-4
        steps: StepCount = 1
        weight_decay: WeightDecay = 0

    trains: ClassVar[Trains] = Trains.HEAD
    batch_statistics: ClassVar[bool] = False
    create_optimizer = staticmethod(create_adam)
    prediction_order = PredictionOrder.BEFORE_UPDATE
    no_update_form = "source"
    state_keys = OPTIMIZER_STATE_KEYS

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "trains" in vars(cls) and "needs_backbone" not in vars(cls):
            cls.needs_backbone = cls.trains is not Trains.HEAD
        if "batch_statistics" in vars(cls) and "no_update_form" not in vars(cls):
            cls.no_update_form = "norm" if cls.batch_statistics and cls.trains is not Trains.HEAD else "source"

    def start(self) -> None:
        self.model = self._create_model()
        self.parameters = list(self.model.trainable_parameters.values())
        self.optimizer = self.create_optimizer(self.parameters, self.settings.lr, self.settings.weight_decay)
        self.counts["updates"] = 0

    def _create_model(self) -> AdaptableModel:
        return AdaptableModel(self.source, self.trains, self.batch_statistics)

    def export_model(self) -> nn.Module:
        return export_classifier(self.source, self.model)

    def step(self, batch: Batch) -> Tensor:
        return self._take_steps(batch)

    def _take_steps(self, batch: Batch) -> Tensor:
        with torch.enable_grad():
            for _ in range(self.settings.steps):
                logits: Tensor = self.model(batch)
                self.update(batch, logits)
        return logits

    def update(self, batch: Batch, logits: Tensor) -> None:
        """Take one gradient step, given the model's `logits` on `batch`, shape [batch_size, class_count]."""
        if (loss := self.loss(logits)) is not None:
            self.step_optimizer(loss)

    def loss(self, logits: Tensor) -> Tensor | None:
        """Return the scalar loss of `logits`, shape [batch_size, class_count], or None to skip the step."""
        raise NotImplementedError(f"{type(self).__name__} must define `loss` or `update`")

    def step_optimizer(self, loss: Tensor) -> None:
        """Take one optimizer step on the scalar `loss`, and count it in `counts["updates"]`."""
        step_optimizer(self.optimizer, loss)
        self.counts["updates"] += 1

    def select(self, selection_mask: Tensor) -> bool:
        """Add the true entries of the boolean `selection_mask` to `counts["selected"]`; return whether there is one."""
        selected_count = int(selection_mask.sum())
        self.counts["selected"] += selected_count
        return selected_count > 0

    def add_count(self, name: str, mask: Tensor) -> None:
        """Add the number of true entries of the boolean `mask` to `counts[name]`."""
        self.counts[name] += int(mask.sum())

    def reset_optimizer(self, is_reset: Tensor) -> None:
        """Clear the optimizer's state if `is_reset`, a boolean of shape [1], is true."""
        if is_reset:
            self.optimizer.state.clear()

    def flatten_parameters(self, tensors: Iterable[Tensor]) -> Tensor:
        """Concatenate one tensor for each of `parameters`, such as its gradient, to shape [value_count]."""
        return torch.cat([tensor.reshape(*self.stack_shape, -1) for tensor in tensors], dim=-1)


class ClassifierOnly(GradientAdapter):
    """Restricts an algorithm to the linear head, the FunOTTA paper's † form. List it first among the bases."""

    trains = Trains.HEAD
    batch_statistics = False
