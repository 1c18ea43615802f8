"""Conversion of an image file to the square array that a backbone receives."""

import os
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import Field, ValidationInfo, field_validator
lazy from scipy.ndimage import gaussian_filter1d

from tta_bench.core.arrays import ImageArray
from tta_bench.core.config import StrictModel, validate_config
from tta_bench.data.images import corruptions
from tta_bench.data.images.decode import decode_image
from tta_bench.data.images.fundus_disc import Disc, locate_disc

Recipe = Literal["plain", "fundus", "fundus-dr"]
Fit = Literal["stretch", "pad"]
Crop = Literal["threshold", "disc"]

BACKGROUND_THRESHOLD = 7
BLUR_PER_PIXEL = 10 / 224
UNMASKED_SCALE = 1.2  # a square crop of 70% of the area then has the final size


class Preprocessing(StrictModel):
    """The steps from a file to pixels. Its dump is hashed into job keys and stored in checkpoints.

    Attributes:
        recipe: `plain` resizes. `fundus` also crops to the fundus and masks the corners. `fundus-dr` also subtracts the
            local mean.
        size: The side length of the output, in pixels.
        fit: Whether a non-square image is stretched, or padded with black.
        full_decode: Whether a large JPEG is decoded at its full size.
        crop: How a fundus recipe crops. `disc` locates the disc on any background. `threshold` keeps the rows and
            columns that are not black, as the FunOTTA paper does. A dump omits `threshold`, and a stored one without
            this field means `threshold`.
    """

    recipe: Recipe = "plain"
    size: int = Field(224, gt=0)
    fit: Fit = "stretch"
    full_decode: bool = False
    crop: Crop = Field("threshold", exclude_if=lambda crop: crop == "threshold")

    @field_validator("crop")
    @classmethod
    def _reset_unused_crop(cls, crop: Crop, info: ValidationInfo) -> Crop:
        """`plain` does not crop, so its keys and its equality must not depend on `crop`."""
        return "threshold" if info.data.get("recipe") == "plain" else crop

    def __call__(self, path: str) -> ImageArray:
        """Return the preprocessed pixels of a file, uint8 [size, size, 3]."""
        return self.decode_and_apply(path)[1]

    def decode_and_apply(self, path: str) -> tuple[Image.Image, ImageArray]:
        """Return the decoded image of a file, and its preprocessed pixels, uint8 [size, size, 3]."""
        # JPEG's own reduction is a coarse filter, so at least the last halving is left to the resize.
        image, is_reduced = decode_image(path, None if self.full_decode else 2 * self.size)
        pixels, crop_side_length = self._crop_and_resize(image)
        if is_reduced and crop_side_length < self.size:  # a small fundus in a large frame needs every pixel
            pixels, _ = self._crop_and_resize(decode_image(path)[0])
        return image, self._mask_and_correct(pixels)

    def without_mask(self) -> Preprocessing:
        """Return the first steps alone, the fundus crop and the resize, enlarged for a later random crop."""
        return UnmaskedPreprocessing(**dict(self) | {"size": round(UNMASKED_SCALE * self.size)})

    def with_corruption(self, name: corruptions.CorruptionName, severity: int) -> Preprocessing:
        """Return these steps with a corruption after the resize, before the mask and the local mean subtraction."""
        fields = dict(self) | {"corruption": name, "severity": severity}
        return validate_config(CorruptedPreprocessing, fields, "dataset.corruptions")

    def _crop_and_resize(self, image: Image.Image) -> tuple[ImageArray, float]:
        """Return the resized pixels, and the shorter side of the region of `image` that they show."""
        square = (self.size, self.size)
        if self.recipe == "plain":
            side_length = float(min(image.size))
        elif self.crop == "threshold":
            image = _crop_to_nonblack_pixels(image)
            side_length = min(image.size)
        else:
            disc = locate_disc(image)
            width, height = disc.box[2] - disc.box[0], disc.box[3] - disc.box[1]
            side_length, scale = min(width, height), self.size / max(width, height)
            contained_size = max(1, round(width * scale)), max(1, round(height * scale))
            image = _resize_disc(image, disc, contained_size if self.fit == "pad" else square)
        if self.fit == "pad":
            image = ImageOps.pad(image, square, Image.Resampling.BICUBIC)
        return np.asarray(image.resize(square, Image.Resampling.BICUBIC)), side_length

    def _mask_and_correct(self, pixels: ImageArray) -> ImageArray:
        if self.recipe != "plain":
            pixels = pixels * make_circle_mask(self.size)
        return _subtract_local_mean(pixels) if self.recipe == "fundus-dr" else pixels


