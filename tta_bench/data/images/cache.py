"""The image cache: a site's preprocessed pixels in a memory-mapped array, with their hashes and signatures."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from tta_bench.core.arrays import ImageArray, IntArray
from tta_bench.core.errors import InputError, format_error_list
from tta_bench.core.file_io import open_atomic
from tta_bench.core.hashing import hash_bytes
from tta_bench.data import splits
from tta_bench.data.images.near_duplicates import SIGNATURE_BYTES, SIGNATURE_VERSION, SignatureArray, compute_signature
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.data.sites import Site

logger = logging.getLogger(__name__)

_MAX_PENDING_IMAGES = 256
_MAX_DECODER_DIFFERENCE = 2  # the mean difference in gray levels that library versions can cause


@dataclass(frozen=True)
class ImageIdentity:
    """What identifies the content of an image.

    Attributes:
        pixel_hash: The hash of the preprocessed pixels.
        signature: The near-duplicate signature, shape [SIGNATURE_BYTES].
    """

    pixel_hash: str
    signature: SignatureArray


def decode_images(
    paths: Sequence[str], preprocessing: Preprocessing, thread_count: int
) -> Iterator[ImageArray | InputError]:
    """Yield each file's preprocessed pixels, uint8 [size, size, 3], or its error, in the order of `paths`."""
    return _map_files(preprocessing, paths, thread_count)


def identify_images(
    paths: Sequence[str], preprocessing: Preprocessing, thread_count: int
) -> Iterator[ImageIdentity | InputError]:
    """Yield the identity that `build_cache` would store for each file, or its error, in the order of `paths`."""
    return _map_files(lambda path: _load_image(path, preprocessing)[1], paths, thread_count)


