"""Nearest-neighbor voting in a memory bank."""

from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from tta_bench.algorithms.parts.batch import Batch
from tta_bench.algorithms.parts.ensemble import BatchEnsembleProjection
from tta_bench.algorithms.parts.memory_bank import MemoryBank

NeighborCount = Annotated[int, Field(ge=1, description="Bank entries that vote on each image (R).")]
InverseTemperature = Annotated[float, Field(gt=0, description="Factor on cosines before the softmax (τ).")]


class Neighbors(NamedTuple):
    """The nearest bank entries of each image in a batch."""

    vectors: Tensor
    """The distinct entries, shape [entry_count, feature_count]."""
    weights: Tensor
    """`weights @ values` averages over each image's neighbors, shape [batch_size, entry_count]."""

    @classmethod
    def find(cls, bank: MemoryBank, batch: Batch, neighbor_count: int) -> Neighbors:
        """Search `bank` for `batch.features`. Settings that share the bank share the search."""

        def gather_neighbors() -> Neighbors:
            ranking = batch.once((bank, "ranking"), lambda: bank.find_nearest_indices(batch.features))
            bank_indices, neighbor_indices = ranking[:, :neighbor_count].unique(return_inverse=True)
            vectors = bank.vectors.index_select(0, bank_indices)
            weights = vectors.new_zeros(len(ranking), len(vectors))
            return cls(vectors, weights.scatter_(1, neighbor_indices, 1 / neighbor_indices.shape[1]))

        return batch.once((bank, "neighbors", neighbor_count), gather_neighbors)

    @torch.no_grad()
    def classify(
        self, ensemble: BatchEnsembleProjection, prototypes: Tensor, inverse_temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Classify the neighbors by their nearest prototypes.

        Returns:
            Each member's vote shares t, shape [member_count, batch_size, class_count], and the neighbors' mean
            probabilities o, shape [batch_size, class_count].
        """
        embeddings = ensemble(self.vectors).mT
        norms = torch.linalg.vector_norm(embeddings, dim=1, keepdim=True).clamp_(min=1e-12)
        cosines = prototypes.bmm(embeddings).div_(norms)
        probabilities = (inverse_temperature * cosines).softmax(dim=1)
        return self._count_votes(cosines), self.weights @ probabilities.mean(dim=0).T

    @torch.no_grad()
    def compute_votes(self, ensemble: BatchEnsembleProjection, prototypes: Tensor) -> Tensor:
        """Return only the votes of `classify`. They do not depend on the embeddings' norms, which are costly."""
        return self._count_votes(ensemble.compute_inner_products(prototypes, self.vectors))

    def _count_votes(self, scores: Tensor) -> Tensor:
        """Map [member_count, class_count, entry_count] to [member_count, batch_size, class_count]."""
        one_hot_labels = torch.zeros_like(scores).scatter_(1, scores.max(dim=1, keepdim=True).indices, 1)
        return (one_hot_labels @ self.weights.T).mT
