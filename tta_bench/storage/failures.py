"""The cause of a job's failure, stored beside its log until the job is retried."""

from typing import Literal

from pydantic import BaseModel, ValidationError

from tta_bench.core.file_io import write_atomic
from tta_bench.storage.output_directory import OutputDirectory


class JobFailure(BaseModel):
    cause: str
    kind: Literal["error", "refused", "memory", "disk", "died"] = "error"

    def save(self, output_directory: OutputDirectory, key: str) -> None:
        write_atomic(output_directory.get_failure_path(key), self.model_dump_json())

    @classmethod
    def load(cls, output_directory: OutputDirectory, key: str) -> JobFailure | None:
        try:
            return cls.model_validate_json(output_directory.get_failure_path(key).read_bytes())
        except FileNotFoundError, ValidationError:
            return None
