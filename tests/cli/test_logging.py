"""What the commands log, and what the jobs' log files contain."""

import logging
import re

import pytest
from helpers import assert_input_error, invoke_cli, write_sweep

from tta_bench.cli.console import log_to_console
from tta_bench.core.progress import track_progress

LOGGING_PLUGIN = """
import logging
from tta_bench.algorithms import algorithms

@algorithms.register("logs")
class Logs(algorithms["source"]):
    def start(self):
        logging.getLogger(__name__).info("plugin detail")
        logging.getLogger(__name__).warning("plugin [bold]warning")
"""


@pytest.fixture
def run_sweep(tmp_path, data_directory, restore_registry):
    (tmp_path / "plugin.py").write_text(LOGGING_PLUGIN)
    path = write_sweep(tmp_path, plugins=["plugin.py"], algorithms=["source", "logs", "neo"], train={"steps": 2})

    def invoke_sweep(*options):
        arguments = path, "--data", data_directory, "--out", tmp_path / "out", "--launcher", "inline"
        result = invoke_cli("sweep", *arguments, *options)
        assert result.exit_code == 0, result.output
        assert result.stdout.startswith("small: from Home")
        return result.stderr.splitlines()

    return invoke_sweep


def test_default_level_logs_one_line_for_each_short_stage_and_job_details_go_to_job_logs(run_sweep, tmp_path):
    lines = run_sweep()
    assert [line for line in lines if line.startswith("adapt")] == ["adapt: 6/6"]
    assert not any("plugin detail" in line or "validation AUC" in line for line in lines)
    job_logs = "".join(path.read_text() for path in (tmp_path / "out/jobs").glob("*.log"))
    assert job_logs.count("INFO plugin detail") == job_logs.count("WARNING plugin [bold]warning") >= 2
    assert "validation AUC" in job_logs


def test_quiet_logs_only_warnings(run_sweep):
    assert set(run_sweep("--quiet")) == {"Warning: plugin [bold]warning"}


def test_verbose_logs_every_job(run_sweep):
    lines = run_sweep("--verbose")
    assert "plugin detail" in lines
    assert sum(line.startswith("Completed: ") for line in lines) == int(re.search(r"(\d+) job\(s\)", str(lines))[1])


def test_verbose_with_quiet_is_refused():
    assert "mutually exclusive" in assert_input_error("list", "sweeps", "--verbose", "--quiet")


def test_terminal_gets_progress_bar_and_standard_output_stays_separate(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with log_to_console(logging.INFO):
        for index in track_progress(range(3), "adapt"):
            print(index)
    output, errors = capsys.readouterr()
    assert output == "0\n1\n2\n"
    assert "━" in errors
    assert "3/3" in errors
    assert "adapt: " not in errors
