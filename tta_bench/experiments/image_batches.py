"""Reads the images of a stored sweep's sites as normalized batches."""

from collections.abc import Sequence
from typing import cast, overload

import numpy as np
from torch import Tensor, tensor

from tta_bench.core.arrays import ImageArray, IntArray
from tta_bench.core.errors import InputError
from tta_bench.data.file_hashes import compute_file_hashes
from tta_bench.data.images.corruptions import CorruptionName
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.models.transforms import ImageNormalizer
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.site_files import read_site_file
from tta_bench.storage.sweep_index import SiteSummary


class StoredSite:
    """A site's pixels: from the sweep's image cache or, if that was deleted, from the image files.

    Args:
        output_directory: The sweep's output directory.
        summary: The site in the sweep's index.
        preprocessing: The source model's preprocessing.
    """

    def __init__(self, output_directory: OutputDirectory, summary: SiteSummary, preprocessing: Preprocessing) -> None:
        if (site_file := read_site_file(output_directory, summary.key)) is None:
            path = output_directory.get_site_path(summary.key)
            raise InputError(f"{path} is missing; run the sweep again, which repeats no finished work")
        self.file = site_file
        if summary.is_generated:
            preprocessing = preprocessing.with_corruption(cast(CorruptionName, summary.corruption), summary.severity)
        self._preprocessing = preprocessing
        cache_path = output_directory.images_directory / f"{summary.image_cache}.npy"
        self._cached_pixels = np.load(cache_path, mmap_mode="r") if cache_path.exists() else None

    def load_pixels(self, index: int) -> ImageArray:
        """Return one image, uint8 [size, size, 3]."""
        if self._cached_pixels is not None:
            return np.asarray(self._cached_pixels[index])
        path = str(self.file.paths[index])
        if compute_file_hashes([path], None) != [self.file.file_hashes[index].decode()]:
            raise InputError(f"{path} has changed since the sweep ran; run the sweep again")
        return self._preprocessing(path)


class ImageBatches(Sequence[Tensor]):
    """Batches of normalized images, each of shape [batch_size, 3, size, size], read when they are accessed.

    Args:
        sites: The sites that hold the images.
        batches: For each batch, the index of each image's site and its index in that site, shape [batch_size, 2].
        normalizer: The source model's normalization.
    """

    def __init__(self, sites: Sequence[StoredSite], batches: Sequence[IntArray], normalizer: ImageNormalizer) -> None:
        self._sites, self._batches, self._normalizer = sites, batches, normalizer

    def __len__(self) -> int:
        return len(self._batches)

    def get_labels(self) -> Tensor:
        """Return the class index of every image, in the order of the batches, shape [image_count]."""
        locations = np.concatenate(self._batches).tolist()
        return tensor([int(self._sites[site].file.labels[image]) for site, image in locations])

    @overload
    def __getitem__(self, index: int) -> Tensor: ...

    @overload
    def __getitem__(self, index: slice) -> ImageBatches: ...

    def __getitem__(self, index: int | slice) -> Tensor | ImageBatches:
        if isinstance(index, slice):
            return ImageBatches(self._sites, self._batches[index], self._normalizer)
        locations = self._batches[index].tolist()
        return self._normalizer(np.stack([self._sites[site].load_pixels(image) for site, image in locations]))
