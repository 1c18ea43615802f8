"""Image identity and patient identity, within one set of images and between two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.arrays import IntArray
from tta_bench.core.hashing import hash_json
from tta_bench.data.images.near_duplicates import SignatureArray, find_near_duplicate_pairs
from tta_bench.data.patients import get_patient_key
from tta_bench.data.sites import Site
from tta_bench.data.splits import label_components, link_equal_values

type HashArray = NDArray[np.bytes_]


@dataclass(frozen=True, eq=False)
class ImageSet:
    """The identities of a site's images, or of a checkpoint's training images.

    Attributes:
        name: The name of the site or the checkpoint.
        file_hashes: Shape [image_count].
        pixel_hashes: Hashes of the preprocessed pixels, shape [image_count].
        signatures: Near-duplicate signatures, shape [image_count, SIGNATURE_BYTES], or None if unknown.
        patient_hashes: The result of `hash_patient_ids`, shape [image_count], or None if unknown.
        paths: The image files, for messages. Empty for a checkpoint.
        origin: See `Site.origin`.
    """

    name: str
    file_hashes: HashArray
    pixel_hashes: HashArray
    signatures: SignatureArray | None
    patient_hashes: HashArray | None = None
    paths: Sequence[str] = ()
    origin: str = ""

    @classmethod
    def from_site(cls, site: Site, pixel_hashes: HashArray, signatures: SignatureArray | None) -> Self:
        patient_hashes = hash_patient_ids(site.patients)
        return cls(site.name, site.file_hashes, pixel_hashes, signatures, patient_hashes, site.paths, site.origin)

    def __len__(self) -> int:
        return len(self.file_hashes)

    def get_patient_hashes(self) -> HashArray:
        """Return `patient_hashes`, with b"" for every image if they are unknown."""
        return np.zeros(len(self), "S1") if self.patient_hashes is None else self.patient_hashes


def hash_patient_ids(patients: NDArray[np.str_]) -> HashArray:
    """Return a hash of each id's `get_patient_key`, and b"" for an unknown patient, shape [image_count]."""
    unique_ids, inverse = np.unique(patients, return_inverse=True)
    keys = map(get_patient_key, unique_ids.tolist())
    hashes = [hash_json("patient", key) if key else "" for key in keys]
    return np.array(hashes, dtype=np.bytes_)[inverse]


def find_image_groups(image_sets: Sequence[ImageSet], by_patient: bool = True) -> IntArray:
    """Return a group id for each image of the concatenated sets.

    Images are in one group if a chain of equal files, equal pixels, near-duplicates or, with `by_patient`, equal
    patient ids links them.
    """
    columns = [
        np.concatenate([images.file_hashes for images in image_sets]),
        np.concatenate([images.pixel_hashes for images in image_sets]),
    ]
    if by_patient:
        columns.append(np.concatenate([images.get_patient_hashes() for images in image_sets]))
    edge_lists = [link_equal_values(column) for column in columns]
    if signatures := [images.signatures for images in image_sets if images.signatures is not None]:
        has_signature = np.concatenate([np.full(len(images), images.signatures is not None) for images in image_sets])
        edge_lists.append(np.flatnonzero(has_signature)[find_near_duplicate_pairs(np.concatenate(signatures))])
    return label_components(len(columns[0]), edge_lists)


def match_images(images: ImageSet, reference: ImageSet) -> IntArray:
    """Return, for each of `images`, the index of a copy or near-duplicate in `reference`, or -1."""
    matches = np.full(len(images), -1)
    if images.signatures is not None and reference.signatures is not None:
        pairs = find_near_duplicate_pairs(images.signatures, reference.signatures)
        indices, first_pair_indices = np.unique(pairs[:, 0], return_index=True)
        matches[indices] = pairs[first_pair_indices, 1]
    for hashes, reference_hashes in (
        (images.pixel_hashes, reference.pixel_hashes),
        (images.file_hashes, reference.file_hashes),
    ):
        exact_matches = _match_hashes(hashes, reference_hashes)
        matches = np.where(exact_matches >= 0, exact_matches, matches)
    return matches


def match_patients(images: ImageSet, reference: ImageSet) -> IntArray:
    """Return, for each of `images`, the index of an image with the same patient id in `reference`, or -1."""
    return _match_hashes(images.get_patient_hashes(), reference.get_patient_hashes())


def _match_hashes(hashes: HashArray, reference_hashes: HashArray) -> IntArray:
    indices = {value: index for index, value in enumerate(reference_hashes.tolist()) if value}
    return np.array([indices.get(value, -1) for value in hashes.tolist()], dtype=np.int64)
