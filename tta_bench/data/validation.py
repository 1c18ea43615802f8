"""The validation stage of `check` and of a sweep: no target may share an image or a patient with other data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tta_bench.core.arrays import IntArray
from tta_bench.core.errors import InputError, format_error_list
from tta_bench.data.identity import ImageSet, find_image_groups, match_images, match_patients
from tta_bench.data.patients import PatientIdScope

VERSION = 1
"""Covers which images count as overlap, and which of them are dropped."""

OverlapPolicy = Literal["refuse", "drop"]
type ReferenceRole = Literal["source", "checkpoint", "target"]

_MAX_LISTED_PATIENTS = 10


@dataclass(frozen=True, eq=False)
class Overlap:
    """The images of one target that another set of images has too, or whose patients it has.

    Attributes:
        target: The target's name.
        reference: The name of the other set.
        reference_role: What the other set is.
        kind: `image` for copies and near-duplicates, `patient` for equal patient ids.
        indices: The overlapping images, as sorted indices into the target.
        descriptions: One line for each overlapping image, or for each overlapping patient.
    """

    target: str
    reference: str
    reference_role: ReferenceRole
    kind: Literal["image", "patient"]
    indices: IntArray
    descriptions: list[str]

    @property
    def summary(self) -> str:
        reference = {
            "source": f"the source site {self.reference!r}",
            "checkpoint": f"the training data of the checkpoint {self.reference}",
            "target": f"the target {self.reference!r}",
        }[self.reference_role]
        return f"the target {self.target!r} shares {len(self.descriptions)} {self.kind}(s) with {reference}"


@dataclass(frozen=True, eq=False)
class ValidationResult:
    """The findings of `validate_sites`.

    Attributes:
        overlaps: Every overlap, whether it is refused or dropped.
        dropped_indices: For each target's name, the sorted indices of the images that must not be used.
        errors: The reasons to refuse the sweep.
        notes: What is dropped, for the user.
    """

    overlaps: list[Overlap]
    dropped_indices: dict[str, IntArray]
    errors: list[str]
    notes: list[str]

    def raise_for_errors(self) -> None:
        if self.errors:
            raise InputError("\n".join(self.errors))


def validate_sites(
    source: Sequence[ImageSet],
    targets: Sequence[ImageSet],
    checkpoints: Sequence[ImageSet] = (),
    *,
    overlap: OverlapPolicy,
    patient_ids: PatientIdScope,
) -> ValidationResult:
    """Compare each target with the source sites, the checkpoints' training images and the targets before it.

    Args:
        source: The source sites.
        targets: The target sites. Of two that overlap, the earlier one keeps its images.
        checkpoints: The training images of the checkpoints that the sweep evaluates.
        overlap: `refuse` makes each overlap an error. `drop` removes the overlapping images from the target, together
            with their copies and the other images of their patients.
        patient_ids: `local` means that equal ids in two sites are different patients.
    """
    result = ValidationResult([], {}, [], [])
    references: list[tuple[ReferenceRole, ImageSet]] = [("source", images) for images in source]
    references += [("checkpoint", images) for images in checkpoints]
    for target in targets:
        overlaps = [
            finding
            for role, reference in references
            if not (role == "target" and target.origin and target.origin == reference.origin)
            for finding in _find_overlaps(target, reference, role, patient_ids)
        ]
        references.append(("target", target))
        result.overlaps.extend(overlaps)
        result.dropped_indices[target.name] = np.empty(0, np.int64)
        if overlap == "refuse":
            result.errors.extend(map(_format_refusal, overlaps))
        elif overlaps:
            _drop_overlaps(target, overlaps, result)
    return result


def _find_overlaps(
    target: ImageSet, reference: ImageSet, role: ReferenceRole, patient_ids: PatientIdScope
) -> Iterator[Overlap]:
    def describe(index: int, relation: str, reference_index: int) -> str:
        other = reference.paths[reference_index] if reference.paths else "a training image"
        return f"{target.paths[index] if target.paths else f'image {index}'} {relation} {other}"

    matches = match_images(target, reference)
    if len(indices := np.flatnonzero(matches >= 0)):
        descriptions = sorted(describe(index, "is a copy of", matches[index]) for index in indices.tolist())
        yield Overlap(target.name, reference.name, role, "image", indices, descriptions)
    if patient_ids == "global":
        matches = match_patients(target, reference)
        if len(indices := np.flatnonzero(matches >= 0)):
            first_indices = indices[np.unique(matches[indices], return_index=True)[1]]
            descriptions = sorted(
                describe(index, "has the patient id of", matches[index]) for index in first_indices.tolist()
            )
            yield Overlap(target.name, reference.name, role, "patient", indices, descriptions)


def _format_refusal(overlap: Overlap) -> str:
    advice = f"remove them, or write `overlap: drop` under `dataset` to leave them out of {overlap.target!r}"
    if overlap.kind == "image":
        return format_error_list(f"{overlap.summary}; {advice}", overlap.descriptions)
    advice += ". If each site assigns its own patient ids, write `patient_ids: local` there instead. For example"
    return format_error_list(f"{overlap.summary}; {advice}", overlap.descriptions[:_MAX_LISTED_PATIENTS])


def _drop_overlaps(target: ImageSet, overlaps: Sequence[Overlap], result: ValidationResult) -> None:
    group_ids = find_image_groups([target])
    overlapping_indices = np.concatenate([overlap.indices for overlap in overlaps])
    dropped_indices = np.flatnonzero(np.isin(group_ids, group_ids[overlapping_indices]))
    result.dropped_indices[target.name] = dropped_indices
    summaries = [overlap.summary for overlap in overlaps]
    if len(dropped_indices) < len(target):
        headline = f"`overlap: drop` leaves out {len(dropped_indices)} of the {len(target)} images of {target.name!r}"
        result.notes.append(format_error_list(headline, summaries))
        return
    headline = f"`overlap: drop` would remove every image of the site {target.name!r}"
    if any(overlap.kind == "patient" for overlap in overlaps):
        headline += "; if each site assigns its own patient ids, write `patient_ids: local` under `dataset`"
    result.errors.append(format_error_list(headline, summaries))
