"""Decoding of single-frame DICOM files to the 8-bit image that a viewer displays."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
lazy import pydicom
lazy from pydicom.pixels import processing
lazy from pydicom.pixels.utils import pixel_array

from tta_bench.core.arrays import ImageArray
from tta_bench.core.errors import InputError
from tta_bench.data.images.bit_depth import AMBIGUOUS_LIMIT, scale_to_8_bits

_PREAMBLE_BYTES = 128
_PREFIX = b"DICM"


def has_dicom_prefix(file: BinaryIO) -> bool:
    """Return whether an open file is a DICOM file, whatever its name, and rewind it."""
    header = file.read(_PREAMBLE_BYTES + len(_PREFIX))
    file.seek(0)
    return header[_PREAMBLE_BYTES:] == _PREFIX


def read_dicom_patient_id(path: str) -> str | None:
    """Return the `PatientID` of a DICOM file, "" if it has none, or None if the file is not DICOM."""
    try:
        with open(path, "rb") as file:
            if not has_dicom_prefix(file):
                return None
            dataset = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["PatientID"])
            return str(dataset.get("PatientID") or "").strip()
    except Exception as error:  # pydicom raises many types on a malformed header
        raise InputError(f"{path}: cannot be read ({type(error).__name__}: {error})") from None


def decode_dicom(file: BinaryIO, check_size: Callable[[int, int], None]) -> Image.Image:
    """Decode a DICOM file to an image of mode L or RGB.

    Args:
        file: The open file.
        check_size: Receives the width and height before the pixels are decoded.

    Raises:
        InputError: The file has no image, several frames, or a compression that no installed decoder reads.
    """
    dataset = pydicom.dcmread(file)
    if missing_keywords := [keyword for keyword in ("PixelData", "Rows", "Columns") if keyword not in dataset]:
        raise InputError(f"the DICOM file has no {missing_keywords[0]}; expected one image with integer samples")
    if (frame_count := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise InputError(f"the DICOM file has {frame_count} frames; expected one image")
    check_size(dataset.Columns, dataset.Rows)
    samples = _decode_samples(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = processing.apply_color_lut(samples, dataset)[..., :3]
        # Some devices store 8-bit palette entries in 16-bit words.
        return Image.fromarray(scale_to_8_bits(colors, 16 if colors.max() > 255 else 8))
    if samples.ndim == 3:  # pydicom has converted YBR to RGB
        return Image.fromarray(scale_to_8_bits(samples, dataset.BitsStored if dataset.BitsStored < 16 else None))
    pixels = _map_gray_levels(samples, dataset)
    return Image.fromarray(255 - pixels if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels)


def _decode_samples(dataset: pydicom.Dataset) -> NDArray[np.integer]:
    try:
        return pixel_array(dataset)
    except RuntimeError as error:
        syntax = dataset.file_meta.TransferSyntaxUID
        message = f"the DICOM transfer syntax {syntax.name!r} cannot be decoded ({' '.join(str(error).split())})"
        is_jpeg = syntax in [*pydicom.uid.JPEGTransferSyntaxes, *pydicom.uid.JPEGLSTransferSyntaxes]
        if is_jpeg and find_spec("libjpeg") is None:
            message += "; JPEG Lossless, JPEG-LS and 12-bit JPEG need `pip install pylibjpeg pylibjpeg-libjpeg`"
        raise InputError(message) from None


def _map_gray_levels(samples: NDArray[np.integer], dataset: pydicom.Dataset) -> ImageArray:
    """Apply the file's rescale and its first VOI LUT or window. Without one, use the range of the stored bits."""
    if not (dataset.get("VOILUTSequence") or _has_window(dataset)) and _has_display_range(samples, dataset):
        return scale_to_8_bits(samples, dataset.BitsStored)
    if samples.itemsize > 2:
        return _compute_display_values(samples, dataset)
    # A lookup table avoids several float64 copies of the image.
    is_present = np.zeros(2**16, bool)
    is_present[samples] = True  # a negative sample indexes from the end, as its two's complement would
    levels = np.flatnonzero(is_present).astype(samples.dtype)
    table = np.zeros(2**16, np.uint8)
    table[levels] = _compute_display_values(levels, dataset)
    pixels: ImageArray = table[samples]
    return pixels


def _has_window(dataset: pydicom.Dataset) -> bool:
    return dataset.get("WindowCenter") is not None and dataset.get("WindowWidth") is not None


def _compute_display_values(samples: NDArray[np.integer], dataset: pydicom.Dataset) -> ImageArray:
    """Rescale `samples`, and map the VOI LUT's output, the window or else their own range to 0 to 255."""
    values = processing.apply_modality_lut(samples, dataset)
    if dataset.get("VOILUTSequence"):
        low, high = 0.0, 2.0 ** dataset.VOILUTSequence[0].LUTDescriptor[2] - 1
        values = processing.apply_voi(values.round().astype(np.int64), dataset)
    elif _has_window(dataset):
        with np.errstate(over="ignore"):  # a sigmoid window saturates
            low, high = processing.apply_windowing(np.array([-1e30, 1e30]), dataset)
            values = processing.apply_windowing(values, dataset)
    else:
        low, high = float(values.min()), float(values.max())
    pixels: ImageArray = (
        ((values - np.float64(low)) * (255 / ((high - low) or 1))).round().clip(0, 255).astype(np.uint8)
    )
    return pixels


def _has_display_range(samples: NDArray[np.integer], dataset: pydicom.Dataset) -> bool:
    """Return whether `BitsStored` gives black and white: not for signed data or a mostly unused 16-bit range."""
    if dataset.PixelRepresentation == 1 or "ModalityLUTSequence" in dataset or (dataset.get("RescaleSlope") or 1) < 0:
        return False
    return bool(8 <= dataset.BitsStored < 16 or (dataset.BitsStored == 16 and samples.max() >= AMBIGUOUS_LIMIT))
