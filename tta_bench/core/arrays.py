"""Array type aliases and batching."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating]
IntArray = NDArray[np.integer]
ImageArray = NDArray[np.uint8]


def split_into_batches(indices: IntArray, batch_size: int) -> list[IntArray]:
    """Return consecutive slices of `indices`. Only the last can be shorter than `batch_size`."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
