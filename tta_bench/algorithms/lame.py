from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from tta_bench.algorithms import Adapter, Batch, algorithms
from tta_bench.algorithms.parts.declarations import PredictionOrder
from tta_bench.algorithms.parts.losses import normalize_l2
from tta_bench.algorithms.parts.trainable import Trains

_MAX_ITERATIONS, _TOLERANCE = 100, 1e-6


@algorithms.register("lame")
class Lame(Adapter):
    """Correct a batch's probabilities so that neighbours in feature space agree (Boudiaf et al., 2022).

    The authors' default affinity is `rbf`; here it is `knn`. The `rbf` and `linear` affinities connect every pair of
    images, so with few classes their sum outweighs the model's probabilities and often gives a whole batch one class.
    With `knn`, each image has only k neighbours, and a batch of one keeps the source model's prediction.

    With k = 1 or a batch of one, the bandwidth of `rbf` is zero and the authors' formula is undefined. Here, only equal
    features are connected in that case. The iteration stops when the probabilities converge.
    """

    class Settings(Adapter.Settings):
        neighbours: int = Field(5, ge=1, description="Neighbours (k) for `knn`, or for the bandwidth of `rbf`.")
        affinity: Literal["knn", "rbf", "linear"] = Field("knn", description="The affinity between two features.")
        symmetric: bool = Field(False, description="Whether to average the affinity matrix with its transpose.")

    display_name = "LAME"
    version = 2
    grid = {"affinity": ["knn", "rbf", "linear"], "neighbours": [1, 3, 5]}
    needs_backbone = False
    returns_logits = False
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.STATELESS
    no_update_form = "source"
    matches_official_code = True
    export_limitation = "it learns nothing, and solves an optimization problem for each batch"

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return state

    def step(self, batch: Batch) -> Tensor:
        affinity = self.compute_affinity(normalize_l2(batch.features))
        if self.settings.symmetric:
            affinity = (affinity + affinity.T) / 2
        unary: Tensor = (self.source.head(batch.features).softmax(dim=1) + 1e-10).log()
        probabilities = unary.softmax(dim=1)
        for _ in range(_MAX_ITERATIONS):
            previous, probabilities = probabilities, (unary + affinity @ probabilities).softmax(dim=1)
            if (probabilities - previous).abs().max() < _TOLERANCE:
                break
        return probabilities

    def compute_affinity(self, features: Tensor) -> Tensor:
        """Return the affinity matrix [batch_size, batch_size] of unit-norm `features` [batch_size, feature_count]."""
        batch_size, neighbor_count = len(features), self.settings.neighbours
        if self.settings.affinity == "linear":
            return features @ features.T
        # The matrix product's rounding would leave a nonzero distance from a feature to itself.
        distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
        if self.settings.affinity == "rbf":
            bandwidth = distances.sort(dim=1).values[:, min(neighbor_count, batch_size) - 1].mean()
            return (-((distances / bandwidth.clamp(min=1e-12)) ** 2) / 2).exp()
        nearest = distances.fill_diagonal_(torch.inf).topk(min(neighbor_count, batch_size - 1), largest=False)
        return torch.zeros_like(distances).scatter_(1, nearest.indices, 1)
