"""A site: one hospital's labeled images, identified by their content."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.arrays import IntArray
from tta_bench.core.hashing import hash_bytes, hash_json


class Sample(NamedTuple):
    """One image, as a dataset lists it.

    Attributes:
        path: The image file.
        label: The class name.
        patient: The patient id, or "" if it is unknown.
        validation_folds: For a source with published splits, whether each split has the image in its validation set.
        metadata: The values of the manifest columns that `dataset.columns.metadata` names.
    """

    path: str
    label: str
    patient: str = ""
    validation_folds: tuple[bool, ...] = ()
    metadata: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class Site:
    """A site's images, sorted by file hash, so that no result depends on file names or the order of rows.

    Attributes:
        name: The site's name.
        paths: The image files.
        file_hashes: Shape [image_count].
        labels: Class indices, shape [image_count].
        patients: Patient ids, "" where unknown, shape [image_count].
        validation_folds: Shape [image_count, published_split_count].
        metadata: For each metadata column, its values, shape [image_count]. No key depends on them.
        origin: Equal and non-empty for sites that show the same subjects by design, such as the published
            corruptions of a test set. Such sites are sorted by patient.
    """

    name: str
    paths: list[str]
    file_hashes: NDArray[np.bytes_]
    labels: IntArray
    patients: NDArray[np.str_]
    validation_folds: NDArray[np.bool_]
    metadata: dict[str, NDArray[np.str_]] = field(default_factory=dict)
    origin: str = ""

    @classmethod
    def from_samples(
        cls,
        name: str,
        samples: Sequence[Sample],
        file_hashes: Sequence[str],
        class_indices: Mapping[str, int],
        origin: str = "",
    ) -> Site:
        """Build a site from its samples, their file hashes and the class index of each label."""
        column_names = dict.fromkeys(column for sample in samples for column in sample.metadata)
        site = cls(
            name,
            [sample.path for sample in samples],
            np.array(file_hashes, dtype=np.bytes_),
            np.array([class_indices[sample.label] for sample in samples]),
            np.array([sample.patient for sample in samples]),
            np.array([sample.validation_folds for sample in samples], dtype=bool),
            {column: np.array([sample.metadata.get(column, "") for sample in samples]) for column in column_names},
            origin,
        )
        if origin:  # equal indices, and so equal subsets, show the same subjects in every site of one origin
            return site.take(np.lexsort((site.file_hashes, site.patients)))
        return site.take(np.lexsort((site.patients, site.labels, site.file_hashes)))

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: IntArray) -> Site:
        """Return the site with only the images at `indices`, in that order."""
        return replace(
            self,
            paths=[self.paths[index] for index in indices],
            file_hashes=self.file_hashes[indices],
            labels=self.labels[indices],
            patients=self.patients[indices],
            validation_folds=self.validation_folds[indices],
            metadata={column: values[indices] for column, values in self.metadata.items()},
        )

    def subsample(self, image_count: int | None, *, stratified: bool) -> Site:
        """Return a fixed random subset of at most `image_count` images.

        Only a source may be `stratified`, because a target's subset must not depend on its labels.
        """
        if image_count is None or image_count >= len(self):
            return self
        order = np.random.default_rng(0).permutation(len(self))
        if stratified:
            class_quantiles = np.empty(len(self))
            for label in np.unique(self.labels):
                class_mask = self.labels[order] == label
                class_quantiles[class_mask] = np.arange(class_mask.sum()) / class_mask.sum()
            order = order[np.argsort(class_quantiles, kind="stable")]
        return self.take(np.sort(order[:image_count]))

    @cached_property
    def images_key(self) -> str:
        """A hash of the image files."""
        return hash_bytes(self.file_hashes.tobytes())

    @cached_property
    def key(self) -> str:
        """A hash of the image files, labels, patients and published splits."""
        arrays = (self.labels.astype("<i8"), self.patients, self.validation_folds)
        return hash_json(self.images_key, *(hash_bytes(array.tobytes()) for array in arrays))
