"""Finds and decodes the images of a directory, and collects the files that cannot be read."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch

from tta_bench.core.arrays import ImageArray
from tta_bench.core.errors import InputError, format_error_list
from tta_bench.core.hashing import hash_bytes, hash_file
from tta_bench.data.images.cache import decode_images
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.data.readers.file_index import is_image_candidate, walk_files
from tta_bench.inference.history import ImageFile


class ImageDirectory:
    """The image files below a directory, in the order of their paths.

    Args:
        directory: The directory.
        excluded_paths: Resolved paths of the run's other files, which may be inside `directory`.

    Attributes:
        paths: Every file that may be an image.
        files: Those whose bytes can be read.
        errors: The cause for each file that cannot be read or decoded, by its relative path.
    """

    def __init__(self, directory: Path, excluded_paths: Collection[Path]) -> None:
        self._directory = directory
        candidates = filter(is_image_candidate, walk_files(directory))
        self.paths = [path for path in candidates if Path(path).resolve() not in excluded_paths]
        if not self.paths:
            raise InputError(f"{directory} has no images")
        self.files: list[ImageFile] = []
        self.errors: dict[str, str] = {}
        for path in self.paths:
            relative_path = Path(os.path.relpath(path, directory)).as_posix()
            name = os.fsencode(relative_path).decode(errors="backslashreplace")  # the outputs are UTF-8
            try:
                self.files.append(ImageFile(path, name, hash_file(Path(path))))
            except OSError as error:
                self.errors[name] = str(error.strerror)

    def decode(
        self, files: Sequence[ImageFile], preprocessing: Preprocessing, cache_path: Path
    ) -> tuple[dict[ImageFile, str], ImageArray]:
        """Preprocess `files` into `cache_path`, and add those that cannot be decoded to `errors`.

        Returns:
            The pixel hash of each decoded file, and their pixels in that order, uint8 [file_count, size, size, 3].
        """
        pixel_hashes = {}
        results = decode_images([file.path for file in files], preprocessing, torch.get_num_threads())
        with cache_path.open("wb") as cache_file:
            for file, result in zip(files, results, strict=True):
                if isinstance(result, InputError):
                    self.errors[file.name] = str(result).removeprefix(f"{file.path}: ")
                else:
                    content = result.tobytes()
                    pixel_hashes[file] = hash_bytes(content)
                    cache_file.write(content)
        if not pixel_hashes:
            raise InputError(self.format_errors("cannot be read, and no other image is left to adapt on"))
        shape = (len(pixel_hashes), preprocessing.size, preprocessing.size, 3)
        return pixel_hashes, np.asarray(np.memmap(cache_path, np.uint8, "r", shape=shape))

    def format_errors(self, description: str) -> str:
        """Return a list of `errors`, under a headline that ends in `description`."""
        lines = [f"{self._directory / name}: {cause}" for name, cause in sorted(self.errors.items())]
        return format_error_list(f"{len(lines)} image file(s) {description}", lines)
