"""Synthetic fundus-like images. The class determines the number of lesions, and a simulated camera shifts a site."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

VERSION = 1
_CANVAS_SIZE = 192
_RETINA_COLOR, _VESSEL_COLOR, _OPTIC_DISC_COLOR = (190, 95, 50), (135, 45, 35), (240, 205, 140)
_HEMORRHAGE_COLOR, _EXUDATE_COLOR = (105, 25, 22), (238, 205, 105)


@dataclass(frozen=True)
class Camera:
    """The parameters of a simulated camera.

    Attributes:
        gains: Multipliers of red, green and blue.
        gamma: The exponent applied to intensities from 0 to 1.
        blur: The standard deviation of a Gaussian blur, in canvas pixels.
        haze: The weight of a uniform light gray that is mixed in.
        vignette: The fraction of brightness lost at the edge of the disc.
        noise: The standard deviation of additive noise, in gray levels.
        aspect: The image's width divided by its height.
    """

    gains: tuple[float, float, float] = (1, 1, 1)
    gamma: float = 1
    blur: float = 0.3
    haze: float = 0
    vignette: float = 0.3
    noise: float = 2
    aspect: float = 1


CAMERAS = (
    Camera(),
    Camera(gains=(0.92, 1.08, 1.25), gamma=1.1, noise=5, aspect=1.25),
    Camera(blur=1.1, haze=0.12, vignette=0.2),
    Camera(gains=(1.05, 0.9, 0.8), gamma=1.25, vignette=0.5, aspect=1.4),
)


def draw_fundus(severity: float, camera: Camera, size: int, rng: np.random.Generator) -> Image.Image:
    """Draw one RGB image.

    Args:
        severity: From 0 to 1. The expected number of lesions grows with it.
        camera: The simulated camera.
        size: The height of the image and the diameter of the disc, in pixels.
        rng: The source of all randomness.
    """
    retina = _draw_retina(severity, rng).filter(ImageFilter.GaussianBlur(camera.blur))
    pixels = np.asarray(retina.resize((size, size), Image.Resampling.BICUBIC), dtype=np.float32) / 255
    offsets = np.linspace(-1, 1, size, dtype=np.float32)
    radius_squared = (offsets[:, None] ** 2 + offsets**2)[:, :, None]
    exposure = np.array(camera.gains) * rng.uniform(0.85, 1.1) * rng.uniform(0.95, 1.05, 3)
    pixels = (pixels * (1 - camera.haze) + 0.8 * camera.haze) ** camera.gamma * exposure.astype(np.float32)
    pixels *= 255 * (1 - camera.vignette * radius_squared)
    pixels += camera.noise * rng.standard_normal((size, size, 1), dtype=np.float32)
    margin = round(size * (camera.aspect - 1) / 2)
    padded = np.pad((pixels * (radius_squared <= 1)).clip(0, 255), ((0, 0), (margin, margin), (0, 0)))
    return Image.fromarray(padded.astype(np.uint8))


def _draw_retina(severity: float, rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), _RETINA_COLOR)
    draw = ImageDraw.Draw(image)
    optic_disc_center = _CANVAS_SIZE * (0.5 + np.array([rng.choice([-0.27, 0.27]), rng.normal(0, 0.04)]))
    for start_angle in rng.uniform(0, 2 * np.pi, 9):
        angles = start_angle + rng.normal(0, 0.25, 14).cumsum()
        vertices = optic_disc_center + 8 * np.stack([np.cos(angles), np.sin(angles)], axis=1).cumsum(axis=0)
        draw.line(
            [*optic_disc_center.tolist(), *vertices.ravel().tolist()], _VESSEL_COLOR, width=int(rng.integers(1, 4))
        )
    draw.circle(optic_disc_center.tolist(), 13, _OPTIC_DISC_COLOR)
    # The counts are Poisson, so adjacent grades overlap and no model can be perfect.
    for color, expected_count in ((_HEMORRHAGE_COLOR, 0.5 + 9 * severity), (_EXUDATE_COLOR, 0.2 + 5 * severity**2)):
        for _ in range(rng.poisson(expected_count)):
            angle, distance = rng.uniform(0, 2 * np.pi), 0.43 * rng.uniform() ** 0.5
            center = _CANVAS_SIZE * (0.5 + distance * np.array([np.cos(angle), np.sin(angle)]))
            draw.circle(center.tolist(), rng.uniform(2.2, 4), color)
    return image
