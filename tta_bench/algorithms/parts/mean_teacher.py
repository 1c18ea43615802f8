"""Weight averaging and the consistency losses of self-training algorithms."""

from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from tta_bench.algorithms.parts.losses import compute_soft_cross_entropy
from tta_bench.algorithms.parts.optimizer_choice import OptimizerChoiceAdapter
from tta_bench.algorithms.parts.trainable import AdaptableModel


@torch.no_grad()
def average_parameters(parameters: Iterable[Tensor], others: Iterable[Tensor], momentum: float) -> None:
    """Set each of `parameters` to `momentum * parameter + (1 - momentum) * other`, in place."""
    torch._foreach_lerp_(list(parameters), list(others), 1 - momentum)


def compute_cross_entropy(target_logits: Tensor, logits: Tensor) -> Tensor:
    """Return the cross-entropy of two logit tensors [batch_size, class_count], shape [batch_size]."""
    return compute_soft_cross_entropy(target_logits.softmax(dim=1), logits.log_softmax(dim=1))


def compute_symmetric_cross_entropy(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Return the mean of the cross-entropies in both directions, shape [batch_size]."""
    return (compute_cross_entropy(logits, other_logits) + compute_cross_entropy(other_logits, logits)) / 2


class MeanTeacherAdapter(OptimizerChoiceAdapter):
    """Keeps a `teacher` whose parameters are an exponential moving average of the student's (`model`)."""

    class Settings(OptimizerChoiceAdapter.Settings):
        teacher_momentum: Annotated[float, Field(ge=0, le=1, description="Momentum of the teacher's weights.")] = 0.999

    def start(self) -> None:
        super().start()
        self.teacher = AdaptableModel(self.source, self.trains, self.batch_statistics)

    def step_optimizer(self, loss: Tensor) -> None:
        """Update the student, then the teacher."""
        super().step_optimizer(loss)
        average_parameters(self.teacher.trainable_parameters.values(), self.parameters, self.settings.teacher_momentum)
