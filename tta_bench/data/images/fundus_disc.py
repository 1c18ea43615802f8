"""Locate the illuminated disc of a fundus photograph, on a background of any uniform color.

The background color is read from the corners. Rays from the center of the largest foreground region give edge points,
and an axis-aligned ellipse is fitted to them by RANSAC. Captions, frames, notches and glare are outliers of that fit,
and a side that is too dark to show an edge is completed by it. A caption bar along a whole side is removed first.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image
lazy from scipy import ndimage

type Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixel-edge coordinates."""
type _Region = tuple[int, int, int, int]
type _Floats = NDArray[np.floating]

_WORKING_SIZE = 128
_MIN_SIDE_LENGTH = 16
_MAX_DEPTH = 4
_CORNER_FRACTION = 0.04
_COLOR_TOLERANCE = 3
_MAX_DARK_LEVEL = 32
_MAX_GLARE_CONTRAST = 0.15  # of the foreground's median contrast
_MIN_TRUNCATION_STEP = 0.15  # of the same
_RECTANGLE_FILL = 0.97
_MIN_BAR_FILL = 0.8
_MAX_BAR_THICKNESS = 1 / 3  # of the region

_RAY_COUNT = 128
_STEP_RADIUS = 2
_MIN_EDGE_RATIO = 1.5
_HYPOTHESIS_COUNT = 96
_INLIER_TOLERANCE = 0.012  # of the radius
_MIN_TRUNCATION_DEPTH = 0.014  # of the radius
_MIN_INLIER_FRACTION = 0.2
_MAX_AXIS_RATIO = 2.5


@dataclass(frozen=True)
class Disc:
    """Where the fundus is in an image.

    Attributes:
        box: The bounding box of the visible part of the disc.
        ellipse_box: The bounding box of the whole disc, which may exceed the image, or None if no outline was found.
        background: The RGB color outside the disc.
    """

    box: Box
    ellipse_box: Box | None = None
    background: tuple[float, ...] = (0, 0, 0)


def locate_disc(image: Image.Image) -> Disc:
    """Return the disc of an RGB image. Its box is the whole image if no background surrounds the fundus."""
    return _locate_in_region(image, (0, 0, *image.size), depth=1)