def build_cache(
    cache_path: Path,
    paths: Sequence[str],
    preprocessing: Preprocessing,
    thread_count: int,
    before_commit: Callable[[], None] = lambda: None,
) -> None:
    """Preprocess image files, and write their pixels, pixel hashes and signatures.

    Args:
        cache_path: The `.npy` file for the pixels, uint8 [len(paths), size, size, 3]. It appears last.
        paths: The image files.
        preprocessing: The steps from a file to pixels.
        thread_count: The number of decoding threads.
        before_commit: Called after decoding. If it raises, nothing is written.

    Raises:
        InputError: Some files cannot be decoded. The message lists them.
    """
    shape = (len(paths), preprocessing.size, preprocessing.size, 3)
    identities = []
    # With sequential writes, a full disk raises OSError. Through a memory map, it would raise SIGBUS.
    with open_atomic(cache_path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for pixels, identity in _load_images(paths, preprocessing, thread_count):
            identities.append(identity)
            file.write(pixels.tobytes())
        before_commit()
        pixel_hashes = np.array([identity.pixel_hash for identity in identities], dtype=np.bytes_)
        _save_array(_get_pixel_hashes_path(cache_path), pixel_hashes)
        _save_array(_get_signatures_path(cache_path), _stack_signatures(identities))


def load_pixel_hashes(cache_paths: Sequence[Path]) -> NDArray[np.bytes_]:
    """Return the hash of each image's preprocessed pixels, concatenated over the caches."""
    return np.concatenate([np.load(_get_pixel_hashes_path(cache_path)) for cache_path in cache_paths])


def load_signatures(
    cache_path: Path, paths: Sequence[str], preprocessing: Preprocessing, thread_count: int = 1
) -> SignatureArray:
    """Return a cache's near-duplicate signatures, shape [len(paths), SIGNATURE_BYTES].

    For a cache without signatures of the current version, they are computed from the files and stored. The arguments
    are those of `build_cache`.

    Raises:
        InputError: A file cannot be decoded, or decodes to other pixels than the cache holds.
    """
    signatures_path = _get_signatures_path(cache_path)
    if not signatures_path.exists():
        logger.info("Computing near-duplicate signatures of %d cached images", len(paths))
        cached_pixels = np.load(cache_path, mmap_mode="r")
        identities, changed_paths = [], []
        for index, (pixels, identity) in enumerate(_load_images(paths, preprocessing, thread_count)):
            identities.append(identity)
            if np.abs(pixels.astype(np.int16) - cached_pixels[index]).mean() > _MAX_DECODER_DIFFERENCE:
                changed_paths.append(paths[index])
        if changed_paths:
            headline = (
                f"{len(changed_paths)} image file(s) decode to other pixels than {cache_path} holds, so the results "
                "computed from that cache are invalid; use a new output directory"
            )
            raise InputError(format_error_list(headline, changed_paths))
        _save_array(signatures_path, _stack_signatures(identities))
    signatures: SignatureArray = np.load(signatures_path)
    return signatures


def _map_files[Result](
    function: Callable[[str], Result], paths: Sequence[str], thread_count: int
) -> Iterator[Result | InputError]:
    def call_or_return_error(path: str) -> Result | InputError:
        try:
            return function(path)
        except InputError as error:
            return InputError(str(error))  # without the traceback, whose frames hold the decoded image

    with threadpool_limits(1, user_api="blas"), ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(call_or_return_error, paths, buffersize=_MAX_PENDING_IMAGES)


def _load_image(path: str, preprocessing: Preprocessing) -> tuple[ImageArray, ImageIdentity]:
    image, pixels = preprocessing.decode_and_apply(path)
    return pixels, ImageIdentity(hash_bytes(pixels.tobytes()), compute_signature(image))


def _load_images(
    paths: Sequence[str], preprocessing: Preprocessing, thread_count: int
) -> Iterator[tuple[ImageArray, ImageIdentity]]:
    """Yield the readable images, and then raise one error that lists all unreadable ones."""
    errors = []
    for result in _map_files(lambda path: _load_image(path, preprocessing), paths, thread_count):
        if isinstance(result, InputError):
            errors.append(str(result))
        else:
            yield result
    if errors:
        raise InputError(format_error_list(f"{len(errors)} image file(s) cannot be read", sorted(errors)))


def _stack_signatures(identities: Sequence[ImageIdentity]) -> SignatureArray:
    return np.array([identity.signature for identity in identities], np.uint8).reshape(-1, SIGNATURE_BYTES)


def _save_array(path: Path, array: np.ndarray) -> None:
    with open_atomic(path) as file:
        np.save(file, array)


def _get_pixel_hashes_path(cache_path: Path) -> Path:
    return cache_path.with_suffix(".pictures.npy")


def _get_signatures_path(cache_path: Path) -> Path:
    return cache_path.with_suffix(f".signatures-{SIGNATURE_VERSION}.npy")


class ConcatenatedMemmap:
    """Several `.npy` files, indexed along their first axis as one array without loading them."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._arrays = [np.asarray(np.load(path, mmap_mode="r")) for path in paths]
        self._offsets = np.cumsum([0, *map(len, self._arrays)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, indices: IntArray) -> np.ndarray:
        first_array = self._arrays[0]
        if len(self._arrays) == 1:
            return first_array.take(indices, axis=0)
        result = np.empty((len(indices), *first_array.shape[1:]), first_array.dtype)
        for offset, array in zip(self._offsets, self._arrays, strict=False):
            is_in_array = (indices >= offset) & (indices < offset + len(array))
            result[is_in_array] = array[indices[is_in_array] - offset]
        return result


class CachedSites:
    """The cached images of several sites, indexed as one concatenated sequence.

    Args:
        sites: The sites, in order.
        cache_paths: Each site's file from `build_cache`.
    """

    def __init__(self, sites: Sequence[Site], cache_paths: Sequence[Path]) -> None:
        self.pixels = ConcatenatedMemmap(cache_paths)
        self.pixel_hashes = load_pixel_hashes(cache_paths)
        self.paths = [*site.paths for site in sites]
        self.file_hashes = np.concatenate([site.file_hashes for site in sites])
        self.labels: IntArray = np.concatenate([site.labels for site in sites])
        self.patients: NDArray[np.str_] = np.concatenate([site.patients for site in sites])

    def assign_group_ids(self, by_patient: bool = True) -> IntArray:
        """Return a group id for each image: equal for equal pixels and, if `by_patient`, for one patient."""
        return splits.assign_group_ids(self.pixel_hashes, self.patients if by_patient else None)
