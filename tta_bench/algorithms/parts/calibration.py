"""Bias-corrected temperature scaling (Alexandari et al., 2020)."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy


@torch.enable_grad()
def fit_temperature_and_bias(logits: Tensor, labels: Tensor, fit_bias: bool = True) -> tuple[Tensor, Tensor]:
    """Fit `scale` and `biases` to maximize the likelihood of `scale * logits + biases`.

    Args:
        logits: Shape [example_count, class_count].
        labels: Class indices, shape [example_count].
        fit_bias: If False, the biases stay 0, which is plain temperature scaling.

    Returns:
        The scalar scale, which is the inverse temperature, and the biases, shape [class_count].
    """
    inputs, targets = logits.detach().cpu().double(), labels.cpu()
    log_scale, biases = (inputs.new_zeros(shape, requires_grad=True) for shape in ((), inputs.shape[1:]))
    optimizer = torch.optim.LBFGS(
        [log_scale, biases] if fit_bias else [log_scale], max_iter=100, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        # A weak L2 penalty keeps the fit finite when a class is absent or the set is separable.
        penalty = (log_scale.square() + 0.1 * biases.square().sum()) / 2
        loss = (cross_entropy(log_scale.exp() * inputs + biases, targets, reduction="sum") + penalty) / len(inputs)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return log_scale.detach().exp().to(logits), biases.detach().to(logits)
