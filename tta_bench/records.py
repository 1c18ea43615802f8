"""A record: one (source model, target, stream, algorithm), with every setting's results and predictions."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from tta_bench.core.arrays import FloatArray, IntArray
from tta_bench.core.file_io import write_atomic
from tta_bench.core.hashing import hash_bytes
from tta_bench.storage.documents import FORMAT_VERSION, CorruptFileError, read_document, write_document

Scores = dict[str, float | None]
RECORDED_METRICS = ("auc", "f1")


class RunResult(BaseModel):
    """The result of one set of settings."""

    settings: dict[str, Any]
    error: str | None = None
    metrics: Scores = {}
    diagnostics: dict[str, float] = {}
    seconds: float
    costs: dict[str, float] = {}
    """What the settings cost when they run alone. docs/formats.md lists the keys; an old record has none."""


class Provenance(BaseModel):
    """The software, weights and hardware that produced a record."""

    versions: dict[str, str]
    algorithm_version: str
    checkpoint: str
    """The key of the source model."""
    trained_hash: str
    """The hash of the trained head, which distinguishes two trainings under one checkpoint key."""
    weights_tag: str
    weights_hash: str
    device: str
    precision: str
    threads: int


class Record(BaseModel):
    """The scores of one algorithm on one target. Its `Predictions` are in a separate file."""

    key: str
    dataset: str
    protocol: str
    synthetic: bool
    source: list[str]
    backbone: str
    seed: int
    target: str
    stream: str
    algorithm: str
    classes: list[str]
    class_counts: list[int]
    unadapted: Scores
    """The source model's scores on the same images."""
    runs: list[RunResult]
    provenance: Provenance
    predictions_hash: str = ""


@dataclass(frozen=True)
class Predictions:
    """A record's arrays, with the images in order of arrival.

    Attributes:
        probabilities: Shape [settings_count, image_count, class_count]; NaN for settings that failed.
        unadapted: The source model's probabilities, shape [image_count, class_count].
        labels: Class indices, shape [image_count].
        images: File hashes, shape [image_count].
        groups: Equal for the images of one patient, and for duplicates; shape [image_count].
        folds: The upper bound's cross-validation folds, and otherwise zero; shape [image_count].
        site_indices: Each image's index in its site, shape [image_count]. None in an old record.
    """

    probabilities: FloatArray
    unadapted: FloatArray
    labels: IntArray
    images: NDArray[np.bytes_]
    groups: IntArray
    folds: IntArray
    site_indices: IntArray | None = None


def write_record(path: Path, record: Record, predictions: Predictions) -> None:
    """Write `record` to `path`, and `predictions` to the `.npz` file of the same name."""
    buffer = io.BytesIO()
    arrays = {name: array for name, array in vars(predictions).items() if array is not None}
    np.savez(buffer, version=FORMAT_VERSION, **arrays)
    content = buffer.getvalue()
    write_atomic(path.with_suffix(".npz"), content)  # first, so that a record never exists without its predictions
    write_document(path, record.model_copy(update={"predictions_hash": hash_bytes(content)}))


def read_record(path: Path) -> Record:
    """Read `records/<key>.json`.

    Raises:
        CorruptFileError: Its checksum or its key does not match.
    """
    record = read_document(path, Record)
    if record.key != path.stem:
        raise CorruptFileError(f"{path} is damaged: it holds the record {record.key}")
    return record


def read_verified_prediction_bytes(path: Path, record: Record) -> bytes:
    """Return the content of a record's `.npz` file, after comparing its hash with `record.predictions_hash`."""
    predictions_path = path.with_suffix(".npz")
    content = predictions_path.read_bytes() if predictions_path.exists() else b""
    if hash_bytes(content) != record.predictions_hash:
        raise CorruptFileError(f"{predictions_path} is {'damaged' if content else 'missing'}")
    return content


def read_predictions(path: Path, record: Record) -> Predictions:
    """Read the predictions of the record that `read_record(path)` returned.

    Raises:
        CorruptFileError: They are missing, or their hash does not match.
    """
    with np.load(io.BytesIO(read_verified_prediction_bytes(path, record))) as arrays:
        return Predictions(**{name: arrays[name] for name in arrays.files if name != "version"})
