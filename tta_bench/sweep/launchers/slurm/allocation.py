"""The sbatch parameters of a task, within the limits of its partition."""

import math
from dataclasses import dataclass
from typing import Any

from tta_bench.sweep.launchers.config import SlurmConfig
from tta_bench.sweep.launchers.slurm.cluster import Cluster

_MAX_SIGNAL_DELAY_SECONDS = 90


@dataclass(frozen=True)
class Allocation:
    """The partition, time limit and GPU request of one kind of task."""

    config: SlurmConfig
    partition: str | None
    constraint: str | None
    minutes: int
    requests_gpu: bool
    device: str | None
    """`cpu` where the nodes have GPUs that Slurm allocates to other jobs. None uses a GPU if one is visible."""

    def get_submitit_parameters(self, cpu_count: int) -> dict[str, Any]:
        """Return the keyword arguments of `SlurmExecutor.update_parameters`, for a task with `cpu_count` CPUs."""
        config = self.config
        options: dict[str, str | bool | None] = {"requeue": True, "hold": True, **config.sbatch_options}
        if self.requests_gpu and config.gpu_option != "none":
            request = f"{config.gpu_type}:1" if config.gpu_type else "1"
            if config.gpu_option == "gres":
                request = f"gpu:{request},{options['gres']}" if "gres" in options else f"gpu:{request}"
            options[config.gpu_option] = request
        if config.gpu_option in {"gpus", "gpus-per-task"}:
            options.setdefault("ntasks", "1")  # Slurm requires a task count with these options
        return {
            "partition": self.partition,
            "account": config.account,
            "qos": config.qos,
            "constraint": self.constraint,
            "cpus_per_task": cpu_count,
            "srun_args": [f"--cpus-per-task={cpu_count}"],  # Slurm 22.05's srun does not inherit it from sbatch
            "mem": f"{math.ceil(config.memory_gb * 1024)}M" if config.memory_gb else None,
            "time": self.minutes,
            "signal_delay_s": min(_MAX_SIGNAL_DELAY_SECONDS, self.minutes * 10),
            "array_parallelism": config.at_once,
            "wckey": None,  # some clusters reject submitit's default
            "additional_parameters": {name: value for name, value in options.items() if value is not False},
        }


def select_allocation(config: SlurmConfig, cluster: Cluster, can_use_gpu: bool) -> Allocation:
    """Return the allocation of the jobs that can use a GPU, or of those that cannot."""
    if config.gpus is None:
        has_gpus = bool(config.gpu_type) or config.gpu_option != "gres" or cluster.get_limits(config.partition).has_gpus
    else:
        has_gpus = config.gpus > 0
    requests_gpu = can_use_gpu and has_gpus
    partition, constraint = config.partition, config.constraint
    if not requests_gpu and (config.cpu_partition or config.cpu_constraint):
        partition, constraint = config.cpu_partition or partition, config.cpu_constraint
    limits = cluster.get_limits(partition)
    options_request_gpu = any("gpu" in f"{name}={value}" for name, value in config.sbatch_options.items())
    return Allocation(
        config=config,
        partition=partition,
        constraint=constraint,
        minutes=min(config.minutes, limits.max_minutes or config.minutes),
        requests_gpu=requests_gpu,
        device="cpu" if limits.has_gpus and not (requests_gpu or options_request_gpu) else None,
    )
