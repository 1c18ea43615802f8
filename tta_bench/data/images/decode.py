"""Decoding of image files in any supported format to upright 8-bit RGB."""

import math
from typing import BinaryIO

from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from tta_bench.core.errors import InputError
from tta_bench.data.array_items import load_array_item, parse_item_path
from tta_bench.data.images.bit_depth import load_8_bit_image
from tta_bench.data.images.dicom import decode_dicom, has_dicom_prefix

MAX_PIXELS = 200_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")

_PIXEL_LIMIT_MESSAGE = f"the image exceeds the limit of {MAX_PIXELS // 10**6} megapixels"
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_REDUCED_OR_MASK_PAGE = 0b101  # bits of TIFF's NewSubfileType


def raise_pillow_pixel_limit() -> None:
    """Let Pillow open images of up to `MAX_PIXELS`. The limit is process-wide, so only an entry point may call this."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(MAX_PIXELS, Image.MAX_IMAGE_PIXELS)


def decode_image(path: str, min_side_length: int | None = None) -> tuple[Image.Image, bool]:
    """Decode an image file.

    Args:
        path: A DICOM file, a file in one of `FORMATS`, or an item of an array. A file's content determines its format.
        min_side_length: Lets a JPEG be decoded at a reduced size whose sides have at least this length.

    Returns:
        The upright RGB image, and whether it was decoded at a reduced size.

    Raises:
        InputError: The file is unreadable, too large or ambiguous. The message starts with `path`.
    """
    if item := parse_item_path(path):
        return _convert_to_rgb(Image.fromarray(load_array_item(*item))), False
    try:
        with open(path, "rb") as file:
            if has_dicom_prefix(file):
                return _convert_to_rgb(decode_dicom(file, _check_pixel_count)), False
            return _decode_with_pillow(file, min_side_length)
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: {_PIXEL_LIMIT_MESSAGE} or PIL.Image.MAX_IMAGE_PIXELS: {error}") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: empty, or not an image in one of {', '.join(FORMATS)}, DICOM") from None
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise
    except Exception as error:  # the parsers raise many types on malformed metadata
        raise InputError(f"{path}: cannot be decoded ({type(error).__name__}: {error})") from None


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{_PIXEL_LIMIT_MESSAGE}: its size is {width} × {height}")


def _decode_with_pillow(file: BinaryIO, min_side_length: int | None) -> tuple[Image.Image, bool]:
    def open_main_page() -> ImageFile.ImageFile:
        image = Image.open(file, formats=FORMATS)
        _seek_main_page(image)
        return image

    image = open_main_page()
    full_size = image.size
    _check_pixel_count(*full_size)
    if min_side_length:
        image.draft("RGB", (min_side_length, min_side_length))
    is_reduced = image.size != full_size
    rgb_image = _convert_to_rgb(load_8_bit_image(file, open_main_page, image))
    # `ImageOps.exif_transpose` serializes every tag again, which fails on a field of the wrong type.
    transposition = _TRANSPOSITIONS.get(_read_orientation(image))
    return (rgb_image if transposition is None else rgb_image.transpose(transposition)), is_reduced


def _seek_main_page(image: ImageFile.ImageFile) -> None:
    """Select the full-resolution page of a TIFF, and reject a file that holds several images."""
    page_count = getattr(image, "n_frames", 1)
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        # An MPO file is a camera's JPEG with previews, whose first frame is the photograph.
        if page_count > 1 and image.format != "MPO":
            raise InputError(f"the file has {page_count} frames; expected one image")
        return
    sizes = {}
    for page_index in range(page_count):
        image.seek(page_index)
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK_PAGE:
            sizes[page_index] = image.size
    if not sizes:
        raise InputError("every TIFF page is marked as a reduced-resolution preview; export the full image")
    main_index = max(sizes, key=lambda page_index: math.prod(sizes[page_index]))
    main_size = sizes.pop(main_index)
    if not all(_is_thumbnail_size(size, main_size) for size in sizes.values()):
        raise InputError(
            f"the TIFF has {page_count} pages that are not one image and its thumbnails; expected one image"
        )
    image.seek(main_index)


def _is_thumbnail_size(size: tuple[int, int], main_size: tuple[int, int]) -> bool:
    return math.prod(size) <= math.prod(main_size) / 2


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied. Pillow has applied and removed a TIFF's on loading."""
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    if isinstance(value, bytes) and not value.isdigit():
        value = int.from_bytes(value.rstrip(b"\0"))
    try:
        return int(value)
    except TypeError, ValueError:
        raise InputError(f"the EXIF orientation is {value!r}; expected an integer from 1 to 8") from None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")  # `convert` would copy the pixels
