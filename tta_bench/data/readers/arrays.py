"""Samples from an array of images and an array of labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tta_bench.core.arrays import IntArray
from tta_bench.core.errors import InputError
from tta_bench.data.array_items import format_item_path, open_array
from tta_bench.data.sites import Sample


def read_label_array(path: Path, image_count: int, class_count: int, name: object = None) -> IntArray:
    """Return the class indices in a `.npy` file of shape [image_count] or [image_count, 1].

    Args:
        path: The file.
        image_count: The number of images that it labels.
        class_count: The number of classes.
        name: What an error message calls the array, if not `path`.
    """
    array = open_array(path)
    if array.dtype.kind not in "iu" or array.shape not in {(image_count,), (image_count, 1)}:
        raise InputError(
            f"{name or path} has dtype {array.dtype} and shape {array.shape}; "
            f"expected one integer for each of {image_count} images"
        )
    labels = array.astype(np.int64).reshape(-1)
    check_label_range(labels, class_count, name or path)
    return labels


def check_label_range(labels: IntArray, class_count: int, name: object) -> None:
    """Raise `InputError` unless every label is a class index."""
    if len(invalid_labels := labels[(labels < 0) | (labels >= class_count)]):
        raise InputError(f"{name} has the label {invalid_labels[0]}; expected 0 to {class_count - 1}")


def list_array_samples(images_path: Path, indices: range, labels: IntArray, class_names: Sequence[str]) -> list[Sample]:
    """Return the images at `indices` of an array. `labels` has a class index for every image of that array."""
    return [Sample(format_item_path(images_path, index), class_names[labels[index]]) for index in indices]
