"""Slurm's client commands, run independently of the caller's environment variables."""

import json
import logging
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from tta_bench.core.errors import InputError
from tta_bench.core.file_io import write_atomic
from tta_bench.storage.output_directory import OutputDirectory

logger = logging.getLogger(__name__)

_EXCLUDED_PREFIXES = (
    # Default options of the client commands, which override a batch script's or filter the output.
    *("SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SACCT_"),
    # The description of the allocation in which the caller runs.
    *("SLURM_", "SLURMD_", "SUBMITIT_", "PMI_", "PMIX_"),
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
_CONNECTION_VARIABLES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}


class SlurmCommandError(OSError):
    """A Slurm command returned a non-zero exit status."""


class QueuedTask(NamedTuple):
    state: str
    reason: str
    """Slurm's reason for a pending task, such as `Resources`."""


def _find_excluded_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_EXCLUDED_PREFIXES) and name not in _CONNECTION_VARIABLES
    }


@contextmanager
def exclude_caller_variables() -> Iterator[None]:
    """Remove Slurm's input and job variables from `os.environ` within the context, for submitit's call of `sbatch`."""
    excluded_variables = _find_excluded_variables()
    for name in excluded_variables:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(excluded_variables)


def run_slurm_command(*command: str) -> str:
    """Return the standard output of a Slurm client command."""
    excluded_variables = _find_excluded_variables()
    environment = {name: value for name, value in os.environ.items() if name not in excluded_variables}
    try:
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise InputError(f"--launcher slurm requires Slurm's commands, and {command[0]} is not on the PATH") from None
    except subprocess.CalledProcessError as error:
        raise SlurmCommandError(f"{' '.join(command)}: {error.stderr.strip()}") from None


def read_queue() -> dict[str, QueuedTask]:
    """Return the user's pending and running tasks by ID, including those in hidden partitions.

    It uses `squeue`, because `sacct` requires accounting, which many clusters disable.
    """
    output = run_slurm_command("squeue", "--me", "--all", "--array", "--noheader", "--format=%i|%T|%r")
    rows = (line.split("|", maxsplit=2) for line in output.splitlines())
    return {row[0].strip(): QueuedTask(row[1], row[2].strip()) for row in rows if len(row) == 3}


def load_task_ids(output_directory: OutputDirectory) -> dict[str, str]:
    """Return, by job key, the ID of the Slurm task to which the job was last submitted."""
    path = output_directory.slurm_directory / "tasks.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def save_task_ids(output_directory: OutputDirectory, task_ids: Mapping[str, str]) -> None:
    write_atomic(output_directory.slurm_directory / "tasks.json", json.dumps(task_ids))


def find_queued_tasks(output_directory: OutputDirectory, job_keys: set[str]) -> dict[str, QueuedTask]:
    """Return the Slurm task of each job that is in the queue. Slurm is not queried unless one was submitted."""
    task_ids = {key: task_id for key, task_id in load_task_ids(output_directory).items() if key in job_keys}
    try:
        queue = read_queue() if task_ids else {}
    except (InputError, SlurmCommandError) as error:  # the directory may have been copied from the cluster
        logger.debug("Slurm's queue is unavailable: %s", error)
        return {}
    return {key: queue[task_id] for key, task_id in task_ids.items() if task_id in queue}
