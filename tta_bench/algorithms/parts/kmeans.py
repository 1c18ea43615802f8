"""Lloyd's algorithm, with the stopping rules and tie-breaking that FunOTTA specifies."""

import torch
from torch import Tensor


def fit_kmeans(points: Tensor, centers: Tensor, max_iterations: int, tolerance: float) -> tuple[Tensor, Tensor]:
    """Cluster `points`. An empty cluster keeps its center.

    Args:
        points: Shape [point_count, feature_count].
        centers: The initial centers, shape [cluster_count, feature_count].
        max_iterations: The most iterations to run.
        tolerance: Stop when the square of the centers' summed displacement is at most this.

    Returns:
        The final centers, and each point's last cluster index, shape [point_count].
    """
    identity = torch.eye(len(centers), dtype=points.dtype, device=points.device)
    for _ in range(max_iterations):
        # ‖x - c‖² without the term ‖x‖², which is equal for all centers
        distances = torch.addmm((centers * centers).sum(dim=1, keepdim=True), centers, points.T, alpha=-2)
        clusters = distances.min(dim=0).indices
        membership = identity.index_select(0, clusters).T
        counts = membership.sum(dim=1, keepdim=True)
        previous_centers, centers = centers, torch.where(counts.bool(), membership @ points / counts, centers)
        if float((centers - previous_centers).norm(dim=1).sum()) ** 2 <= tolerance:
            break
    return centers, clusters
