"""What the orchestrator does before any job, and what a refused sweep leaves behind."""

import shutil

import pytest
from helpers import assert_input_error, invoke_cli, list_sweep_arguments, run_collect, write_sweep

from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.job_runner import JobRunner
from tta_bench.sweep.pending_plan import PendingPlan
from tta_bench.sweep.plan import build_plan


def read_stored_results(output_path):
    """Return the content of every file except the caches and the jobs' logs and locks."""
    paths = [path for path in output_path.rglob("*") if path.is_file()]
    return {
        path: path.read_bytes() for path in paths if not {"cache", "jobs"} & set(path.relative_to(output_path).parts)
    }


def add_unreadable_image(site_directory):
    (site_directory / "A/0/empty.jpg").touch()


def add_source_image_to_target(site_directory):
    shutil.copy(next((site_directory / "Home/0").iterdir()), site_directory / "A/0/copy.png")


@pytest.mark.parametrize("corrupt_data", [add_unreadable_image, add_source_image_to_target])
def test_refused_sweep_changes_no_plan_table_or_cache(completed_sweep_copy, corrupt_data):
    output_path = completed_sweep_copy / "out"
    expected_files, expected_tables = read_stored_results(output_path), run_collect(output_path)
    expected_status = invoke_cli("status", output_path).stdout
    cache_paths = [path for path in (output_path / "cache").rglob("*") if path.is_file()]
    corrupt_data(completed_sweep_copy / "data/sites")

    assert_input_error("sweep", *list_sweep_arguments(completed_sweep_copy), "--launcher", "inline")
    assert read_stored_results(output_path) == expected_files
    assert run_collect(output_path) == expected_tables
    assert invoke_cli("status", output_path).stdout == expected_status
    assert invoke_cli("clean", output_path).exit_code == 0
    assert all(path.exists() for path in cache_paths)


def test_interrupted_validation_is_visible_to_status_and_keeps_its_caches(tmp_path, data_directory, monkeypatch):
    run_job = JobRunner.run_or_raise

    def interrupt_verify(runner, job, **options):
        if job.stage == "verify":
            raise KeyboardInterrupt
        run_job(runner, job, **options)

    write_sweep(tmp_path, train={"steps": 2})
    with monkeypatch.context() as patch:
        patch.setattr(JobRunner, "run_or_raise", interrupt_verify)
        assert invoke_cli("sweep", *list_sweep_arguments(tmp_path), "--launcher", "inline").exit_code == 130
    status = invoke_cli("status", tmp_path / "out").stdout
    assert "has not passed its data checks" in status
    assert ["prepare", "3", "0", "0", "0"] in [line.split() for line in status.splitlines()]
    assert "Deleted 0 file(s)" in invoke_cli("clean", tmp_path / "out").stdout
    assert (
        invoke_cli("sweep", *list_sweep_arguments(tmp_path), "--launcher", "inline", "--set", "seeds=[1]").exit_code
        == 0
    )
    assert "has not passed" not in invoke_cli("status", tmp_path / "out").stdout


def test_superseded_plan_is_not_accepted(tmp_path, data_directory):
    output_directory = OutputDirectory(tmp_path / "out")
    earlier, later = (
        PendingPlan(
            build_plan(read_sweep(write_sweep(tmp_path, image_size=size)), data_directory, output_directory), ()
        )
        for size in (16, 32)
    )
    earlier.store()
    later.accept()
    expected_files = read_stored_results(output_directory.root)
    earlier.accept_if_current()
    assert read_stored_results(output_directory.root) == expected_files


def test_weights_are_resolved_once_before_any_job(tmp_path, data_directory, monkeypatch):
    events = []

    def record_job(runner, job, **options):
        events.append("job")
        raise KeyboardInterrupt

    monkeypatch.setattr("tta_bench.models.hub.try_to_load_from_cache", lambda *_, **__: events.append("weights") or "w")
    monkeypatch.setattr(JobRunner, "run_or_raise", record_job)
    write_sweep(tmp_path, backbones=["resnet18"], seeds=[0, 1])
    invoke_cli("sweep", *list_sweep_arguments(tmp_path), "--launcher", "inline")
    assert events == ["weights", "job"]


def test_unavailable_weights_refuse_sweep_before_any_job(tmp_path, data_directory, monkeypatch):
    def fail_download(*arguments, **options):
        raise ConnectionError("offline")

    monkeypatch.setattr("tta_bench.models.hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("tta_bench.models.hub.hf_hub_download", fail_download)
    monkeypatch.setattr("tta_bench.models.hub.RETRY_DELAY_SECONDS", (0,))
    write_sweep(tmp_path, backbones=["resnet18"])
    assert "not in the Hugging Face cache" in assert_input_error(
        "sweep", *list_sweep_arguments(tmp_path), "--launcher", "inline"
    )
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["cache"]
