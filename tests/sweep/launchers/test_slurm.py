"""The Slurm launcher, on a real one-node cluster. Limits that require accounting come from a mock `sacctmgr`."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from helpers import (
    ENVIRONMENT,
    ONE_TARGET,
    assert_input_error,
    invoke_cli,
    run_collect,
    run_sweep_in_process,
    start_sweep_process,
    wait_for_exit,
    wait_until,
    write_sweep,
)
from tools import run_command

from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.launchers.slurm.commands import load_task_ids

pytestmark = pytest.mark.slurm
BLOCKING_PLUGIN = """
import os, pathlib, time
from tta_bench.algorithms import algorithms

@algorithms.register("blocking")
class Blocking(algorithms["t3a"]):
    grid = {}

    def start(self):
        super().start()
        marker = pathlib.Path(__file__).with_name("blocked")
        if "SLURM_JOB_ID" in os.environ and not marker.exists():
            marker.write_text(os.environ["SLURM_JOB_ID"])
            time.sleep(3600)
"""


def list_tasks(*fields):
    """Return the values of squeue's format `fields` for every queued task."""
    environment = {name: os.environ[name] for name in ("PATH", "SLURM_CONF")}
    command = "squeue", "--all", "--array", "--noheader", f"--format={'|'.join(fields)}"
    return [tuple(line.split("|")) for line in run_command(*command, env=environment).splitlines()]


@pytest.fixture
def submit(cluster, tmp_path, data_directory):
    """A function that submits a sweep of two seeds without waiting, and returns its standard error."""

    def submit_sweep(*options, exit_code=0, **slurm):
        path = write_sweep(tmp_path, seeds=[0, 1], slurm={"partition": "stopped", **slurm})
        arguments = path, "--data", data_directory, "--out", tmp_path / "out", "--launcher", "slurm", "--no-wait"
        result = invoke_cli("sweep", *arguments, *options)
        assert result.exit_code == exit_code, result.output
        return result.stderr

    return submit_sweep


@pytest.fixture
def wrap_command(tmp_path, monkeypatch):
    """A function that puts a shell script first on the PATH. In the script, $REAL is the command that it hides."""
    (directory := tmp_path / "bin").mkdir()
    original_path = os.environ["PATH"]
    monkeypatch.setenv("PATH", os.pathsep.join([str(directory), original_path]))

    def write_wrapper(name, script):
        (directory / name).write_text(f"#!/bin/sh\nREAL={shutil.which(name, path=original_path)}\n{script}\n")
        (directory / name).chmod(0o755)

    return write_wrapper


@pytest.fixture
def set_accounting_limits(wrap_command):
    def write_mock_commands(association="|", qos="|"):
        """Each argument is `MaxSubmitJobs|MaxWall`."""
        wrap_command(
            "scontrol", """$REAL "$@" | sed 's/^\\(AccountingStorageEnforce\\).*/\\1 = associations,limits/'"""
        )
        wrap_command(
            "sacctmgr",
            f"""case $4 in
            user) echo lab;;
            association) echo 'other||normal|1|00:01:00'; echo 'lab||normal|{association}';;
            qos) echo 'debug||1|00:01:00'; echo 'normal||{qos}';;
            esac""",
        )

    return write_mock_commands


def read_submission_scripts(tmp_path):
    """Return the set of #SBATCH options of each stage."""
    scripts = [path.read_text() for path in (tmp_path / "out/slurm/logs").glob("*_submission.sh")]
    return {re.search(r"job-name=tta-(\w+)", text)[1]: set(re.findall(r"#SBATCH --(.*)", text)) for text in scripts}