class UnmaskedPreprocessing(Preprocessing):
    """The input of training with `augment: before-preprocessing`."""

    masked: Literal[False] = False
    """Makes the cache key differ from that of the complete preprocessing at the same size."""

    def _mask_and_correct(self, pixels: ImageArray) -> ImageArray:
        return pixels


class CorruptedPreprocessing(Preprocessing):
    """The input of a target under one corruption. Its further fields give it its own cache key."""

    corruption: corruptions.CorruptionName
    severity: int = Field(ge=min(corruptions.SEVERITIES), le=max(corruptions.SEVERITIES))
    corruption_version: int = corruptions.VERSION

    def _mask_and_correct(self, pixels: ImageArray) -> ImageArray:
        return super()._mask_and_correct(corruptions.corrupt_image(pixels, self.corruption, self.severity))


class _PreprocessImageArguments(StrictModel):
    recipe: Recipe
    image_size: int = Field(gt=0)


def preprocess_image(path: str | os.PathLike[str], recipe: Recipe, image_size: int) -> ImageArray:
    """Return the pixels that a sweep with the default protocol computes from an image file.

    Args:
        path: The image file.
        recipe: `plain`, `fundus` or `fundus-dr`, as in a sweep file's `dataset.preprocess`.
        image_size: The side length of the output, in pixels.

    Returns:
        A writable uint8 array of shape [image_size, image_size, 3], in RGB order.

    Raises:
        InputError: The file cannot be decoded, or an argument is invalid.
    """
    arguments: dict[str, Any] = {"recipe": recipe, "image_size": image_size}
    validate_config(_PreprocessImageArguments, arguments, "preprocess_image")
    return Preprocessing(recipe=recipe, size=image_size, crop="disc")(os.fspath(path)).copy()


def _crop_to_nonblack_pixels(image: Image.Image) -> Image.Image:
    red, green, blue = (np.asarray(channel) for channel in image.split())
    foreground_mask = red.astype(np.uint16) + green + blue > 3 * BACKGROUND_THRESHOLD
    rows, columns = (np.flatnonzero(foreground_mask.any(axis=axis)).tolist() for axis in (1, 0))
    if len(rows) == 0:
        return image
    if rows[-1] - rows[0] + 1 == len(rows) and columns[-1] - columns[0] + 1 == len(columns):
        return image.crop((columns[0], rows[0], columns[-1] + 1, rows[-1] + 1))
    # Black rows and columns between the fundus and a caption are removed too.
    return Image.fromarray(np.asarray(image).take(rows, axis=0).take(columns, axis=1))


def _resize_disc(image: Image.Image, disc: Disc, size: tuple[int, int]) -> Image.Image:
    """Resize the disc's box to `size`, and make the background around the disc black."""
    resized = image.resize(size, Image.Resampling.BICUBIC, box=disc.box)
    if disc.ellipse_box is None or not any(disc.background):
        return resized
    corners = np.reshape(disc.box, (2, 2))
    start, end = (np.reshape(disc.ellipse_box, (2, 2)) - corners[0]) * size / (corners[1] - corners[0])
    center, radii = (start + end) / 2, (end - start) / 2
    x, y = ((np.arange(size[axis]) + 0.5 - center[axis]) / radii[axis] for axis in (0, 1))
    background_coverage = ((np.hypot(x, y[:, None]) - 1) * radii.mean() + 0.5).clip(0, 1)
    background = background_coverage[..., None].astype(np.float32) * np.array(disc.background, np.float32)
    return Image.fromarray((np.asarray(resized) - background).round().clip(0, 255).astype(np.uint8))


@cache
def make_circle_mask(size: int) -> ImageArray:
    """Return 1 inside the inscribed circle and 0 outside it, uint8 [size, size, 3]."""
    offsets = np.arange(size) - (size - 1) / 2
    is_inside = offsets[:, None] ** 2 + offsets**2 <= (size / 2) ** 2
    return np.repeat(is_inside[:, :, None], 3, axis=2).astype(np.uint8)


@cache
def make_blur_matrix(size: int) -> NDArray[np.float32]:
    """Return the matrix that applies the Gaussian blur of `fundus-dr` along one axis, shape [size, size].

    At this kernel width, two matrix products are several times faster than a convolution.
    """
    matrix: NDArray[np.float32] = gaussian_filter1d(
        np.eye(size, dtype=np.float32), BLUR_PER_PIXEL * size, axis=0, mode="mirror"
    )
    return matrix


def _subtract_local_mean(pixels: ImageArray) -> ImageArray:
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), dtype=np.float32)
    blur = make_blur_matrix(len(pixels))
    corrected = 4 * (planes - blur @ planes @ blur.T) + 128
    return np.ascontiguousarray(corrected.round().clip(0, 255).astype(np.uint8).transpose(1, 2, 0))
