"""The ensemble of affine maps that TAST and FunOTTA train."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from tta_bench.algorithms.parts.memory_bank import ClassStatistics

EnsembleSize = Annotated[int, Field(ge=1, le=1000, description="Size of the ensemble (N).")]


class BatchEnsembleProjection(nn.Module):
    """Affine maps with a shared matrix: h_i(v) = gamma_i * U(alpha_i * v) + c_i.

    Args:
        feature_count: The input width. The output width, `embedding_size`, is a quarter of it.
        member_count: The number of maps.
        generator: Draws the initial parameters.
    """

    def __init__(self, feature_count: int, member_count: int, generator: torch.Generator) -> None:
        super().__init__()
        embedding_size = max(feature_count // 4, 1)

        def draw_parameter(row_count: int, column_count: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(row_count, column_count, generator=generator) * (2 / column_count) ** 0.5)

        self.U = draw_parameter(embedding_size, feature_count)
        self.alpha = draw_parameter(member_count, feature_count)
        self.gamma = draw_parameter(member_count, embedding_size)
        self.c = nn.Parameter(torch.zeros(member_count, embedding_size))

    def forward(self, vectors: Tensor) -> Tensor:
        """Map [vector_count, feature_count] to [member_count, vector_count, embedding_size]."""
        projected = _apply_linear_map(self.alpha.unsqueeze(1) * vectors, self.U)
        return torch.addcmul(self.c.unsqueeze(1), self.gamma.unsqueeze(1), projected)

    def embed(self, classes: ClassStatistics, vectors: Tensor, includes_sums: bool = False) -> tuple[Tensor, ...]:
        """Return the class prototypes, the embeddings of `vectors` and, if `includes_sums`, those of the class sums.

        The maps are affine, so a prototype is the embedding of its class's mean, and the bank is never projected.

        Returns:
            Unit vectors, shape [member_count, class_count or len(vectors), embedding_size]. The prototype of a class
            without entries is zero.
        """
        counts, inputs = classes.counts, torch.cat([classes.means, vectors])
        factors = counts.unsqueeze(1) if includes_sums else None
        embeddings = _UnitEmbeddings.apply(inputs, factors, self.U, self.alpha, self.gamma, self.c)
        prototypes, *others = embeddings.split([len(counts), len(vectors), len(counts)][: 2 + includes_sums], dim=1)
        return prototypes if counts.all() else prototypes * (counts > 0).unsqueeze(1), *others

    def compute_inner_products(self, prototypes: Tensor, vectors: Tensor) -> Tensor:
        """Return `prototypes @ self(vectors).mT`, by mapping the few prototypes back to the feature space."""
        directions = (self.gamma.unsqueeze(1) * prototypes) @ self.U * self.alpha.unsqueeze(1)
        return directions @ vectors.T + prototypes.bmm(self.c.unsqueeze(2))


class _UnitEmbeddings(torch.autograd.Function):
    """h_i(v) / ‖h_i(v)‖ for constant vectors v. Autograd's own backward pass takes three times as many operations.

    If there are `factors`, shape [factor_count, 1], the results for `factors * vectors[:factor_count]` are appended.
    They need no further product with U.
    """

    @staticmethod
    def forward(
        context: Any, vectors: Tensor, factors: Tensor | None, matrix: Tensor, alpha: Tensor, gamma: Tensor, c: Tensor
    ) -> Tensor:
        scaled, gamma = alpha.unsqueeze(1) * vectors, gamma.unsqueeze(1)
        projected = _apply_linear_map(scaled, matrix)
        if factors is not None:
            projected = torch.cat([projected, projected[:, : len(factors)] * factors], dim=1)
        embeddings = torch.addcmul(c.unsqueeze(1), gamma, projected)
        norms = torch.linalg.vector_norm(embeddings, dim=2, keepdim=True).clamp_(min=1e-12)
        context.save_for_backward(vectors, factors, matrix, gamma, scaled, projected, norms, embeddings.div_(norms))
        return embeddings

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        vectors, factors, matrix, gamma, scaled, projected, norms, unit_embeddings = context.saved_tensors
        radial_part = (gradient * unit_embeddings).sum(dim=2, keepdim=True)
        gradient = torch.addcmul(gradient, radial_part, unit_embeddings, value=-1).div_(norms)  # of h_i(v)
        c_gradient, gamma_gradient = gradient.sum(dim=1), (gradient * projected).sum(dim=1)
        if factors is not None:
            gradient, appended_gradient = gradient.split([len(vectors), len(factors)], dim=1)
            gradient[:, : len(factors)].addcmul_(appended_gradient, factors)
        gradient = (gradient * gamma).flatten(0, 1)  # of U(alpha_i * v)
        alpha_gradient = gradient.mm(matrix).view_as(scaled).mul_(vectors).sum(dim=1)
        return None, None, gradient.T.mm(scaled.flatten(0, 1)), alpha_gradient, gamma_gradient, c_gradient


def _apply_linear_map(inputs: Tensor, matrix: Tensor) -> Tensor:
    # This product dominates the run time. On AMD processors with AVX-512, oneDNN computes it up to twice as fast as
    # torch's default. With AVX2 it is slower.
    if inputs.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return linear(inputs.to_mkldnn(), matrix).to_dense()
    return linear(inputs, matrix)
