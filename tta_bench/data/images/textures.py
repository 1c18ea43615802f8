"""Random textures for the weather corruptions."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from tta_bench.core.arrays import FloatArray

_FRACTAL_SIZE = 256
_CANVAS_SIZE = 224
_CRYSTAL_COUNT = 70
_ICE_COLOR = np.array([0.85, 0.93, 1.0])


def make_plasma_fractal(size: int, decay: float, rng: np.random.Generator) -> FloatArray:
    """Return a diamond-square height map in the range 0 to 1, shape [size, size].

    Args:
        size: The side length in pixels. It changes the resolution, not the pattern.
        decay: Each level's displacements are smaller by the square of this factor.
        rng: The source of all randomness.
    """
    heights, amplitude = np.zeros((1, 1)), 1.0
    while len(heights) < _FRACTAL_SIZE:
        displacements = rng.uniform(-amplitude, amplitude, (3, *heights.shape))
        # The map is periodic. Each level adds the centers of the squares, and then the midpoints of their sides.
        horizontal, vertical = heights + np.roll(heights, -1, axis=1), heights + np.roll(heights, -1, axis=0)
        centers = (horizontal + np.roll(horizontal, -1, axis=0)) / 4 + displacements[0]
        refined = np.empty((2 * len(heights), 2 * len(heights)))
        refined[::2, ::2], refined[1::2, 1::2] = heights, centers
        refined[::2, 1::2] = (horizontal + centers + np.roll(centers, 1, axis=0)) / 4 + displacements[1]
        refined[1::2, ::2] = (vertical + centers + np.roll(centers, 1, axis=1)) / 4 + displacements[2]
        heights, amplitude = refined, amplitude / decay**2
    normalized = (heights - heights.min()) / np.ptp(heights)
    return _resize(Image.fromarray(normalized[:_CANVAS_SIZE, :_CANVAS_SIZE].astype(np.float32)), size)


def make_frost_texture(size: int, rng: np.random.Generator) -> FloatArray:
    """Return synthetic feathered ice crystals on a haze, in the range 0 to 1, shape [size, size, 3]."""
    crystals = Image.new("L", (_CANVAS_SIZE, _CANVAS_SIZE))
    draw = ImageDraw.Draw(crystals)
    for _ in range(_CRYSTAL_COUNT):
        # Points are complex numbers, so that a multiplication rotates them.
        root = complex(*rng.uniform(0, _CANVAS_SIZE, 2))
        stem = rng.uniform(15, 60) * np.exp(1j * rng.uniform(0, 2 * np.pi))
        segments = [(root, stem)]
        for fraction in rng.random(12):
            branch = 0.4 * (1 - fraction) * stem * np.exp(1j * np.pi / 3 * rng.choice([-1, 1]))
            segments.append((root + fraction * stem, branch))
        brightness = int(rng.integers(100, 256))
        for start, offset in segments:
            draw.line([start.real, start.imag, (start + offset).real, (start + offset).imag], brightness)
    coverage = _resize(crystals.filter(ImageFilter.GaussianBlur(0.7)), size) / 255
    haze = 0.35 + 0.4 * make_plasma_fractal(size, 1.3, rng)
    texture: FloatArray = (haze + coverage * (1 - haze))[..., None] * _ICE_COLOR
    return texture


def _resize(image: Image.Image, size: int) -> FloatArray:
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR), dtype=float)
