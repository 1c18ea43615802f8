"""The schema of a sweep file's `resources` and `slurm` keys."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from tta_bench.core.config import StrictModel
from tta_bench.core.errors import InputError

_KEYS_BY_SBATCH_OPTION = {
    "partition": "slurm.partition",
    "account": "slurm.account",
    "qos": "slurm.qos",
    "constraint": "slurm.constraint",
    "time": "slurm.minutes",
    "mem": "slurm.memory_gb",
    "cpus-per-task": "resources.threads",
}
_RESERVED_SBATCH_OPTIONS = {
    "array",
    "clusters",
    "dependency",
    "error",
    "hold",
    "job-name",
    "output",
    "signal",
    "wait",
    "wrap",
}


def _normalize_sbatch_options(raw_options: dict[str, str | bool | None]) -> dict[str, str | bool | None]:
    """Return the options without leading dashes, with True for a flag that is set and False for one that is not."""
    options: dict[str, str | bool | None] = {}
    for raw_name, value in raw_options.items():
        name = raw_name.lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise InputError(f"{raw_name!r} is not the long name of an sbatch option")
        if name in _KEYS_BY_SBATCH_OPTION:
            raise InputError(f"set {_KEYS_BY_SBATCH_OPTION[name]} instead of the option {name!r}")
        if name in _RESERVED_SBATCH_OPTIONS:
            raise InputError(f"the option {name!r} is reserved by the launcher")
        if "\n" in str(value):
            raise InputError(f"the value of {name!r} contains a line break")
        options[name] = {"true": True, "false": False}.get(str(value).lower(), True if value is None else value)
    return options


class ResourceConfig(StrictModel):
    workers: int | None = Field(None, ge=1, le=1024, description="Concurrent jobs on the CPU; by default one a core.")
    workers_per_gpu: int = Field(2, ge=1, le=64)
    threads: int | None = Field(None, ge=1, le=1024, description="For a backbone on the CPU; by default up to 8.")


class SlurmConfig(StrictModel):
    partition: str | None = None
    cpu_partition: str | None = Field(None, description="For the jobs that need no GPU; by default `partition`.")
    account: str | None = None
    qos: str | None = None
    constraint: str | None = Field(None, description="Node features for the jobs in `partition`.")
    cpu_constraint: str | None = Field(None, description="Node features for the jobs that need no GPU.")
    gpus: int | None = Field(None, ge=0, le=1, description="By default one, if the partition has any.")
    gpu_type: str | None = None
    gpu_option: Literal["gres", "gpus", "gpus-per-node", "gpus-per-task", "none"] = "gres"
    memory_gb: float | None = Field(None, gt=0)
    minutes: PositiveInt = 240
    at_once: PositiveInt = 256
    sbatch_options: Annotated[dict[str, str | bool | None], AfterValidator(_normalize_sbatch_options)] = {}