def test_sweep_launched_inside_srun_survives_requeue_and_gives_local_tables(cluster, tmp_path, data_directory):
    (tmp_path / "blocking.py").write_text(BLOCKING_PLUGIN)
    path = write_sweep(tmp_path, plugins=["blocking.py"], algorithms=["source", "blocking"], dataset=ONE_TARGET)
    run_sweep_in_process(path, data_directory, tmp_path / "local")
    output_directory = tmp_path / "out dir"
    arguments = path, "--data", data_directory, "--out", output_directory, "--launcher", "slurm", "--minutes", "20"

    # The step's binding to both CPUs is outside the allocation of every one-CPU task that inherits it.
    srun = "srun", "--cpus-per-task=2", "--cpu-bind=mask_cpu:0x3"
    command = [*srun, sys.executable, "-m", "tta_bench.sweep", *arguments, "--no-wait"]
    subprocess.run(command, env=ENVIRONMENT | cluster, check=True, capture_output=True)
    task_ids = load_task_ids(OutputDirectory(output_directory))

    job_id = wait_until(lambda: (tmp_path / "blocked").exists() and (tmp_path / "blocked").read_text(), 600)
    wait_until(lambda: list((output_directory / "sweeps").glob("*.json")))  # a task accepts the plan
    waiting_process = start_sweep_process(*arguments, "--details", environment=cluster)
    run_command("scontrol", "requeue", job_id)
    assert "Restarts=1" in run_command("scontrol", "show", "job", job_id)
    assert wait_for_exit(waiting_process)[0] == run_collect(tmp_path / "local")
    assert run_collect(output_directory, "--format", "json") == run_collect(tmp_path / "local", "--format", "json")
    assert len(list((output_directory / "slurm/logs").glob("*_submitted.pkl"))) == len(set(task_ids.values()))


def test_refused_data_cancels_dependent_tasks_and_stores_no_plan(cluster, tmp_path, data_directory):
    (data_directory / "sites/B/0/empty.jpg").touch()
    arguments = write_sweep(tmp_path, dataset=ONE_TARGET), "--data", data_directory, "--out", tmp_path / "out"
    assert "empty.jpg" in assert_input_error("sweep", *arguments, "--launcher", "slurm")
    assert {state for (state,) in list_tasks("%T")} <= {"COMPLETING"}
    assert "holds no sweep" in assert_input_error("status", tmp_path / "out")