def _locate_in_region(image: Image.Image, region: _Region, depth: int) -> Disc:
    origin, end = np.array(region[:2]), np.array(region[2:])
    side_length = int((end - origin).min())
    if side_length < _MIN_SIDE_LENGTH or depth > _MAX_DEPTH:
        return Disc(region)
    factor = max(1, side_length // _WORKING_SIZE)
    pixels = np.asarray(image.reduce(factor, region))

    def to_image_box(box: _Floats, is_clipped: bool = True) -> Box:
        corners = origin + factor * box.reshape(2, 2)
        left, top, right, bottom = (corners.clip(origin, end) if is_clipped else corners).ravel().tolist()
        return left, top, right, bottom

    def locate_inside(box: _Floats) -> Disc:
        left, top, right, bottom = map(round, to_image_box(box))
        return _locate_in_region(image, (left, top, right, bottom), depth + 1)

    background, noise = _estimate_background(pixels)
    red, green, blue = (np.abs(pixels[..., channel] - background[channel]) for channel in range(3))
    contrast = np.maximum(np.maximum(red, green), blue)
    threshold = _COLOR_TOLERANCE + 3 * noise
    if (inner_region := _exclude_bars(image, region, pixels, background, threshold)) != region:
        return _locate_in_region(image, inner_region, depth + 1)
    mask = _find_largest_region(contrast > threshold)
    if not mask.any():
        return Disc(region)
    mask_box = _compute_bounding_box(mask)
    mask_size = mask_box[2:] - mask_box[:2]

    if factor > 1 and mask_size.max() < min(mask.shape) / 2:  # too few working pixels for a precise outline
        return locate_inside(mask_box + mask_size.max() / 4 * np.array([-1, -1, 1, 1]))
    if mask.size > mask_size.prod() and mask.sum() > _RECTANGLE_FILL * mask_size.prod():  # a frame or a page margin
        return locate_inside(mask_box)

    median_contrast = float(np.median(contrast[mask][::7]))
    contrast *= _dilate(mask)
    points, step_heights = _find_edge_points(contrast, mask_box, threshold, median_contrast)
    ellipse_box = _fit_ellipse(points[~np.isnan(points[:, 0])], mask_box)
    if ellipse_box is None:
        if background.max() > _MAX_DARK_LEVEL:  # the corners are probably fundus too
            return Disc(region)
        return Disc(to_image_box(_compute_bounding_box(mask & (contrast >= _MAX_GLARE_CONTRAST * median_contrast))))
    points[step_heights < _MIN_TRUNCATION_STEP * median_contrast] = np.nan  # a shadow can be straight too
    box = _cut_at_straight_edges(ellipse_box, points)
    return Disc(to_image_box(box), to_image_box(ellipse_box, is_clipped=False), tuple(background.tolist()))


def _estimate_background(pixels: NDArray[np.uint8]) -> tuple[NDArray[np.float32], float]:
    """Return the most common color of the four corners, and the standard deviation of their noise."""
    size = max(2, round(_CORNER_FRACTION * min(pixels.shape[:2])))
    ends = (slice(size), slice(-size, None))
    corners = np.stack([pixels[rows, columns] for rows in ends for columns in ends]).astype(np.float32)
    noise = float(np.median(np.abs(np.diff(corners, axis=1))))
    colors = corners.reshape(-1, 3)
    levels = colors.mean(axis=1)
    tolerance, ordered = _COLOR_TOLERANCE + 2 * noise, np.sort(levels)
    lowest = ordered[(np.searchsorted(ordered, ordered + 2 * tolerance, "right") - np.arange(len(ordered))).argmax()]
    return np.median(colors[(levels >= lowest) & (levels <= lowest + 2 * tolerance)], axis=0), noise


def _exclude_bars(
    image: Image.Image, region: _Region, pixels: NDArray[np.uint8], background: _Floats, threshold: float
) -> _Region:
    """Return `region` without the uniform bars along its sides, which would merge with a disc that touches them.

    Args:
        image: The whole image, in which a bar's thickness is measured.
        region: A part of `image`.
        pixels: That part at the working size, shape [height, width, 3].
        background: The background color, shape [3].
        threshold: The largest channel difference between equal colors.
    """
    left, top, right, bottom = region
    thicknesses = [0, 0, 0, 0]
    for side, border in enumerate((pixels[:, 0], pixels[0], pixels[:, -1], pixels[-1])):
        color = border[0].astype(np.float32)
        is_bar = np.abs(border - color).max(axis=1) <= threshold
        if np.abs(color - background).max() <= 2 * threshold or not is_bar[-1] or is_bar.mean() < _MIN_BAR_FILL:
            continue
        # The two borders that are perpendicular to the bar show where it ends, clear of its text and of the disc.
        if side % 2:
            boxes = [(x, top, x + 1, bottom) for x in (left, right - 1)]
        else:
            boxes = [(left, y, right, y + 1) for y in (top, bottom - 1)]
        profiles = np.stack([np.asarray(image.crop(box)).reshape(-1, 3) for box in boxes])[:, :: 1 if side < 2 else -1]
        is_background = np.abs(profiles - background).sum(axis=2) < np.abs(profiles - color).sum(axis=2)
        thickness = int(is_background.any(axis=0).argmax())
        if thickness < _MAX_BAR_THICKNESS * profiles.shape[1] and is_background[:, thickness + 1].all():
            thicknesses[side] = thickness
    return left + thicknesses[0], top + thicknesses[1], right - thicknesses[2], bottom - thicknesses[3]


def _compute_bounding_box(mask: NDArray[np.bool_]) -> _Floats:
    columns, rows = (np.flatnonzero(mask.any(axis=axis)) for axis in (0, 1))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float)


