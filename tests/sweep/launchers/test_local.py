"""The local launcher with real worker processes: concurrency, failures and kills."""

import errno
import os
import re
import signal
import sys
from multiprocessing.context import SpawnContext

import pytest
import torch
from helpers import (
    ONE_TARGET,
    invoke_cli,
    list_sweep_arguments,
    run_collect,
    run_sweep_in_process,
    start_sweep_process,
    wait_for_exit,
    wait_until,
    write_sweep,
)
from processes import PreloadedProcess

from benchmarks.kills import list_worker_pids, read_process_file, run_kill_test
from tta_bench.records import read_record, read_verified_prediction_bytes

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc or GNU OpenMP")
FAULTY_PLUGIN = """
import os, pathlib, time, torch
from tta_bench.algorithms import algorithms

def register(name, fault):
    @algorithms.register(name)
    class Faulty(algorithms["source"]):
        def start(self):
            fault(pathlib.Path(__file__).with_name(name))

def run_once(action):
    return lambda marker: marker.exists() or (marker.touch(), action())

def raise_out_of_memory():
    raise torch.OutOfMemoryError("out of memory")

register("exits", lambda marker: os._exit(3))
register("raises", lambda marker: 1 / 0)
register("aborts-once", run_once(os.abort))
register("out-of-memory-once", run_once(raise_out_of_memory))
register("hangs", lambda marker: (marker.touch(), time.sleep(3600)))
"""


@pytest.fixture
def preloaded_workers(monkeypatch):
    """Start the workers of this process's launcher from the fork server, on the CPU."""
    monkeypatch.setattr(SpawnContext, "Process", PreloadedProcess)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def write_faulty_sweep(tmp_path, *algorithms):
    """Write a sweep of `algorithms` with the faulty plugin, and return its command-line arguments."""
    (tmp_path / "faulty.py").write_text(FAULTY_PLUGIN)
    write_sweep(tmp_path, plugins=["faulty.py"], algorithms=list(algorithms), dataset=ONE_TARGET, train={"steps": 2})
    return list_sweep_arguments(tmp_path)


def test_concurrent_launchers_run_each_job_once_and_worker_count_does_not_change_tables(completed_sweep, tmp_path):
    output_directory = tmp_path / "out"
    arguments = list_sweep_arguments(completed_sweep, output_directory)
    processes = [start_sweep_process(*arguments, "--details", "--workers", count) for count in (1, 3)]
    assert [wait_for_exit(process)[0] for process in processes] == [run_collect(completed_sweep / "out")] * 2
    options = "--format", "json", "--selection", "all"
    assert run_collect(output_directory, *options) == run_collect(completed_sweep / "out", *options)
    assert {path.read_text().count("Running: ") for path in (output_directory / "jobs").glob("*.log")} == {1}


@pytest.mark.usefixtures("preloaded_workers", "restore_registry")
def test_faulty_job_fails_or_is_retried_without_affecting_others(tmp_path, data_directory, capfd):
    arguments = write_faulty_sweep(tmp_path, "exits", "raises", "aborts-once", "out-of-memory-once", "source")
    result = invoke_cli("sweep", *arguments, "--workers", 2)
    tables, errors = result.stdout, result.stderr + capfd.readouterr().err
    assert result.exit_code == 1, errors
    assert "2 job(s) failed" in errors
    assert "Missing (failed" in tables
    assert "Traceback" not in errors
    assert len(list((tmp_path / "out/records").glob("*.json"))) == 3
    status = invoke_cli("status", tmp_path / "out")
    assert status.exit_code == 1
    for expected_text in ("ZeroDivisionError", "terminated with exit status 3", ".log", "Checkpoint of"):
        assert expected_text in status.stdout
    assert ["adapt", "3", "0", "0", "2"] in [line.split() for line in status.stdout.splitlines()]


