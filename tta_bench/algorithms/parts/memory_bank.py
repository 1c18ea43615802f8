"""Memory banks of target features, and the two filters that bound their size."""

from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, PositiveInt
from torch import Tensor, nn

from tta_bench.algorithms.parts.kmeans import fit_kmeans
from tta_bench.algorithms.parts.losses import compute_softmax_entropy, normalize_l2
from tta_bench.algorithms.parts.state import Stateful


def _parse_unbounded_size(raw_value: Any) -> Any:
    return None if str(raw_value).lower() in {"inf", ".inf", "∞", "none", "all"} else raw_value


BankSize = Annotated[
    PositiveInt | None,
    BeforeValidator(_parse_unbounded_size),
    Field(description="Entries kept for each class or cluster (M); null keeps all."),
]
BANK_SIZES = [20, 50, 100, None]


class MemoryBank(Stateful):
    """Feature vectors in order of insertion, with a nearest-neighbor search.

    Args:
        initial_vectors: Shape [class_count, feature_count].
    """

    state_keys = {"_norms": "_lengths", "_top_k": "_depth"}

    def __init__(self, initial_vectors: Tensor) -> None:
        self._vectors = initial_vectors.detach().clone()
        self._norms = initial_vectors.norm(dim=1)
        self._count = len(initial_vectors)
        self._top_k = 1

    def __len__(self) -> int:
        return self._count

    @property
    def vectors(self) -> Tensor:
        """Shape [len(self), feature_count]."""
        return self._vectors[: self._count]

    def append(self, vectors: Tensor) -> None:
        """Add `vectors`, shape [batch_size, feature_count]."""
        start, self._count = self._count, self._count + len(vectors)
        if self._count > len(self._vectors):  # over-allocate, so that an unbounded bank is not copied on every batch
            buffer = vectors.new_zeros(self._count + start // 4, vectors.shape[1])
            buffer[:start] = self._vectors[:start]
            self._vectors = buffer
        self._vectors[start : self._count] = vectors
        self._norms = torch.cat([self._norms, vectors.norm(dim=1)])

    def keep_entries(self, indices: Tensor) -> None:
        """Discard every entry whose index is not in `indices`."""
        self._vectors[: len(indices)] = self.vectors.index_select(0, indices)
        self._norms, self._count = self._norms.index_select(0, indices), len(indices)

    def reserve_top_k(self, neighbor_count: int) -> None:
        """Make searches return at least `neighbor_count` indices. Settings that share a bank share one search."""
        self._top_k = max(self._top_k, neighbor_count)

    def find_nearest_indices(self, queries: Tensor) -> Tensor:
        """Return the entries nearest to each query by cosine similarity, nearest first, shape [len(queries), top_k]."""
        similarity: Tensor = (self.vectors @ normalize_l2(queries).T).T / self._norms.clamp(min=1e-12)
        # Far below the resolution of float32, so it only breaks ties, in favor of the older entry.
        tie_breaker = torch.arange(len(self), dtype=torch.float64, device=queries.device) * 1e-15
        return (similarity - tie_breaker).topk(min(self._top_k, len(self)), dim=1).indices


class ClassStatistics(Stateful):
    """The pseudo-labels of a bank's entries, with each class's entry count and vector sum.

    Args:
        initial_vectors: Shape [class_count, feature_count].
        labels: Their pseudo-labels, shape [class_count].
    """

    def __init__(self, initial_vectors: Tensor, labels: Tensor) -> None:
        self.labels = labels
        self.counts, self.sums = _sum_by_class(initial_vectors, labels, len(initial_vectors))

    @property
    def means(self) -> Tensor:
        """Shape [class_count, feature_count]; zero for a class without entries."""
        return self.sums / self.counts.clamp(min=1)[:, None]

    def sync_with_bank(self, bank: MemoryBank, labels: Tensor, kept_indices: Tensor | None) -> None:
        """Update the per-class counts and sums after `bank` was appended to and filtered.

        Args:
            bank: The updated memory bank.
            labels: Pseudo-labels of the appended entries, shape [batch_size].
            kept_indices: Indices that the filter retained, or None if it retained every entry.
        """
        self.labels = torch.cat([self.labels, labels])
        if kept_indices is None:
            counts, sums = _sum_by_class(bank.vectors[-len(labels) :], labels, len(self.sums))
            self.counts, self.sums = self.counts + counts, self.sums + sums
        else:
            self.labels = self.labels.index_select(0, kept_indices)
            self.counts, self.sums = _sum_by_class(bank.vectors, self.labels, len(self.sums))


def _sum_by_class(vectors: Tensor, labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    membership = vectors.new_zeros(len(labels), class_count).scatter_(1, labels.unsqueeze(1), 1)
    return membership.sum(dim=0), membership.T @ vectors


def select_lowest_per_group(scores: Tensor, groups: Tensor, group_count: int, size: int) -> Tensor:
    """Return the sorted indices of the `size` lowest `scores` in each group. Ties favor the lower index.

    Args:
        scores: Shape [entry_count].
        groups: Each entry's group index, shape [entry_count].
        group_count: The number of groups.
        size: The most entries to select from one group.
    """
    order = scores.argsort(stable=True)
    sorted_groups = groups.index_select(0, order).unsqueeze(0)
    membership = groups.new_zeros(group_count, len(groups)).scatter_(0, sorted_groups, 1)
    rank_in_group = torch.empty_like(order).scatter_(0, order, membership.cumsum(dim=1).gather(0, sorted_groups)[0])
    return (rank_in_group <= size).nonzero().squeeze(1)


class EntropyFilteredBank(MemoryBank):
    """Keeps the lowest-entropy entries of each predicted class.

    Args:
        head: The source classifier, whose weight vectors are the initial entries.
        size: Entries kept for each class, or None for all.
        normalizes: Whether entries are stored as unit vectors.
    """

    state_keys = {"normalizes": "normalised"}

    def __init__(self, head: nn.Linear, size: int | None, normalizes: bool = False) -> None:
        weights = head.weight.detach()
        logits = head(weights).detach()
        super().__init__(normalize_l2(weights) if normalizes else weights)
        self.size, self.normalizes = size, normalizes
        self.classes = ClassStatistics(self.vectors, logits.argmax(dim=1))
        self.entropies = compute_softmax_entropy(logits)

    def update(self, features: Tensor, logits: Tensor) -> None:
        """Add `features` [batch_size, feature_count], labeled by `logits` [batch_size, class_count], and filter."""
        self.append(normalize_l2(features) if self.normalizes else features)
        labels, kept_indices = logits.argmax(dim=1), None
        if self.size is not None:
            entropies = torch.cat([self.entropies, compute_softmax_entropy(logits)])
            groups = torch.cat([self.classes.labels, labels])
            kept_indices = select_lowest_per_group(entropies, groups, logits.shape[1], self.size)
            self.entropies = entropies.index_select(0, kept_indices)
            self.keep_entries(kept_indices)
        self.classes.sync_with_bank(self, labels, kept_indices)


class PrototypeClassifier(EntropyFilteredBank):
    """T3A's classifier: a class's prototype is the normalized sum of its entries' unit vectors."""

    def __init__(self, head: nn.Linear, size: int | None) -> None:
        super().__init__(head, size, normalizes=True)

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        """Call `update`, and return the prototypes' logits for `features`, shape [batch_size, class_count]."""
        self.update(features, logits)
        if self.size is None:  # no entry is ever removed from the sums, so the vectors are not needed
            self.keep_entries(self.classes.labels[:0])
        return features @ normalize_l2(self.classes.sums).T


class KMeansFilteredBank(MemoryBank):
    """FunOTTA's dynamic filter: keeps the entries nearest to each k-means center (Eqs. 4 and 5).

    Args:
        initial_vectors: The initial entries and centers, shape [class_count, feature_count].
        size: Entries kept for each cluster, or None for all.
        generator: Draws the entries that initialize k-means, as in the release. If None, the last centers do.
    """

    state_keys = {"centers": "centres"}

    def __init__(self, initial_vectors: Tensor, size: int | None, generator: torch.Generator | None) -> None:
        super().__init__(initial_vectors)
        self.size, self.generator = size, generator
        self.centers = initial_vectors.detach().clone()

    def get_initial_centers(self) -> Tensor:
        """Return the initial k-means centers, shape [class_count, feature_count]."""
        if self.generator is None:
            return self.centers
        indices = torch.randperm(len(self), generator=self.generator)
        return self.vectors[indices.repeat(len(self.centers))[: len(self.centers)]]

    def update(self, vectors: Tensor) -> Tensor | None:
        """Add `vectors` [batch_size, feature_count], filter, and return the kept indices, or None if all are kept."""
        self.append(vectors)
        if self.size is None:
            return None
        max_iterations, tolerance = (100, 0.0) if self.generator is None else (1000, 1e-4)
        self.centers, clusters = fit_kmeans(self.vectors, self.get_initial_centers(), max_iterations, tolerance)
        distances = (self.vectors - self.centers.index_select(0, clusters)).norm(dim=1)
        if self.size == 1:  # both entries of a pair are equally far from its center; keep the older despite rounding
            distances[clusters.bincount()[clusters] == 2] = 0
        kept_indices = select_lowest_per_group(distances, clusters, len(self.centers), self.size)
        self.keep_entries(kept_indices)
        return kept_indices