def _dilate(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Dilate by a 3 × 3 square. Shifted slices are faster than `scipy.ndimage` at this size."""
    dilated = mask.copy()
    for view in (dilated, dilated.T):
        view[1:] |= view[:-1]
        view[:-1] |= view[1:]
    return dilated


def _find_largest_region(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the largest connected region without thin lines, with the gaps in each row filled."""
    labels, _ = ndimage.label(_dilate(~_dilate(~mask)))
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    region = (labels == areas.argmax()) & mask
    filled: NDArray[np.bool_] = (
        np.logical_or.accumulate(region, axis=1) & np.logical_or.accumulate(region[:, ::-1], axis=1)[:, ::-1]
    )
    return filled


def _find_edge_points(
    contrast: _Floats, mask_box: _Floats, threshold: float, median_contrast: float
) -> tuple[_Floats, _Floats]:
    """Find the outline along each ray.

    Returns:
        The (x, y) of the edge, shape [_RAY_COUNT, 2], or NaN where a ray shows none; and the drop in contrast across
        it, shape [_RAY_COUNT].
    """
    center, size = (mask_box[:2] + mask_box[2:]) / 2, mask_box[2:] - mask_box[:2]
    angles = np.linspace(0, 2 * np.pi, _RAY_COUNT, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    radii = np.arange(size.min() / 4, np.hypot(*size) / 2 + 4 * _STEP_RADIUS)
    x, y = center[:, None, None] + directions.T[:, :, None] * radii
    # Clamping continues a ray with the border's value, so the image boundary is not an edge.
    profiles = ndimage.map_coordinates(contrast, [y - 0.5, x - 0.5], order=1, mode="nearest")

    inner = profiles[:, : -2 * _STEP_RADIUS]
    outer = np.maximum.accumulate(profiles[:, ::-1], axis=1)[:, ::-1][:, 2 * _STEP_RADIUS :]
    # As a ratio, a dim outline is a larger step than a structure inside the disc. The offset discounts faint glare.
    offset = threshold + _MAX_GLARE_CONTRAST * median_contrast
    ratios = np.where(outer < median_contrast / 2, (inner + offset) / (outer + offset), 0)
    starts, rays = ratios.argmax(axis=1), np.arange(_RAY_COUNT)
    inner, outer = inner[rays, starts], outer[rays, starts]
    window = (starts[:, None] + np.arange(-1, 2 * _STEP_RADIUS + 1)).clip(0)
    weights = np.diff(-profiles[rays[:, None], window], axis=1).clip(0) ** 2 + 1e-9
    edge_radii = np.average(radii[window[:, :-1]] + 0.5, axis=1, weights=weights)
    points: _Floats = center + directions * edge_radii[:, None]
    is_inside = ((points > 0.5) & (points < np.array(contrast.shape[::-1]) - 0.5)).all(axis=1)
    is_edge = (ratios[rays, starts] > 0) & (inner + threshold > _MIN_EDGE_RATIO * (outer + threshold))
    points[~(is_edge & is_inside)] = np.nan
    return points, inner - outer


@cache
def _get_sample_quantiles() -> _Floats:
    return np.random.default_rng(0).random((_HYPOTHESIS_COUNT, 4))


def _fit_ellipse(points: _Floats, mask_box: _Floats) -> _Floats | None:
    """Return the bounding box of the circle or axis-aligned ellipse that most `points` lie on, or None."""
    min_inlier_count = _MIN_INLIER_FRACTION * _RAY_COUNT
    if len(points) < min_inlier_count:
        return None
    center, scale = (mask_box[:2] + mask_box[2:]) / 2, float((mask_box[2:] - mask_box[:2]).max() / 2)
    normalized = (points - center) / scale
    tolerance = max(_INLIER_TOLERANCE, 0.5 / scale)
    box, inlier_count = _run_ransac(normalized, tolerance, is_circle=True)
    # An ellipse extrapolates a partial outline badly, so it must explain clearly more points than the circle.
    required_count = 1.2 * inlier_count
    if required_count < len(points):
        ellipse_box, ellipse_count = _run_ransac(normalized, tolerance, is_circle=False)
        if ellipse_count > required_count:
            box, inlier_count = ellipse_box, ellipse_count
    return np.tile(center, 2) + scale * box if inlier_count >= min_inlier_count else None


def _run_ransac(points: _Floats, tolerance: float, is_circle: bool) -> tuple[_Floats, int]:
    """Fit x² + y² = a x + b y + c + d (x² − y²), with d = 0 for a circle. Return its box and its inlier count."""
    x, y = points.T
    design = np.stack([x, y, np.ones_like(x), np.zeros_like(x) if is_circle else x**2 - y**2], axis=1)

    def fit(weights: NDArray[np.bool_]) -> tuple[_Floats, NDArray[np.bool_]]:
        weighted = design.T * weights[:, None]
        solutions = np.linalg.solve(weighted @ design + 1e-9 * np.eye(4), (weighted @ (x**2 + y**2))[..., None])[..., 0]
        quadratic = (1 + solutions[:, 3:] * [-1, 1]).clip(1e-6)
        centers = solutions[:, :2] / (2 * quadratic)
        constants = solutions[:, 2:3] + (quadratic * centers**2).sum(axis=1, keepdims=True)
        axes = np.sqrt(constants.clip(1e-6) / quadratic)
        distances = np.sqrt(((x - centers[:, :1]) / axes[:, :1]) ** 2 + ((y - centers[:, 1:]) / axes[:, 1:]) ** 2)
        is_plausible = (axes.max(axis=1) < np.minimum(2, _MAX_AXIS_RATIO * axes.min(axis=1)))[:, None]
        return np.hstack([centers - axes, centers + axes]), (np.abs(distances - 1) < tolerance) & is_plausible

    samples = np.zeros((_HYPOTHESIS_COUNT, len(points)), bool)
    indices = (_get_sample_quantiles()[:, : 3 if is_circle else 4] * len(points)).astype(int)
    np.put_along_axis(samples, indices, True, axis=1)
    _, inliers = fit(samples)
    inliers = inliers[np.argsort(-inliers.sum(axis=1), kind="stable")[:8]]
    for _ in range(3):
        boxes, inliers = fit(inliers)
    best_index = inliers.sum(axis=1).argmax()
    return boxes[best_index], int(inliers[best_index].sum())


def _cut_at_straight_edges(ellipse_box: _Floats, points: _Floats) -> _Floats:
    """Move each side of the box inwards where the camera's mask truncates the disc along a straight line."""
    box = ellipse_box.copy()
    center, radii = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
    for side, quarter_turns in enumerate((2, 3, 0, 1)):
        axis, normal_ray = side % 2, quarter_turns * _RAY_COUNT // 4
        position = np.sort(points[normal_ray + np.arange(-4, 5), axis])[4]  # the median, where NaN sorts last
        distance = abs(position - center[axis])
        if not distance < (1 - _MIN_TRUNCATION_DEPTH) * radii[axis]:
            continue
        # The edge must be straight along most of its chord; the rim of an optic disc is straight over a few rays.
        half_angle = np.arctan2(radii[1 - axis] * np.sqrt(1 - (distance / radii[axis]) ** 2), distance)
        ray_offset = max(4, round(0.7 * half_angle * _RAY_COUNT / (2 * np.pi)))
        coordinates = points[normal_ray + np.arange(-ray_offset, ray_offset + 1), axis]
        if np.mean(np.abs(coordinates - position) < _INLIER_TOLERANCE * radii.max() + 0.25) > 2 / 3:
            box[side] = position
    return box
