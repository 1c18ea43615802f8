"""What each value of a sweep file's `protocol` key means."""

from dataclasses import dataclass
from typing import Literal

Protocol = Literal["default", "paper"]


@dataclass(frozen=True)
class ProtocolSpec:
    """The choices that a protocol makes.

    Attributes:
        crop: The fundus crop, unless `dataset.crop` is set.
        augment: When training augments fundus images, unless `augment` is set.
        groups_by_patient: Whether a patient's images stay in one fold.
        groups_near_duplicates: Whether near-duplicates stay in one fold. Images with equal pixels always do.
        uses_published_splits: Whether the FunOTTA authors' source splits are used where their files are present.
        corrects_datasets: Whether known faults of the public datasets are corrected, which changes their image counts.
    """

    crop: Literal["threshold", "disc"]
    augment: Literal["before-preprocessing", "after-preprocessing"]
    groups_by_patient: bool
    groups_near_duplicates: bool
    uses_published_splits: bool
    corrects_datasets: bool


PROTOCOLS: dict[str, ProtocolSpec] = {
    "default": ProtocolSpec(
        crop="disc",
        augment="after-preprocessing",
        groups_by_patient=True,
        groups_near_duplicates=True,
        uses_published_splits=False,
        corrects_datasets=True,
    ),
    "paper": ProtocolSpec(
        crop="threshold",
        augment="before-preprocessing",
        groups_by_patient=False,
        groups_near_duplicates=False,
        uses_published_splits=True,
        corrects_datasets=False,
    ),
}
