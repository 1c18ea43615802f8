"""CIFAR-10-C and CIFAR-100-C, and the binary version of the training sets, which needs no unpickling."""

from dataclasses import dataclass

import numpy as np

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import open_atomic
from tta_bench.core.hashing import hash_file
from tta_bench.data.array_items import open_image_array
from tta_bench.data.corrupted_targets import Corruption
from tta_bench.data.datasets import DownloadInfo, Request
from tta_bench.data.images.corruptions import SEVERITIES
from tta_bench.data.readers.arrays import check_label_range, list_array_samples, read_label_array
from tta_bench.data.readers.file_index import find_unique_file
from tta_bench.data.sites import Sample

_SIDE_LENGTH = 32
_IMAGE_BYTES = 3 * _SIDE_LENGTH**2


@dataclass(frozen=True)
class CifarLayout:
    """The files of CIFAR-10 or CIFAR-100.

    Attributes:
        class_count: 10 or 100.
        training_files: The path suffixes of the binary training set.
        label_byte_count: The bytes before each image in those files. The last one is the class.
        zenodo_record: Where the corrupted test set is published.
    """

    class_count: int
    training_files: tuple[str, ...]
    label_byte_count: int
    zenodo_record: int

    @property
    def class_names(self) -> list[str]:
        return [str(label) for label in range(self.class_count)]

    @property
    def download_info(self) -> DownloadInfo:
        return DownloadInfo(
            f"zenodo.org/records/{self.zenodo_record}, and the binary version at cs.toronto.edu/~kriz/cifar.html",
            "see those pages. Cite Krizhevsky 2009, and Hendrycks and Dietterich, ICLR 2019",
            f"CIFAR-{self.class_count}-C/labels.npy, CIFAR-{self.class_count}-C/fog.npy, {self.training_files[0]}",
        )


CIFAR_10 = CifarLayout(10, tuple(f"cifar-10-batches-bin/data_batch_{n}.bin" for n in range(1, 6)), 1, 2535967)
CIFAR_100 = CifarLayout(100, ("cifar-100-binary/train.bin",), 2, 3555552)


def read_training_samples(request: Request, layout: CifarLayout) -> list[Sample]:
    """Return the clean training set. Its images are copied to the cache as channels-last arrays."""
    samples = []
    for suffix in layout.training_files:
        path = find_unique_file(request.file_index, suffix)
        record_bytes, file_bytes = layout.label_byte_count + _IMAGE_BYTES, path.stat().st_size
        if file_bytes == 0 or file_bytes % record_bytes:
            raise InputError(f"{path} has {file_bytes} bytes; expected a positive multiple of {record_bytes}")
        records = np.memmap(path, np.uint8, "r").reshape(-1, record_bytes)
        labels = np.array(records[:, layout.label_byte_count - 1], np.int64)
        check_label_range(labels, layout.class_count, path)
        images_path = request.cache_directory / f"{path.stem}-{hash_file(path)}.npy"
        if not images_path.exists():
            planes = records[:, layout.label_byte_count :].reshape(-1, 3, _SIDE_LENGTH, _SIDE_LENGTH)
            with open_atomic(images_path) as file:
                np.save(file, planes.transpose(0, 2, 3, 1))
        samples += list_array_samples(images_path, range(len(labels)), labels, layout.class_names)
    return samples


def read_corrupted_samples(request: Request, layout: CifarLayout, corruption: Corruption) -> list[Sample]:
    """Return one severity of one corruption. Each file holds the test set five times, by rising severity."""
    directory_name = f"CIFAR-{layout.class_count}-C"
    images_path = find_unique_file(request.file_index, f"{directory_name}/{corruption.name}.npy")
    labels_path = find_unique_file(request.file_index, f"{directory_name}/labels.npy")
    row_count = len(open_image_array(images_path))
    image_count, remainder = divmod(row_count, len(SEVERITIES))
    if remainder:
        raise InputError(f"{images_path} has {row_count} images; expected {len(SEVERITIES)} severities of equal size")
    labels = read_label_array(labels_path, row_count, layout.class_count)
    indices = range((corruption.severity - 1) * image_count, corruption.severity * image_count)
    samples = list_array_samples(images_path, indices, labels, layout.class_names)
    return [sample._replace(patient=f"{directory_name} {index}") for index, sample in enumerate(samples)]
