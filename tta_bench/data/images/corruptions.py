"""The 15 common corruptions of ImageNet-C (Hendrycks and Dietterich, 2019), at its five severities.

The parameters are the published ones. They are defined for 224 pixels, and lengths scale with the image. The functions
take and return float arrays of shape [size, size, 3] in the range 0 to 1.
"""

import io
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image
lazy from scipy import ndimage, signal

from tta_bench.core.arrays import FloatArray, ImageArray, IntArray
from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.core.hashing import derive_seed, hash_bytes
from tta_bench.data.images.textures import make_frost_texture, make_plasma_fractal

VERSION = 1
CorruptionName = Literal[
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "defocus_blur",
    "glass_blur",
    "motion_blur",
    "zoom_blur",
    "snow",
    "frost",
    "fog",
    "brightness",
    "contrast",
    "elastic_transform",
    "pixelate",
    "jpeg_compression",
]
CORRUPTION_NAMES: tuple[CorruptionName, ...] = get_args(CorruptionName)
SEVERITIES = (1, 2, 3, 4, 5)

_REFERENCE_SIZE = 224
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])

type _Corruption = Callable[..., FloatArray]
_CORRUPTIONS: dict[str, tuple[_Corruption, tuple[Any, ...]]] = {}


def corrupt_image(pixels: ImageArray, name: str, severity: int) -> ImageArray:
    """Return a corrupted copy of a square image. Its content, `name` and `severity` seed the random draws.

    Args:
        pixels: uint8 [size, size, 3].
        name: One of `CORRUPTION_NAMES`.
        severity: From 1 to 5.
    """
    if name not in _CORRUPTIONS:
        raise InputError(format_unknown_name("corruption", name, CORRUPTION_NAMES))
    if severity not in SEVERITIES:
        raise InputError(f"severity is {severity!r}; expected an integer from 1 to 5")
    if pixels.dtype != np.uint8 or pixels.shape != (len(pixels), len(pixels), 3):
        raise InputError(f"pixels is {pixels.dtype} {list(pixels.shape)}; expected uint8 [size, size, 3]")
    function, parameters = _CORRUPTIONS[name]
    rng = np.random.default_rng(derive_seed("corruption", name, severity, hash_bytes(pixels.tobytes())))
    return _quantize(function(pixels / 255, rng, *np.atleast_1d(parameters[severity - 1]).tolist()))


def _register(name: CorruptionName, *parameters_by_severity: Any) -> Callable[[_Corruption], _Corruption]:
    def add_entry(function: _Corruption) -> _Corruption:
        _CORRUPTIONS[name] = function, parameters_by_severity
        return function

    return add_entry


@_register("gaussian_noise", 0.08, 0.12, 0.18, 0.26, 0.38)
def _add_gaussian_noise(image: FloatArray, rng: np.random.Generator, std: float) -> FloatArray:
    return rng.normal(image, std)


@_register("shot_noise", 60, 25, 12, 5, 3)
def _add_shot_noise(image: FloatArray, rng: np.random.Generator, photon_count: float) -> FloatArray:
    return rng.poisson(photon_count * image) / photon_count


@_register("impulse_noise", 0.03, 0.06, 0.09, 0.17, 0.27)
def _add_impulse_noise(image: FloatArray, rng: np.random.Generator, fraction: float) -> FloatArray:
    return np.where(rng.random(image.shape) < fraction, rng.integers(0, 2, image.shape), image)


@_register("defocus_blur", (3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))
def _apply_defocus_blur(image: FloatArray, rng: np.random.Generator, radius: float, edge_sigma: float) -> FloatArray:
    radius *= _get_scale(image)
    offsets = np.arange(-int(radius) - 2, int(radius) + 3)
    aperture = (offsets[:, None] ** 2 + offsets**2 <= radius**2).astype(float)
    return _correlate(image, ndimage.gaussian_filter(aperture, edge_sigma, mode="constant"), "reflect")


@_register("glass_blur", (0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2))
def _apply_glass_blur(
    image: FloatArray, rng: np.random.Generator, sigma: float, max_offset: float, pass_count: float
) -> FloatArray:
    """Blur, replace each pixel by a random neighbor in reverse raster order, and blur again."""
    # The offsets are whole pixels of the reference grid, and so fractions of a pixel in a smaller image.
    size, radius, scale = _REFERENCE_SIZE, int(max_offset), _get_scale(image)
    interior = np.arange(size - radius, radius, -1)
    targets = (size * interior[:, None] + interior).ravel()
    sources = np.arange(size**2)
    for _ in range(int(pass_count)):
        neighbors = targets + rng.integers(-radius, radius, (len(targets), 2)) @ [size, 1]
        sources = sources[_resolve_sequential_copies(targets, neighbors, size**2)]
    offsets = np.reshape(np.divmod(sources, size), (2, size, size)) - np.indices((size, size))
    grid = ((np.arange(len(image)) + 0.5) / scale).astype(int)
    return _blur(_displace(_blur(image, sigma * scale), scale * offsets[:, grid][:, :, grid]), sigma * scale)


