"""Per-sample losses and vector operations. Each reduces or normalizes the last dimension."""

import torch
from torch import Tensor


def compute_softmax_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of `softmax(logits)` in nats: [..., class_count] to [...]."""
    log_probabilities = logits.log_softmax(dim=-1)
    return -(log_probabilities.exp() * log_probabilities).sum(dim=-1)


def compute_soft_cross_entropy(targets: Tensor, log_probabilities: Tensor) -> Tensor:
    """Return the cross-entropy against the distributions `targets`: [..., class_count] to [...]."""
    return -(targets * log_probabilities).sum(dim=-1)


def compute_kl_divergence(log_q: Tensor, log_p: Tensor) -> Tensor:
    """Return KL(q ‖ p) from log-probabilities: [..., class_count] to [...]."""
    return (log_q.exp() * (log_q - log_p)).sum(dim=-1)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where the boolean `mask` is true, or 0 if it is nowhere: [..., count] to [..., 1]."""
    return (values * (mask / mask.sum(dim=-1, keepdim=True).clamp(min=1))).sum(dim=-1, keepdim=True)


def normalize_l2(vectors: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / norms.clamp(min=1e-12)


def update_ema(average: Tensor | None, value: Tensor, momentum: float = 0.9) -> Tensor:
    """Return the next exponential moving average. If `average` is None, it starts at `value`."""
    return value if average is None else momentum * average + (1 - momentum) * value


def update_masked_ema(average: Tensor | None, value: Tensor, is_updated: Tensor) -> Tensor:
    """Apply `update_ema` where the boolean `is_updated` is true. An average that has not started is None or NaN."""
    if average is None:
        average = torch.full_like(value, torch.nan)
    return torch.where(is_updated, torch.where(average.isnan(), value, update_ema(average, value)), average)
