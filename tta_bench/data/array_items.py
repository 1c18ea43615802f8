"""Images that are rows of a `.npy` array. `<array path>#<index>` stands for one wherever a file's path is expected."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.arrays import ImageArray
from tta_bench.core.errors import InputError

_ITEM_PATH = re.compile(r"(.+\.npy)#(\d+)", re.DOTALL)


def format_item_path(array_path: Path, index: int) -> str:
    """Return the path of the image at `index` of an array."""
    return f"{array_path}#{index}"


def parse_item_path(path: str) -> tuple[str, int] | None:
    """Return the array's path and the image's index, or None if `path` is an ordinary file."""
    match = _ITEM_PATH.fullmatch(path)
    return (match[1], int(match[2])) if match else None


def open_array(path: str | Path) -> NDArray[np.generic]:
    """Memory-map a `.npy` file. An array of Python objects is refused, so nothing is unpickled."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a readable array of numbers: {error}") from None


def open_image_array(path: str | Path, name: object = None) -> ImageArray:
    """Memory-map images, uint8 [image_count, height, width] or [image_count, height, width, 3].

    Args:
        path: The `.npy` file.
        name: What an error message calls the array, if not `path`.
    """
    array = open_array(path)
    if array.dtype != np.uint8 or not (array.ndim == 3 or (array.ndim == 4 and array.shape[3] == 3)):
        raise InputError(
            f"{name or path} has dtype {array.dtype} and shape {array.shape}; "
            "expected uint8 images of shape [count, height, width] or [count, height, width, 3]"
        )
    return array.view(np.uint8)


def load_array_item(array_path: str, index: int) -> ImageArray:
    """Return one image of an array, uint8 [height, width] or [height, width, 3]."""
    images = open_image_array(array_path)
    if index >= len(images):
        raise InputError(f"{array_path} has {len(images)} images; expected more than {index}")
    return np.array(images[index])
