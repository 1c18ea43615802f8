"""Detects blank and noise frames from their pixels alone, so it needs no source images."""

from enum import StrEnum

import numpy as np
from PIL import Image

from tta_bench.core.arrays import ImageArray
from tta_bench.data.images.preprocess import Preprocessing

_MAX_SIDE_LENGTH = 112
_LAG = 2  # in pixels; resizing correlates adjacent ones
_MIN_STD = 2.0  # in gray levels
_MIN_NOISE_STD = 8.0  # weaker noise looks like a blank frame
_MIN_CORRELATION = 0.07
_MIN_CORRELATION_SIDE_LENGTH = 48  # in a smaller region, the pixels of real images can be uncorrelated too


class Flag(StrEnum):
    """The values of the CSV column `flag`."""

    NONE = ""
    BLANK = "blank"
    NOISE = "noise"
    UNLIKE_SOURCE = "unlike_source"


def classify_frame(pixels: ImageArray, preprocessing: Preprocessing) -> Flag:
    """Return `BLANK`, `NOISE` or `NONE` for the output of `preprocessing`, uint8 [size, size, 3]."""
    side_length = min(len(pixels), _MAX_SIDE_LENGTH)
    image = Image.fromarray(pixels.mean(axis=2, dtype=np.float32))
    gray = np.asarray(image.resize((side_length, side_length), Image.Resampling.BOX))
    if preprocessing.recipe != "plain" or preprocessing.fit == "pad":  # the mask and the padding are not content
        margin = side_length // 4
        gray = gray[margin : side_length - margin, margin : side_length - margin]
    gray, std = gray - gray.mean(), gray.std()
    if std < _MIN_STD:
        return Flag.BLANK
    if len(gray) < _MIN_CORRELATION_SIDE_LENGTH:
        return Flag.NONE
    covariance = max((gray[_LAG:] * gray[:-_LAG]).mean(), (gray[:, _LAG:] * gray[:, :-_LAG]).mean())
    if covariance >= _MIN_CORRELATION * std**2:
        return Flag.NONE
    return Flag.BLANK if std < _MIN_NOISE_STD else Flag.NOISE
