"""Splits a source into training and validation images. `SPLITS_VERSION` in `core/versions.py` covers the result."""

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.arrays import IntArray
from tta_bench.core.errors import InputError
from tta_bench.core.file_io import open_atomic
from tta_bench.data import splits
from tta_bench.data.identity import ImageSet, find_image_groups, match_images
from tta_bench.data.protocols import PROTOCOLS
from tta_bench.models.checkpoints import SourceImages, load_source_images
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.jobs.site_loading import load_cached_sites, load_image_set
from tta_bench.sweep.jobs.specs import SourceModelSpec

type MaskArray = NDArray[np.bool_]


def find_source_groups(
    model: SourceModelSpec, output_directory: OutputDirectory, with_near_duplicates: bool = True
) -> IntArray:
    """Return the id of the group that each source image must share its side of a split with, shape [image_count]."""
    protocol = PROTOCOLS[model.protocol]
    if with_near_duplicates and protocol.groups_near_duplicates:
        image_sets = [load_image_set(spec, output_directory) for spec in model.source]
        return find_image_groups(image_sets, protocol.groups_by_patient)
    return load_cached_sites(model.source, output_directory).assign_group_ids(protocol.groups_by_patient)


def make_validation_mask(model: SourceModelSpec, group_ids: IntArray) -> MaskArray:
    """Return whether each source image is in the validation split of a new training, shape [image_count]."""
    published_folds = [spec.site.validation_folds for spec in model.source]
    if PROTOCOLS[model.protocol].uses_published_splits and all(folds.size for folds in published_folds):
        is_validation = np.concatenate([folds[:, model.seed % folds.shape[1]] for folds in published_folds])
    else:
        labels = np.concatenate([spec.site.labels for spec in model.source])
        is_validation = splits.make_validation_mask(labels, group_ids, model.seed)
    if is_validation.all() or not is_validation.any():
        raise InputError(
            f"dataset.source has {len(np.unique(group_ids))} group(s) of one patient's images or of duplicates; "
            f"the validation split requires at least {splits.FOLD_COUNT}"
        )
    return is_validation


def make_imported_validation_mask(
    model: SourceModelSpec, recorded_images: SourceImages | None, output_directory: OutputDirectory
) -> MaskArray:
    """Return a validation mask for a model that this sweep does not train.

    If the checkpoint records that it was trained on some of the source's images, the validation images are the others.
    A checkpoint without a record gets the split of the release that wrote it, which did not group near-duplicates.
    """
    group_ids = find_source_groups(model, output_directory, with_near_duplicates=recorded_images is not None)
    if recorded_images is None:
        return make_validation_mask(model, group_ids)
    is_training = ~recorded_images.is_validation
    signatures = recorded_images.signatures if PROTOCOLS[model.protocol].groups_near_duplicates else None
    training_images = ImageSet(
        model.label,
        recorded_images.file_hashes[is_training],
        recorded_images.pixel_hashes[is_training],
        None if signatures is None else signatures[is_training],
    )
    matches = [match_images(load_image_set(spec, output_directory), training_images) for spec in model.source]
    is_trained_on = np.isin(group_ids, group_ids[np.concatenate(matches) >= 0])
    if is_trained_on.all():
        raise InputError(
            f"{model.backbone.weights_path} was trained on every image of dataset.source, which leaves none for "
            "validation; give the whole source, or raise source_images"
        )
    return ~is_trained_on if is_trained_on.any() else make_validation_mask(model, group_ids)


def load_validation_indices(model: SourceModelSpec, output_directory: OutputDirectory) -> IntArray:
    """Return the indices of the source images that the model's stored checkpoint was not trained on."""
    path = output_directory.get_validation_indices_path(model.key)
    if path.exists():
        stored_indices: IntArray = np.load(path)
        return stored_indices
    recorded_images = load_source_images(model.get_checkpoint_path(output_directory))
    if recorded_images and not model.backbone.is_imported:
        indices = np.flatnonzero(recorded_images.is_validation)
    else:
        indices = np.flatnonzero(make_imported_validation_mask(model, recorded_images, output_directory))
    with open_atomic(path) as file:
        np.save(file, indices)
    return indices
