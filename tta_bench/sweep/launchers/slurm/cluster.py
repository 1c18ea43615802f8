"""The cluster's partitions and limits, which are read before anything is submitted."""

import getpass
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tta_bench.core.errors import InputError
from tta_bench.sweep.launchers.config import SlurmConfig
from tta_bench.sweep.launchers.slurm.commands import SlurmCommandError, read_queue, run_slurm_command

logger = logging.getLogger(__name__)

_DEFAULT_MAX_ARRAY_SIZE = 1001

type Row = dict[str, str]


@dataclass(frozen=True)
class PartitionLimits:
    """What the user may request in a partition. None means that there is no limit, or that it is unknown."""

    has_gpus: bool
    max_cpu_count: int | None
    max_minutes: int | None
    max_submitted_count: int | None


class Cluster:
    """A snapshot of the cluster's configuration, for the account and QOS in `config`."""

    def __init__(self, config: SlurmConfig) -> None:
        self._config = config
        output = run_slurm_command("scontrol", "show", "config")
        self._parameters: Row = dict(re.findall(r"^(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", output, re.MULTILINE))
        output = run_slurm_command("scontrol", "--all", "--oneliner", "show", "partition")
        self._partitions: list[Row] = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in output.splitlines()]
        output = run_slurm_command("sinfo", "--all", "--exact", "--noheader", "--format=%R|%c|%G")
        self._node_groups = _parse_rows(output, ["partition", "cpu_count", "gres"])
        self._associations: list[Row] = []
        self._qos_rows: list[Row] = []
        if "limits" in self._parameters.get("AccountingStorageEnforce", ""):
            try:
                self._read_accounting_limits()
            except (InputError, SlurmCommandError) as error:  # some sites deny sacctmgr to users; sbatch still checks
                logger.debug("The accounting limits are unknown: %s", error)

    def _read_accounting_limits(self) -> None:
        user = getpass.getuser()
        cluster = f"cluster={self._parameters.get('ClusterName', '')}"
        default_accounts = [row["DefaultAccount"] for row in _query_accounting(["user", user], ["DefaultAccount"])]
        accounts = [self._config.account.lower()] if self._config.account else default_accounts
        columns = ["Account", "Partition", "DefaultQOS", "MaxSubmitJobs", "MaxWall"]
        associations = _query_accounting(["association", f"user={user}", cluster], columns)
        self._associations = [row for row in associations if row["Account"] in accounts]
        self._qos_rows = _query_accounting(["qos"], ["Name", "Flags", "MaxSubmitJobsPerUser", "MaxWall"])

    @property
    def max_array_length(self) -> int:
        """The most tasks in one array. It is 1 if arrays are disabled."""
        limits = [int(self._parameters.get("MaxArraySize", _DEFAULT_MAX_ARRAY_SIZE))]
        limits += map(int, re.findall(r"max_array_tasks=(\d+)", self._parameters.get("SchedulerParameters", "")))
        return max(min(limits), 1)

    def count_free_task_slots(self, partitions: Iterable[str | None]) -> int | None:
        """Return how many more tasks the user can submit under MaxSubmitJobs and MaxJobCount; None if unlimited."""
        free_counts = []
        if (limit := _find_minimum(self.get_limits(name).max_submitted_count for name in partitions)) is not None:
            free_counts.append(limit - len(read_queue()))
        if (limit := _parse_count(self._parameters.get("MaxJobCount", ""))) is not None:
            output = run_slurm_command("squeue", "--all", "--array", "--states=all", "--noheader", "--format=%i")
            free_counts.append(limit - len(output.splitlines()))
        return _find_minimum(free_counts)

    def get_limits(self, partition: str | None) -> PartitionLimits:
        """Return the limits of `partition`: a name, names joined by commas, or None for the default partition."""
        if partition:
            rows = [row for row in self._partitions if row.get("PartitionName") in partition.split(",")]
        else:
            rows = [row for row in self._partitions if row.get("Default") == "YES"]
        limits = [self._get_single_partition_limits(row) for row in rows]
        return PartitionLimits(
            has_gpus=any(limit.has_gpus for limit in limits),
            max_cpu_count=_find_minimum(limit.max_cpu_count for limit in limits),
            max_minutes=_find_minimum(limit.max_minutes for limit in limits),
            max_submitted_count=_find_minimum(limit.max_submitted_count for limit in limits),
        )

    def _get_single_partition_limits(self, partition: Row) -> PartitionLimits:
        name = partition["PartitionName"]
        node_groups = [group for group in self._node_groups if group["partition"] == name]
        largest_cpu_count = max((_parse_count(group["cpu_count"]) or 0 for group in node_groups), default=0)
        association = _find_row(self._associations, "Partition", name) or _find_row(self._associations, "Partition", "")
        partition_qos = _find_row(self._qos_rows, "Name", partition.get("QoS", ""))
        job_qos = _find_row(self._qos_rows, "Name", self._config.qos or association.get("DefaultQOS") or "normal")
        # Slurm applies the first of these that defines a limit.
        qos_rows = [job_qos, partition_qos] if "OverPartQOS" in job_qos.get("Flags", "") else [partition_qos, job_qos]
        wall_times = [row.get("MaxWall") for row in (*qos_rows, association)]
        submit_limits = [*(row.get("MaxSubmitJobsPerUser") for row in qos_rows), association.get("MaxSubmitJobs")]
        time_limits = [next(filter(None, wall_times), "")]
        if "PartitionTimeLimit" not in job_qos.get("Flags", ""):
            time_limits.append(partition.get("MaxTime", ""))
        return PartitionLimits(
            has_gpus=any("gpu" in group["gres"] for group in node_groups),
            max_cpu_count=_find_minimum([largest_cpu_count or None, _parse_count(partition.get("MaxCPUsPerNode", ""))]),
            max_minutes=_find_minimum(map(parse_minutes, time_limits)),
            max_submitted_count=_parse_count(next(filter(None, submit_limits), "")),
        )


def parse_minutes(duration: str) -> int | None:
    """Return the whole minutes of a duration `[days-]hours:minutes:seconds`, or None for `UNLIMITED` and the like."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", duration)):
        return None
    days, hours, minutes = map(int, match.groups(default="0"))
    return (days * 24 + hours) * 60 + minutes


def _query_accounting(query: Sequence[str], columns: Sequence[str]) -> list[Row]:
    output = run_slurm_command("sacctmgr", "--noheader", "--parsable2", "show", *query, f"format={','.join(columns)}")
    return _parse_rows(output, columns)


def _parse_rows(output: str, columns: Sequence[str]) -> list[Row]:
    rows = (line.split("|") for line in output.splitlines())
    return [dict(zip(columns, map(str.strip, row), strict=True)) for row in rows if len(row) == len(columns)]


def _find_row(rows: Iterable[Row], column: str, value: str) -> Row:
    return next((row for row in rows if row[column].lower() == value.lower()), {})


def _parse_count(text: str) -> int | None:
    return int(match[0]) if (match := re.match(r"\d+", text)) else None


def _find_minimum(limits: Iterable[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
