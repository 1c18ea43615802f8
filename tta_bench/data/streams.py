"""The orders in which target images arrive. Labels may determine the order, but no algorithm receives them."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from tta_bench.core.arrays import IntArray
from tta_bench.core.config import StrictModel
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import derive_seed

_TIME_SLOT_COUNT = 10


class StreamSpec(StrictModel):
    """An entry of a sweep file's `streams` key."""

    shorthand = "name"

    name: Literal["shuffled", "correlated", "sorted", "prevalence", "mixed", "continual"] = "shuffled"
    concentration: float = Field(
        0.1, ge=1e-3, description="`correlated`: lower concentrates each class in fewer time slots."
    )
    shares: list[NonNegativeFloat] = Field([], description="`prevalence`: each class's share; equal if not given.")

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for option, stream_name in {"concentration": "correlated", "shares": "prevalence"}.items():
            if option in self.model_fields_set and self.name != stream_name:
                raise InputError(f"{option} belongs to the stream {stream_name!r}")
        return self

    @property
    def spans_sites(self) -> bool:
        return self.name in {"mixed", "continual"}

    @property
    def title(self) -> str:
        if self.name == "correlated":
            return f"correlated {self.concentration:g}"
        return " ".join([self.name, ":".join(f"{share:g}" for share in self.shares)]).strip()

    def make_batch_indices(
        self, labels: IntArray, site_indices: IntArray, seed: int, batch_size: int
    ) -> list[IntArray]:
        """Return the image indices of each batch. Each image occurs once, except those that `prevalence` omits.

        Args:
            labels: Class indices, shape [image_count].
            site_indices: Each image's site, shape [image_count].
            seed: The sweep's seed.
            batch_size: The maximum length of a batch. No batch of a `continual` stream spans two sites.
        """
        rng = np.random.default_rng(derive_seed("stream", seed))
        order: IntArray = rng.permutation(len(labels))
        segments = [order]
        if self.name == "sorted":
            segments = [order[np.argsort(rng.permutation(labels.max() + 1)[labels[order]], kind="stable")]]
        elif self.name == "correlated":
            segments = [self._correlate_labels(order, labels[order], rng)]
        elif self.name == "prevalence":
            segments = [self._resample_prevalence(order, labels[order], rng)]
        elif self.name == "continual":
            segments = [order[site_indices[order] == site_index] for site_index in np.unique(site_indices)]
        return [
            segment[start : start + batch_size] for segment in segments for start in range(0, len(segment), batch_size)
        ]

    def _correlate_labels(self, order: IntArray, labels: IntArray, rng: np.random.Generator) -> IntArray:
        """Each class is spread over ten time slots by a Dirichlet draw. Within a slot the order stays random."""
        slots = np.empty(len(order), dtype=np.int64)
        for label in np.unique(labels):
            class_mask = labels == label
            slots[class_mask] = rng.choice(
                _TIME_SLOT_COUNT, class_mask.sum(), p=rng.dirichlet([self.concentration] * _TIME_SLOT_COUNT)
            )
        return order[np.argsort(slots, kind="stable")]

    def _resample_prevalence(self, order: IntArray, labels: IntArray, rng: np.random.Generator) -> IntArray:
        """Return the largest subset that has the requested shares, among the classes present."""
        present_labels, counts = np.unique(labels, return_counts=True)
        shares = np.array(self.shares)[present_labels] if self.shares else np.ones(len(present_labels))
        if not shares.any():
            raise InputError(f"the stream {self.title!r} gives no share to any class that the site has")
        kept_counts = np.ceil(shares * (counts[shares > 0] / shares[shares > 0]).min() - 1e-9).astype(int)
        kept_indices = [
            order[labels == label][:count] for label, count in zip(present_labels, kept_counts, strict=True)
        ]
        return rng.permutation(np.concatenate(kept_indices))
