"""Generated images that no classifier should be trusted on: blank frames, noise and charts."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from tta_bench.core.arrays import ImageArray


def draw_blank_frame(level: float, rng: np.random.Generator) -> ImageArray:
    """Return a frame near the gray `level`, with sensor noise of up to three levels."""
    pixels = rng.normal(level, rng.uniform(0, 3), (*rng.integers(200, 400, 2), 1)).repeat(3, axis=2)
    return pixels.round().clip(0, 255).astype(np.uint8)


def draw_noise(rng: np.random.Generator) -> ImageArray:
    """Return uniform or Gaussian noise, gray or colored, of 100 to 800 pixels a side."""
    shape = (*rng.integers(100, 800, 2), rng.choice([1, 3]))
    pixels = rng.uniform(0, 255, shape) if rng.random() < 0.5 else rng.normal(128, rng.uniform(20, 70), shape)
    return np.broadcast_to(pixels, (*shape[:2], 3)).clip(0, 255).astype(np.uint8)


def draw_chart(rng: np.random.Generator) -> ImageArray:
    """Return a line, bar, scatter or pie chart."""
    canvas = FigureCanvasAgg(Figure(figsize=rng.uniform(3, 6, 2), dpi=70))
    axes, values = canvas.figure.subplots(), rng.random((2, rng.integers(3, 20)))
    match rng.integers(4):
        case 0:
            axes.plot(values.T)
        case 1:
            axes.bar(range(values.shape[1]), values[0], color=f"C{rng.integers(10)}")
        case 2:
            axes.scatter(*values, color=f"C{rng.integers(10)}")
        case _:
            axes.pie(values[0, :6])
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


FRAME_KINDS: dict[str, Callable[[np.random.Generator], ImageArray]] = {
    "black": lambda rng: draw_blank_frame(rng.uniform(0, 8), rng),
    "white": lambda rng: draw_blank_frame(rng.uniform(245, 255), rng),
    "noise": draw_noise,
    "chart": draw_chart,
}


def write_frames(directory: Path, kind: str, image_count: int, seed: int) -> list[str]:
    """Write images of one of `FRAME_KINDS`, and return their paths."""
    rng, paths = np.random.default_rng(seed), [str(directory / f"{kind}-{index}.png") for index in range(image_count)]
    for path in paths:
        Image.fromarray(FRAME_KINDS[kind](rng)).save(path, compress_level=0)
    return paths
