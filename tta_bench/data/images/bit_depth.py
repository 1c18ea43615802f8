"""Conversion of images with more than 8 bits a sample to 8 bits.

A 16-bit container often holds 10 to 14 bits of data, which look nearly black on the container's scale. Such data is
scaled by the depth that its file declares, and rejected if the file declares none.
"""

import re
import struct
import sys
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin

from tta_bench.core.arrays import ImageArray
from tta_bench.core.errors import InputError

AMBIGUOUS_LIMIT = 2**14
"""Samples that are all below this value may be a dark 16-bit image or data of a lower depth."""

_HEADER_BYTES = 2**16
_TIFF_MAX_VALUE_TAGS = (281, 341)  # MaxSampleValue, SMaxSampleValue
_SWAPPABLE_RAW_MODE = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")


def load_8_bit_image(
    file: BinaryIO, open_image: Callable[[], ImageFile.ImageFile], image: ImageFile.ImageFile
) -> Image.Image:
    """Load the pixels of `image`, and return it with 8 bits a sample.

    Args:
        file: The open image file.
        open_image: Opens the same page of `file` again.
        image: The opened page, not yet loaded.

    Raises:
        InputError: The scale of the samples cannot be determined.
    """
    if image.mode == "F":
        raise InputError("floating-point pixels have no known range; save the image with 8 or 16 bits")
    is_gray = image.mode.startswith("I")
    is_16_bit = _has_16_bit_samples(file, image)
    image.load()
    if is_gray:
        samples = np.asarray(image)
    elif is_16_bit and np.asarray(image)[..., :3].max() < AMBIGUOUS_LIMIT >> 8:
        samples = np.asarray(image).astype(np.uint16) << 8 | _load_low_bytes(open_image())
    else:
        return image
    # Pillow has already scaled PPM and JPEG 2000 data of a lower declared depth to 16 bits.
    is_scaled = image.format in {"PPM", "JPEG2000"} and not is_16_bit
    pixels = scale_to_8_bits(samples, 16 if is_scaled else _read_declared_depth(file, image, samples))
    # Pillow inverts WhiteIsZero only up to 8 bits.
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        photometric_interpretation = image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION)
        pixels = 255 - pixels if photometric_interpretation == 0 else pixels
    return Image.fromarray(pixels)


def scale_to_8_bits(samples: NDArray[np.integer], bit_depth: int | None) -> ImageArray:
    """Keep the top 8 of `bit_depth` bits.

    Args:
        samples: Shape [height, width], or [height, width, channel_count] with any alpha channel last.
        bit_depth: The depth that the file declares, or None for a 16-bit container with no such declaration.
    """
    colors = samples[..., :3] if samples.ndim == 3 else samples
    minimum, maximum = int(colors.min()), int(colors.max())
    if minimum < 0 or maximum >= 2**16:
        raise InputError(
            f"sample values range from {minimum} to {maximum}; expected 0 to 65535. Save the image with 8 or 16 bits"
        )
    # Multiples of 257 are 8-bit values on the 16-bit scale, however dark they are.
    if bit_depth is None and maximum < AMBIGUOUS_LIMIT and (colors % 257).any():
        raise InputError(
            f"the maximum sample value is {maximum} of 65535, and the file does not determine its bit depth; "
            "save the image with 8 bits, or scale it to the full 16-bit range"
        )
    pixels: ImageArray = (samples >> ((bit_depth or 16) - 8)).clip(max=255).astype(np.uint8)
    return pixels


def _read_header(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read(_HEADER_BYTES)


def _has_16_bit_samples(file: BinaryIO, image: ImageFile.ImageFile) -> bool:
    """Return whether the file stores 16 bits a sample. The mode does not tell: Pillow truncates color to 8 bits."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.mode != "CMYK" and 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    if image.format == "JPEG2000":
        header = _read_header(file)
        start = header.find(b"\xff\x4f\xff\x51")  # the SIZ segment, whose byte 42 is the precision minus 1
        return start >= 0 and header[start + 42] & 0x7F == 15
    if image.format in {"PNG", "PPM"}:
        arguments = image.tile[0].args  # a raw mode, or for PPM a raw mode and the maximum value
        return ";16" in arguments if isinstance(arguments, str) else 65535 in (arguments or ())
    return False


def _load_low_bytes(image: ImageFile.ImageFile) -> ImageArray:
    """Decode 16-bit color with the opposite byte order, so that Pillow keeps the low byte of each sample."""
    tiles = []
    for tile in image.tile:
        raw_mode, *arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        match = _SWAPPABLE_RAW_MODE.fullmatch(str(raw_mode))
        # libtiff's decoder ignores the raw mode where each channel is a separate plane.
        is_planar = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        if match is None or (is_planar and tile.codec_name == "libtiff"):
            raise InputError(
                f"every sample value is below {AMBIGUOUS_LIMIT} of 65535, so the bit depth is ambiguous; "
                "save the image with 8 bits, or scale it to the full 16-bit range"
            )
        is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
        tiles.append(tile._replace(args=(f"{match[1]};16{'L' if is_big_endian else 'B'}", *arguments)))
    image.tile = tiles
    return np.asarray(image)


def _read_declared_depth(file: BinaryIO, image: ImageFile.ImageFile, samples: NDArray[np.integer]) -> int | None:
    """Return the bit depth that the file declares, if its samples are stored unscaled at that depth."""
    colors = samples[..., :3] if samples.ndim == 3 else samples
    depths = []
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        depths = [max(image.tag_v2[TiffImagePlugin.BITSPERSAMPLE])]
        for tag in _TIFF_MAX_VALUE_TAGS:
            # Some programs store the image's own maximum here, which says nothing about the depth.
            depths += [depth for depth in range(8, 16) if np.max(image.tag_v2.get(tag, 0)) == 2**depth - 1]
    elif image.format == "PNG" and (depth := _read_png_significant_bits(file)):
        # PNG prescribes scaling to 16 bits, which leaves the low bits of a dark image at 0 or 1. Many devices do not.
        depths = [depth] if 8 <= depth < 16 and (colors % 2 ** (16 - depth) > 1).any() else []
    return min((depth for depth in depths if depth < 16 and colors.max() < 2**depth), default=None)


def _read_png_significant_bits(file: BinaryIO) -> int | None:
    file.seek(8)
    while True:
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type == b"sBIT":
            return file.read(1)[0]
        if chunk_type == b"IDAT":
            return None
        file.seek(length + 4, 1)
