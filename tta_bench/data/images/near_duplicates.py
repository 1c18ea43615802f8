"""Compact image signatures, and a search for resized, recompressed and cropped copies among them.

A signature describes two views of an image: its central square, which survives a center crop, and its content without
black borders, which survives a change of aspect ratio. Each view has a thumbnail and a map of band-pass detail. Two
images are near-duplicates if both parts of one view agree. The detail separates different subjects under the same
illumination, and the thumbnail separates two exposures of the same subject.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tta_bench.core.arrays import IntArray

type SignatureArray = NDArray[np.uint8]
type _Matrix = NDArray[np.float32]

SIGNATURE_VERSION = 1

_VIEW_COUNT = 2
_VIEW_SIZE = 128
_THUMBNAIL_SIZE = 8
_THUMBNAIL_BYTES = _THUMBNAIL_SIZE**2
_DETAIL_SIZE = 24
_DETAIL_LEVELS = 7  # detail is quantized to -7..7, four bits a value
_VIEW_BYTES = _THUMBNAIL_BYTES + _DETAIL_SIZE**2 // 2
SIGNATURE_BYTES = _VIEW_COUNT * _VIEW_BYTES + 1  # the last byte is the shorter side in pixels, saturated at 255

# Detail is sampled inside this margin of a view, because one device's images share their outline and overlay text.
_DETAIL_MARGIN = 24
_DETAIL_SIGMAS = (1.5, 2.4)
_MIN_DETAIL_RMS = 0.06  # in gray levels; less is quantization noise
_BLACK_LEVEL = 10
_MIN_CONTENT_FRACTION = 0.05

# The required detail correlation, interpolated over the thumbnails' RMS difference in gray levels.
_THUMBNAIL_DIFFERENCES = (0.5, 3.0)
_REQUIRED_CORRELATIONS = (0.75, 0.95)
_MAX_THUMBNAIL_DIFFERENCE = 4.0
# Below this side length, an image has so few independent pixels that unrelated images correlate by chance.
_SMALL_SIDE_LENGTH = 32
_SMALL_IMAGE_CORRELATION = 0.99

_BLOCK_SIZE = 512


def compute_signature(image: Image.Image) -> SignatureArray:
    """Return the signature of a decoded image, shape [SIGNATURE_BYTES]."""
    gray = image.convert("L")
    # An integer reduction first is several times faster than resampling each view from the full image.
    factor = max(1, min(gray.size) // (2 * _VIEW_SIZE))
    width, height = gray.width / factor, gray.height / factor
    gray = gray.reduce(factor)
    side = min(width, height)
    center_box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    boxes = center_box, _find_content_box(gray, width, height)
    # The boxes are equal for a square image without black borders.
    views = {
        box: _encode_view(np.asarray(gray.resize((_VIEW_SIZE, _VIEW_SIZE), Image.Resampling.BILINEAR, box), np.float32))
        for box in set(boxes)
    }
    return np.concatenate([*(views[box] for box in boxes), np.array([min(*image.size, 255)], np.uint8)])


def find_near_duplicate_pairs(signatures: SignatureArray, other_signatures: SignatureArray | None = None) -> IntArray:
    """Find the pairs of images that are copies of each other.

    The search is exact: whether a pair matches does not depend on the other signatures. An image without detail at its
    center matches nothing, so callers compare pixel hashes too.

    Args:
        signatures: Shape [image_count, SIGNATURE_BYTES].
        other_signatures: A second set, or None to search within `signatures`.

    Returns:
        Sorted index pairs, shape [pair_count, 2]. Within one set, the first index is less than the second. Between two
        sets, the first indexes `signatures` and the second `other_signatures`.
    """
    pairs: list[IntArray] = [np.empty((0, 2), np.int64)]
    for view_index in range(_VIEW_COUNT):
        views = _SortedViews.from_signatures(signatures, view_index)
        other_views = None if other_signatures is None else _SortedViews.from_signatures(other_signatures, view_index)
        pairs.extend(_iterate_matches(views, other_views))
    return np.unique(np.concatenate(pairs), axis=0)


def _find_content_box(gray: Image.Image, width: float, height: float) -> tuple[float, float, float, float]:
    content_mask = np.asarray(gray) > _BLACK_LEVEL
    columns, rows = (
        np.flatnonzero(content_mask.sum(axis, np.uint32) > _MIN_CONTENT_FRACTION * content_mask.shape[axis])
        for axis in (0, 1)
    )
    if len(columns) == 0 or len(rows) == 0:
        return 0, 0, width, height
    return int(columns[0]), int(rows[0]), min(int(columns[-1]) + 1, width), min(int(rows[-1]) + 1, height)


@cache
def _make_sampling_matrix(sigma: float) -> _Matrix:
    """Return Gaussian weights that blur and sample one axis of a view, shape [_DETAIL_SIZE, _VIEW_SIZE]."""
    centers = np.linspace(_DETAIL_MARGIN, _VIEW_SIZE - 1 - _DETAIL_MARGIN, _DETAIL_SIZE)
    weights = np.exp(-0.5 * ((np.arange(_VIEW_SIZE) - centers[:, None]) / sigma) ** 2).round(8)  # no denormals
    matrix: _Matrix = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    return matrix


def _encode_view(view: _Matrix) -> SignatureArray:
    cell_size = _VIEW_SIZE // _THUMBNAIL_SIZE
    row_sums = view.reshape(_THUMBNAIL_SIZE, cell_size, _VIEW_SIZE).sum(axis=1)  # faster than both axes at once
    thumbnail = row_sums.reshape(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE, cell_size).sum(axis=2) / cell_size**2
    fine, coarse = map(_make_sampling_matrix, _DETAIL_SIGMAS)
    detail = (fine @ view @ fine.T - coarse @ view @ coarse.T).ravel()
    detail -= np.sort(detail)[len(detail) // 2]  # vignetting adds a constant
    magnitudes = np.sort(np.abs(detail))
    if np.sqrt(np.mean(magnitudes**2)) < _MIN_DETAIL_RMS:
        detail[:] = 0
    # Saturation keeps a few strong edges, such as an optic disc's, from outweighing the texture.
    scale = max(magnitudes[len(magnitudes) // 2], magnitudes.mean() / 2, _MIN_DETAIL_RMS)
    levels = (_DETAIL_LEVELS * (1 + detail / np.hypot(detail, scale))).round().astype(np.uint8)
    return np.concatenate([thumbnail.round().astype(np.uint8).ravel(), levels[::2] << 4 | levels[1::2]])


@dataclass(frozen=True)
class _SortedViews:
    """One view of each signature, in order of mean brightness."""

    indices: IntArray
    brightness: NDArray[np.float64]
    thumbnails: _Matrix
    packed_details: SignatureArray
    is_small: NDArray[np.bool_]

    @classmethod
    def from_signatures(cls, signatures: SignatureArray, view_index: int) -> _SortedViews:
        if signatures.ndim != 2 or signatures.shape[1] != SIGNATURE_BYTES:
            raise ValueError(f"signatures has shape {signatures.shape}; expected (image_count, {SIGNATURE_BYTES})")
        views = signatures[:, view_index * _VIEW_BYTES : (view_index + 1) * _VIEW_BYTES]
        brightness = views[:, :_THUMBNAIL_BYTES].mean(axis=1)
        indices = np.argsort(brightness, kind="stable")
        return cls(
            indices,
            brightness[indices],
            views[indices, :_THUMBNAIL_BYTES].astype(np.float32),
            views[indices, _THUMBNAIL_BYTES:],
            signatures[indices, -1] < _SMALL_SIDE_LENGTH,
        )

    def unpack_details(self, positions: IntArray) -> _Matrix:
        packed = self.packed_details[positions]
        details: _Matrix = np.concatenate([packed >> 4, packed & 15], axis=1).astype(np.float32) - _DETAIL_LEVELS
        return details


def _iterate_matches(views: _SortedViews, other_views: _SortedViews | None) -> Iterator[IntArray]:
    """Compare blocks of similar brightness: the difference of means is a lower bound of the RMS difference."""
    candidates = other_views or views
    for start in range(0, len(views.indices), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        low, high = views.brightness[block][[0, -1]]
        first = int(np.searchsorted(candidates.brightness, low - _MAX_THUMBNAIL_DIFFERENCE)) if other_views else start
        stop = int(np.searchsorted(candidates.brightness, high + _MAX_THUMBNAIL_DIFFERENCE, side="right"))
        for other_start in range(first, stop, _BLOCK_SIZE):
            other_block = slice(other_start, min(other_start + _BLOCK_SIZE, stop))
            pairs = _match_blocks(views, block, candidates, other_block, is_same_set=other_views is None)
            yield pairs if other_views else np.sort(pairs, axis=1)


def _match_blocks(
    views: _SortedViews, block: slice, other_views: _SortedViews, other_block: slice, is_same_set: bool
) -> IntArray:
    # Every product and sum here is an integer below 2**24, so float32 gives the same result on every machine.
    thumbnails, other_thumbnails = views.thumbnails[block], other_views.thumbnails[other_block]
    squared_distances = (-2 * thumbnails) @ other_thumbnails.T
    squared_distances += _sum_squares(thumbnails)[:, None]
    squared_distances += _sum_squares(other_thumbnails)
    is_candidate = squared_distances <= _THUMBNAIL_BYTES * _MAX_THUMBNAIL_DIFFERENCE**2
    if is_same_set and block.start == other_block.start:
        is_candidate = np.triu(is_candidate, 1)
    rows, columns = np.flatnonzero(is_candidate.any(axis=1)), np.flatnonzero(is_candidate.any(axis=0))
    positions, other_positions = block.start + rows, other_block.start + columns

    details, other_details = views.unpack_details(positions), other_views.unpack_details(other_positions)
    correlations = details @ other_details.T
    correlations /= np.sqrt(np.maximum(_sum_squares(details), 1))[:, None]
    correlations /= np.sqrt(np.maximum(_sum_squares(other_details), 1))
    left, right = np.nonzero(correlations >= _REQUIRED_CORRELATIONS[0])

    differences = np.sqrt(squared_distances[rows[left], columns[right]] / _THUMBNAIL_BYTES)
    required = np.interp(differences, _THUMBNAIL_DIFFERENCES, _REQUIRED_CORRELATIONS)
    required[views.is_small[positions[left]] | other_views.is_small[other_positions[right]]] = _SMALL_IMAGE_CORRELATION
    is_match = is_candidate[rows[left], columns[right]] & (correlations[left, right] >= required)
    return np.stack(
        [views.indices[positions[left[is_match]]], other_views.indices[other_positions[right[is_match]]]], 1
    )


def _sum_squares(matrix: _Matrix) -> _Matrix:
    sums: _Matrix = np.einsum("ij,ij->i", matrix, matrix)
    return sums
