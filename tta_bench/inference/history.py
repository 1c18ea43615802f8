"""The notes of an adapter state: which images it has adapted on, and in what input format."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tta_bench.api import STATE_KIND
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_json
from tta_bench.data.images.preprocess import Crop
from tta_bench.models.checkpoints import CheckpointMetadata
from tta_bench.models.safetensors_io import read_metadata


class ImageFile(NamedTuple):
    """An image's path, its path relative to the image directory, and its file hash."""

    path: str
    name: str
    file_hash: str


class ImageHistory:
    """The images that a state has adapted on, identified by their file hashes and pixel hashes.

    A state of version 0.1.0 has instead the list `seen`, with a hash of each image's name and file hash together.

    Args:
        state_path: The state file, for messages.
        metadata: The model of this run.
        notes: The notes of the state, or an empty mapping for a new one.

    Raises:
        InputError: The state was made with another input format than `metadata` has.
    """

    def __init__(self, state_path: Path | None, metadata: CheckpointMetadata, notes: Mapping[str, Any]) -> None:
        self._state_path, self._notes = state_path, notes
        self._name_hashes = set(notes.get("seen", ()))
        self._file_hashes = set(notes.get("file_hashes", ()))
        self._pixel_hashes = set(notes.get("pixel_hashes", ()))
        preprocessing = metadata.preprocessing
        self._input_format = {
            "preprocessing": preprocessing.recipe,
            "image size": preprocessing.size,
            "fit": preprocessing.fit,
            "crop": preprocessing.crop,
            "full_decode": preprocessing.full_decode,
            "mean": list(metadata.mean),
            "std": list(metadata.std),
            "architecture arguments": metadata.arguments,
        }
        for key, saved_value in notes.get("input_format", {}).items():
            if saved_value != self._input_format.get(key):
                raise InputError(
                    f"{state_path} was saved with another {key}: {saved_value}; expected {self._input_format.get(key)}"
                )

    @property
    def image_count(self) -> int:
        return len(self._name_hashes) + len(self._pixel_hashes)

    def select_new_files(
        self, files: Sequence[ImageFile], pixel_hashes: Mapping[ImageFile, str] | None = None
    ) -> list[ImageFile]:
        """Return the files that the state has not seen, by their bytes and, if given, by their `pixel_hashes`."""
        seen_hashes = self._file_hashes | {file.file_hash for file in files if self._has_name_hash(file)}
        new_files = [file for file in files if file.file_hash not in seen_hashes]
        if pixel_hashes:
            new_files = [file for file in new_files if pixel_hashes[file] not in self._pixel_hashes]
        if not new_files:
            raise InputError(
                f"{self._state_path} has already adapted on all of these images, and would count them twice"
            )
        return new_files

    def add_images(self, files: Sequence[ImageFile], pixel_hashes: Sequence[str]) -> None:
        """Record every file of a run, including those that it left out, and the pixel hashes that it adapted on."""
        self._file_hashes.update(file.file_hash for file in files)
        self._pixel_hashes.update(pixel_hashes)

    def to_notes(self) -> dict[str, Any]:
        return {
            **self._notes,
            "input_format": self._input_format,
            "file_hashes": sorted(self._file_hashes),
            "pixel_hashes": sorted(self._pixel_hashes),
        }

    def _has_name_hash(self, file: ImageFile) -> bool:
        """The name in `seen` is relative to that run's directory, so every suffix of the path is tried."""
        parts = Path(os.path.abspath(file.path)).parts if self._name_hashes else ()
        names = ("/".join(parts[index:]) for index in range(1, len(parts)))
        return any(hash_json(name, file.file_hash) in self._name_hashes for name in names)


def read_state_crop(state_path: Path | None) -> Crop | None:
    """Return the fundus crop that a state was made with, or None if there is no state or it does not say."""
    notes = read_metadata(state_path, STATE_KIND)["notes"] if state_path and state_path.exists() else {}
    if "input_format" in notes:
        crop: Crop = notes["input_format"]["crop"]
        return crop
    return "threshold" if "seen" in notes else None  # version 0.1.0 has this crop alone


def read_state_algorithm(state_path: Path | None) -> str | None:
    """Return the name of the algorithm that saved a state, or None if there is no state."""
    return read_metadata(state_path, STATE_KIND)["made_by"]["algorithm"] if state_path and state_path.exists() else None