def _resolve_sequential_copies(targets: IntArray, neighbors: IntArray, length: int) -> IntArray:
    """Return where each value comes from after `array[target] = array[neighbor]` for descending `targets`."""
    origins = np.arange(length)
    origins[targets] = neighbors
    # A higher index has already been overwritten, so chains of higher indices are followed, by pointer jumping.
    chain_ends = np.maximum(origins, np.arange(length))
    while not np.array_equal(jumped := chain_ends[chain_ends], chain_ends):
        chain_ends = jumped
    return origins[chain_ends]


@_register("motion_blur", (10, 3), (15, 5), (15, 8), (15, 12), (20, 15))
def _apply_motion_blur(image: FloatArray, rng: np.random.Generator, radius: float, sigma: float) -> FloatArray:
    return _blur_along_direction(image, radius, sigma, rng.uniform(-45, 45))


@_register("zoom_blur", (0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11))
def _apply_zoom_blur(image: FloatArray, rng: np.random.Generator, step: float, step_count: float) -> FloatArray:
    factors = [1 + step * index for index in range(int(step_count))]
    return _map_channels(lambda plane: sum((_zoom(plane, factor) for factor in factors), plane), image) / (
        step_count + 1
    )


@_register(
    "snow",
    (0.1, 3, 0.5, 10, 4, 0.8),
    (0.2, 2, 0.5, 12, 4, 0.7),
    (0.55, 4, 0.9, 12, 8, 0.7),
    (0.55, 4.5, 0.85, 12, 8, 0.65),
    (0.55, 2.5, 0.85, 12, 12, 0.55),
)
def _add_snow(
    image: FloatArray,
    rng: np.random.Generator,
    mean: float,
    flake_size: float,
    threshold: float,
    radius: float,
    sigma: float,
    image_weight: float,
) -> FloatArray:
    field = _zoom(rng.normal(mean, 0.3, image.shape[:2]), max(1, flake_size * _get_scale(image)))[..., None]
    flakes = _blur_along_direction((field * (field >= threshold)).clip(0, 1), radius, sigma, rng.uniform(-135, -45))
    whitened = np.maximum(image, 1.5 * (image @ _LUMA_WEIGHTS)[..., None] + 0.5)
    result: FloatArray = image_weight * image + (1 - image_weight) * whitened + flakes + flakes[::-1, ::-1]
    return result


@_register("frost", (1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))
def _add_frost(image: FloatArray, rng: np.random.Generator, image_weight: float, frost_weight: float) -> FloatArray:
    return image_weight * image + frost_weight * make_frost_texture(len(image), rng)


@_register("fog", (1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))
def _add_fog(image: FloatArray, rng: np.random.Generator, density: float, decay: float) -> FloatArray:
    maximum = float(image.max())
    return (image + density * make_plasma_fractal(len(image), decay, rng)[..., None]) * (maximum / (maximum + density))


@_register("brightness", 0.1, 0.2, 0.3, 0.4, 0.5)
def _increase_brightness(image: FloatArray, rng: np.random.Generator, increment: float) -> FloatArray:
    """Add to the value in HSV, which scales the three channels equally."""
    value = image.max(axis=2, keepdims=True)
    result: FloatArray = np.divide(image, value, out=np.ones_like(image), where=value > 0) * np.minimum(
        value + increment, 1
    )
    return result


@_register("contrast", 0.4, 0.3, 0.2, 0.1, 0.05)
def _reduce_contrast(image: FloatArray, rng: np.random.Generator, factor: float) -> FloatArray:
    result: FloatArray = factor * image + (1 - factor) * image.mean(axis=(0, 1))
    return result


