"""Stratified folds that keep each patient, and the copies of each image, in one fold."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from tta_bench.core.arrays import IntArray
from tta_bench.core.hashing import derive_seed

FOLD_COUNT = 5


def assign_group_ids(pixel_hashes: NDArray[np.bytes_], patients: NDArray[np.str_] | None = None) -> IntArray:
    """Return a group id for each image, equal for images that are linked by equal pixels or a patient.

    Args:
        pixel_hashes: Shape [image_count].
        patients: Patient ids, "" where unknown, shape [image_count]. None ignores patients.
    """
    columns: list[np.ndarray] = [pixel_hashes] if patients is None else [pixel_hashes, patients]
    return label_components(len(pixel_hashes), [link_equal_values(column) for column in columns])


def link_equal_values(values: np.ndarray) -> IntArray:
    """Return index pairs, shape [pair_count, 2], that link each non-empty string to its first occurrence."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    pairs: IntArray = np.column_stack([np.arange(len(values)), first_indices[inverse]])
    return pairs[np.strings.str_len(values) > 0]


def label_components(node_count: int, edge_lists: Sequence[IntArray]) -> IntArray:
    """Return each node's connected component, numbered by first node. Each edge list has shape [edge_count, 2]."""
    edges = np.concatenate(edge_lists)
    graph = coo_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(node_count, node_count))
    component_ids: IntArray = connected_components(graph, directed=False)[1]
    return component_ids


def assign_folds(labels: IntArray, group_ids: IntArray, seed: int) -> IntArray:
    """Return each image's fold. Groups are assigned, largest first, to the fold with the fewest of their classes.

    scikit-learn's StratifiedGroupKFold does the same, but rejects a site whose classes all have fewer images than
    folds, and its random draws have changed between releases, which would change stored results under one key.

    Args:
        labels: Class indices, shape [image_count].
        group_ids: Consecutive ids from 0, shape [image_count].
        seed: The sweep's seed.
    """
    group_counts = np.zeros((group_ids.max() + 1, labels.max() + 1))
    np.add.at(group_counts, (group_ids, labels), 1)
    class_shares = group_counts / group_counts.sum(axis=0).clip(min=1)
    order = np.random.default_rng(derive_seed("folds", seed)).permutation(len(group_counts))
    order = order[np.argsort(-group_counts.sum(axis=1)[order], kind="stable")]
    fold_counts = np.zeros((FOLD_COUNT, group_counts.shape[1]))
    group_folds = np.empty(len(group_counts), dtype=np.int64)
    for group_id in order:
        fold = np.lexsort((fold_counts.sum(axis=1), fold_counts @ class_shares[group_id]))[0]
        fold_counts[fold] += group_counts[group_id]
        group_folds[group_id] = fold
    return group_folds[group_ids]


def make_validation_mask(labels: IntArray, group_ids: IntArray, seed: int) -> NDArray[np.bool_]:
    """Return a boolean mask of shape [image_count] that selects the validation fold.

    The validation fold is fold `FOLD_COUNT - 1`. If it holds every image of a class, the smallest group with that class
    moves to the training set, so every class is trained on. The arguments are those of `assign_folds`.
    """
    mask: NDArray[np.bool_] = np.equal(assign_folds(labels, group_ids, seed), FOLD_COUNT - 1)
    group_sizes = np.bincount(group_ids)
    for label in np.setdiff1d(labels, labels[~mask]):
        if mask[labels == label].all():
            candidates = group_ids[labels == label]
            mask &= group_ids != candidates[group_sizes[candidates].argmin()]
    return mask
