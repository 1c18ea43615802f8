"""The rule for replacing an existing file with an output of `tta-bench adapt`."""

import json
from collections.abc import Sequence
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import write_atomic
from tta_bench.core.hashing import hash_bytes, hash_file, hash_json
from tta_bench.core.locking import hold_lock
from tta_bench.inference.history import ImageFile


class OutputFile:
    """The file of `--out` or `--report`. A hidden sidecar file records its hash, and that of each image in it.

    An existing file is replaced only if it is an unedited output for the same images, or adds nothing to the new one.

    Args:
        option: The name of the command's option, for messages.
        path: The file.
        header: The text that every file of this kind starts with.
        state_path: The state of this run, if it has one.
        force: Whether to replace any regular file.
    """

    def __init__(self, option: str, path: Path, header: str, state_path: Path | None, force: bool) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"{option} is {path}, which is not a regular file")
        self._option, self._path, self._header, self._force = option, path.resolve(), header.encode(), force
        self._sidecar_path = self._path.with_name(f".{self._path.name}.json")
        self._state_hash = hash_json(str(state_path)) if state_path else None

    def require_replaceable(self, files: Sequence[ImageFile], contents: Sequence[str] = ()) -> None:
        """Raise `InputError` if writing the output for `files` would lose anything.

        Args:
            files: The images of this run.
            contents: The new content, and its forms in older versions. Before they are known, a file that might equal
                one is accepted.
        """
        if self._force or not self._path.exists() or self._is_rerun(files):
            return
        if not contents:
            with self._path.open("rb") as file:
                if file.read(len(self._header)) == self._header:
                    return
        elif hash_file(self._path) in {hash_bytes(content.encode()) for content in contents}:
            return
        raise InputError(
            f"{self._path} exists and is not an output of {self._option} for the same images, so its content would be "
            "lost; choose another name, or replace it with --force"
        )

    def write(self, files: Sequence[ImageFile], contents: Sequence[str]) -> None:
        """Write the first of `contents`. The arguments are those of `require_replaceable`."""
        sidecar = {
            "table": hash_bytes(contents[0].encode()),
            "state": self._state_hash,
            "images": sorted(_get_file_hashes(files)),
        }
        with hold_lock(self._path.with_name(".tta-bench.lock")):
            self.require_replaceable(files, contents)
            write_atomic(self._path, contents[0])
            write_atomic(self._sidecar_path, json.dumps(sidecar))

    def _is_rerun(self, files: Sequence[ImageFile]) -> bool:
        try:
            sidecar = json.loads(self._sidecar_path.read_bytes())
            table_hash, state_hash, old_hashes = sidecar["table"], sidecar["state"], set(sidecar["images"])
        except OSError, ValueError, LookupError, TypeError:
            return False
        new_hashes = _get_file_hashes(files)
        # If the same state has not seen the old images, their run was interrupted; more may have arrived since.
        is_continuation = self._state_hash is not None and state_hash == self._state_hash and old_hashes <= new_hashes
        return bool(table_hash == hash_file(self._path)) and (old_hashes == new_hashes or is_continuation)


def _get_file_hashes(files: Sequence[ImageFile]) -> set[str]:
    return {file.file_hash for file in files}