@_register(
    "elastic_transform",
    (488, 170.8, 24.4),
    (488, 19.52, 48.8),
    (12.2, 2.44, 4.88),
    (17.08, 2.44, 4.88),
    (29.28, 2.44, 4.88),
)
def _apply_elastic_transform(
    image: FloatArray, rng: np.random.Generator, amplitude: float, sigma: float, max_anchor_offset: float
) -> FloatArray:
    """Apply a random affine map, defined by three displaced anchors, and then a smooth random displacement field."""
    size, scale = len(image), _get_scale(image)
    anchors = size // 2 + size / 3 * np.array([[1, 1], [-1, 1], [-1, -1]])
    displaced = anchors + scale * rng.uniform(-max_anchor_offset, max_anchor_offset, anchors.shape)
    inverse = np.linalg.solve(np.column_stack([displaced, np.ones(3)]), anchors).T
    noise = rng.uniform(-1, 1, (2, size, size))
    # Smoothing divides the noise by the kernel width, so the displacement needs the scale twice.
    field = amplitude * scale**2 * ndimage.gaussian_filter(noise, sigma * scale, truncate=3, axes=(1, 2))
    warped = _map_channels(lambda plane: ndimage.affine_transform(plane, inverse, order=1, mode="mirror"), image)
    return _displace(warped, field)


@_register("pixelate", 0.6, 0.5, 0.4, 0.3, 0.25)
def _pixelate(image: FloatArray, rng: np.random.Generator, factor: float) -> FloatArray:
    size, reduced_size = len(image), max(1, int(factor * len(image)))
    reduced = Image.fromarray(_quantize(image)).resize((reduced_size, reduced_size), Image.Resampling.BOX)
    return np.asarray(reduced.resize((size, size), Image.Resampling.BOX), np.float64) / 255


@_register("jpeg_compression", 25, 18, 15, 10, 7)
def _compress_as_jpeg(image: FloatArray, rng: np.random.Generator, quality: int) -> FloatArray:
    buffer = io.BytesIO()
    Image.fromarray(_quantize(image)).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer), np.float64) / 255


def _quantize(image: FloatArray) -> ImageArray:
    levels = 255 * image
    return levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)


def _get_scale(image: FloatArray) -> float:
    return len(image) / _REFERENCE_SIZE


def _map_channels(function: Callable[[FloatArray], FloatArray], image: FloatArray) -> FloatArray:
    """Apply `function` to each channel as a contiguous plane, which keeps its temporary arrays small."""
    return np.dstack([function(np.ascontiguousarray(plane)) for plane in np.moveaxis(image, 2, 0)])


def _blur(image: FloatArray, sigma: float) -> FloatArray:
    blurred: FloatArray = ndimage.gaussian_filter(image, sigma, mode="nearest", axes=(0, 1))
    return blurred


def _displace(image: FloatArray, field: FloatArray) -> FloatArray:
    """Sample each pixel at its row and column offsets in `field`, shape [2, size, size]."""
    coordinates = np.indices(image.shape[:2]) + field
    return _map_channels(lambda plane: ndimage.map_coordinates(plane, coordinates, order=1, mode="reflect"), image)


def _correlate(image: FloatArray, kernel: FloatArray, padding: Literal["reflect", "edge"]) -> FloatArray:
    """Filter each channel with a square kernel of odd size, normalized to sum 1."""
    radius, weights = len(kernel) // 2, kernel[::-1, ::-1] / kernel.sum()
    return _map_channels(lambda plane: signal.fftconvolve(np.pad(plane, radius, padding), weights, "valid"), image)


def _blur_along_direction(image: FloatArray, radius: float, sigma: float, degrees: float) -> FloatArray:
    """Average along a ray of length 2 `radius` with half-Gaussian weights."""
    length, sigma = round(2 * radius * _get_scale(image)), sigma * _get_scale(image)
    distances, angle = np.arange(length + 1), np.radians(degrees)
    rows, columns = (
        length + (distances * component).round().astype(int) for component in (np.sin(angle), np.cos(angle))
    )
    kernel = np.zeros((2 * length + 1, 2 * length + 1))
    np.add.at(kernel, (rows, columns), np.exp(-0.5 * (distances / sigma) ** 2))
    return _correlate(image, kernel, "edge")


def _zoom(plane: FloatArray, factor: float) -> FloatArray:
    """Magnify one channel about its center by `factor` >= 1, with bilinear interpolation."""
    center = (len(plane) - 1) / 2
    positions = center + (np.arange(len(plane)) - center) / factor
    lower, upper = np.floor(positions).astype(int), np.ceil(positions).astype(int)
    for axis, weights in enumerate([(positions - lower)[:, None], positions - lower]):
        plane = (1 - weights) * plane.take(lower, axis) + weights * plane.take(upper, axis)
    return plane