@pytest.mark.usefixtures("preloaded_workers")
@pytest.mark.parametrize("launcher", ["local", "inline"])
def test_unreadable_images_of_all_sites_are_refused_before_training(tmp_path, data_directory, launcher):
    for site in ("A", "Home"):
        (data_directory / "sites" / site / "0/empty.jpg").touch()
    write_sweep(tmp_path)
    result = invoke_cli("sweep", *list_sweep_arguments(tmp_path), "--launcher", launcher)
    assert result.exit_code == 2
    assert result.stderr.count("empty.jpg") == 2
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out/checkpoints").exists()


@linux_only
@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_workers_exit_with_their_launcher(tmp_path, data_directory, signal_number, exit_code):
    process = start_sweep_process(
        *write_faulty_sweep(tmp_path, "hangs"), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until((tmp_path / "hangs").exists)
    worker_pids = list_worker_pids(process)
    assert worker_pids
    assert "Running: hangs on B" in invoke_cli("status", tmp_path / "out").stdout
    assert invoke_cli("clean", tmp_path / "out").exit_code == 2
    process.send_signal(signal_number)
    assert "Traceback" not in wait_for_exit(process, exit_code)[1]
    wait_until(lambda: not any(read_process_file(pid, "cmdline") for pid in worker_pids), 30)
    assert "Running" not in invoke_cli("status", tmp_path / "out").stdout


@linux_only
def test_killing_launcher_and_workers_loses_no_record(completed_sweep, tmp_path):
    sweep_path, data_directory = completed_sweep / "small.yaml", completed_sweep / "data"
    counts = run_kill_test(sweep_path, data_directory, tmp_path / "out", kill_count=4, seed=0)
    assert counts["launcher"] + counts["worker"] == 4
    assert run_collect(tmp_path / "out", "--format", "json") == run_collect(completed_sweep / "out", "--format", "json")


def test_full_disk_leaves_no_partial_file(completed_sweep, tmp_path, monkeypatch):
    output_directory, original_fsync = tmp_path / "out", os.fsync
    for write_limit in (9, 14, 18, 21, 20):
        remaining_writes = iter(range(write_limit))

        def fsync_until_full(descriptor, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            original_fsync(descriptor)

        monkeypatch.setattr(os, "fsync", fsync_until_full)
        with pytest.raises(AssertionError, match="disk: OSError"):
            run_sweep_in_process(completed_sweep / "small.yaml", completed_sweep / "data", output_directory)
        assert not list(output_directory.rglob("*.partial"))
        for path in (output_directory / "records").glob("*.json"):
            read_verified_prediction_bytes(path, read_record(path))
    monkeypatch.undo()
    run_sweep_in_process(completed_sweep / "small.yaml", completed_sweep / "data", output_directory)
    assert run_collect(output_directory) == run_collect(completed_sweep / "out")


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_sweep_completes_where_flock_is_unsupported(tmp_path, data_directory, monkeypatch, error_number):
    def fail_flock(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_flock)
    write_sweep(tmp_path, train={"steps": 2})
    result = invoke_cli("sweep", *list_sweep_arguments(tmp_path), "--launcher", "inline")
    assert result.exit_code == 0, result.output
    assert "Running" not in invoke_cli("status", tmp_path / "out").stdout
    assert invoke_cli("clean", tmp_path / "out").exit_code == 0
    assert not list((tmp_path / "out").rglob("*.lease"))


@linux_only
@pytest.mark.parametrize(
    ("variables", "expected_spin_count", "options", "process_count"),
    [({}, "1000", [], 2), ({"OMP_WAIT_POLICY": "passive"}, "0", ["--dry-run"], 1)],
)
def test_openmp_spin_count_is_lowered_unless_wait_policy_is_set(
    tmp_path, data_directory, variables, expected_spin_count, options, process_count
):
    arguments = *write_faulty_sweep(tmp_path, "source"), "--workers", 1, *options
    _, errors = wait_for_exit(start_sweep_process(*arguments, environment={"OMP_DISPLAY_ENV": "verbose", **variables}))
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", errors)[:process_count] == [expected_spin_count] * process_count