def test_slurm_input_variables_change_neither_partition_nor_queue(submit, monkeypatch):
    variables = {"SBATCH_PARTITION": "short", "SBATCH_TIMELIMIT": "1", "SQUEUE_PARTITION": "main"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    submit("--minutes", 20)
    tasks = list_tasks("%i", "%P", "%l")
    assert {task[1:] for task in tasks} == {("stopped", "20:00")}
    submit("--minutes", 20)
    assert sorted(list_tasks("%i", "%P", "%l")) == sorted(tasks)
    assert variables.items() <= os.environ.items()


def test_tasks_in_hidden_partition_are_submitted_once(submit, wrap_command):
    # The tests run as root, to whom squeue shows hidden partitions; the wrapper gives it a user's view.
    wrap_command("squeue", 'case "$*" in *--all*) exec $REAL "$@";; *) exec $REAL --partition=main "$@";; esac')
    submit(partition="hidden")
    task_ids = sorted(list_tasks("%i"))
    assert task_ids
    submit(partition="hidden")
    assert sorted(list_tasks("%i")) == task_ids


def test_minutes_are_capped_at_partition_limit_and_status_shows_pending_reason(submit, tmp_path):
    message = submit(partition="short", minutes=240)
    assert "Warning: slurm.minutes is 240, over the limit of the partition short; its jobs request 30" in message
    assert set(list_tasks("%l")) == {("30:00",)}
    # Slurm assigns reasons in a later scheduling cycle.
    wait_until(lambda: {("PartitionDown",), ("Dependency",)} <= set(list_tasks("%r")), 90)
    status = invoke_cli("status", tmp_path / "out")
    assert status.exit_code == 0
    assert "Pending in Slurm: 3 job(s), reason PartitionDown" in status.stdout
    assert "reason Dependency" in status.stdout
    assert "Held" not in status.stdout


def test_arrays_are_split_at_max_array_tasks(submit):
    submit()
    array_lengths = Counter(array_id for name, array_id in list_tasks("%j", "%F") if name == "tta-features")
    assert sorted(array_lengths.values()) == [2, 4]


def test_constraint_applies_only_to_gpu_partition(submit):
    submit(partition="gpu", cpu_partition="stopped", constraint="fast")
    tasks = set(list_tasks("%j", "%P", "%f"))
    assert {task[1:] for task in tasks} == {("gpu", "fast"), ("stopped", "(null)")}
    assert {("tta-train", "gpu", "fast"), ("tta-prepare", "stopped", "(null)")} <= tasks


@pytest.mark.parametrize(
    ("settings", "expected_options"),
    [
        ({}, {"gres=gpu:1"}),
        ({"gpu_type": "a100"}, {"gres=gpu:a100:1"}),
        ({"gpu_type": "a100", "gpu_option": "gpus"}, {"gpus=a100:1"}),
        ({"gpu_option": "gpus-per-node"}, {"gpus-per-node=1"}),
        ({"gpu_option": "none"}, set()),
    ],
)
def test_gpu_request_follows_gpu_type_and_gpu_option(submit, tmp_path, settings, expected_options):
    submit(partition="gpu", cpu_partition="stopped", **settings)
    options = read_submission_scripts(tmp_path)
    assert {option for option in options["train"] if option.startswith(("gres", "gpus"))} == expected_options
    assert not any(option.startswith(("gres", "gpus")) for option in options["prepare"])
    assert ("tta-train", "gpu") in list_tasks("%j", "%P")


def test_sbatch_options_reach_every_task(submit, tmp_path):
    submit(sbatch_options={"comment": "a b", "--contiguous": True, "exclusive": False})
    assert set(list_tasks("%k", "%O")) == {("a b", "1")}
    assert not any("exclusive" in option for option in read_submission_scripts(tmp_path)["train"])


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        (
            {"partition": "nowhere"},
            "refused the prepare jobs, and nothing was left queued: sbatch: error: invalid part",
        ),
        ({"cpu_partition": "main", "gpus": 1, "constraint": "absent"}, "refused the train jobs"),
    ],
)
def test_rejected_submission_leaves_no_task_and_no_plan(submit, tmp_path, settings, expected_message):
    message = submit(exit_code=2, **settings)
    assert expected_message in message
    assert message.count("submission failed") == 1
    assert list_tasks("%i") == []
    assert not (tmp_path / "out/cache/images").exists()
    assert "holds no sweep" in assert_input_error("status", tmp_path / "out")


@pytest.mark.parametrize("limits", [{"association": "9|00:45:00"}, {"association": "2|00:05:00", "qos": "9|00:45:00"}])
def test_jobs_are_merged_to_fit_accounting_limits(submit, set_accounting_limits, tmp_path, limits):
    set_accounting_limits(**limits)
    submit()
    tasks = list_tasks("%i", "%l")
    assert 0 < len(tasks) <= 9
    assert {time_limit for _, time_limit in tasks} == {"45:00"}
    status = invoke_cli("status", tmp_path / "out").stdout
    waiting_count = sum(int(count) for count in re.findall(r"^  \w+ +0 +0 +(\d+) +0$", status, re.MULTILINE))
    assert sum(map(int, re.findall(r"Pending in Slurm: (\d+)", status))) == waiting_count > 9


def test_submission_limit_below_stage_count_is_refused_before_submission(submit, set_accounting_limits, tmp_path):
    set_accounting_limits(association="3|")
    assert "allows 3 more; nothing was submitted" in submit(exit_code=2)
    assert not (tmp_path / "out/slurm/logs").exists()


@pytest.mark.parametrize(("changes_labels", "expected_pending_count"), [(False, 1), (True, 0)])
def test_queued_plan_outlives_later_run_unless_its_data_changed(
    submit, tmp_path, data_directory, changes_labels, expected_pending_count
):
    submit()
    if changes_labels:
        next((data_directory / "sites/B/0").iterdir()).rename(data_directory / "sites/B/1/moved.png")
    arguments = tmp_path / "small.yaml", "--data", data_directory, "--out", tmp_path / "out", "--launcher", "inline"
    assert invoke_cli("sweep", *arguments, "--set", "seeds=[2]", "--set", "algorithms=[source]").exit_code == 0
    assert invoke_cli("status", tmp_path / "out").stdout.count("has not passed") == expected_pending_count
