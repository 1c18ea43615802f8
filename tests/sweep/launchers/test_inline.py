"""The inline launcher, and entries that only the calling process has registered."""

import logging
import os
import random
import sys
import traceback

import numpy as np
import pytest
import torch
from helpers import ONE_TARGET, invoke_cli, run_collect, write_sweep
from PIL import Image
from processes import run_python

from tta_bench.core.errors import InputError
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.orchestrator import run_plans
from tta_bench.sweep.plan import build_plan

pytestmark = pytest.mark.usefixtures("restore_registry")
PLUGIN = """
from tta_bench.algorithms import Adapter, algorithms

@algorithms.register("mine")
class Mine(Adapter):
    def step(self, batch):
        local_value = 6 * 7
        {statement}
        return self.source.head(batch.features)
"""
UNGUARDED_SCRIPT = """
import pathlib, sys
from tta_bench.algorithms import Adapter, algorithms
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.orchestrator import run_plans
from tta_bench.sweep.plan import build_plan

batch_sizes = []

@algorithms.register("mine")
class Mine(Adapter):
    class Settings(Adapter.Settings):
        sign: float = -1.0

    def step(self, batch):
        batch_sizes.append(len(batch.features))
        return self.settings.sign * self.source.head(batch.features)

print("script started")
for launcher in ("local", "inline"):
    plan = build_plan(read_sweep("small.yaml"), pathlib.Path("data"), OutputDirectory(pathlib.Path(launcher).resolve()))
    assert run_plans([plan], launcher)
"""


def write_plugin_sweep(directory, statement):
    (directory / "plugin.py").write_text(PLUGIN.format(statement=statement))
    return write_sweep(directory, plugins=["plugin.py"], algorithms=["mine"], dataset=ONE_TARGET, train={"steps": 2})


def run_inline(sweep_path, data_directory, output_path):
    return run_plans([build_plan(read_sweep(sweep_path), data_directory, OutputDirectory(output_path))], "inline")


def get_process_state():
    cudnn, root_logger = torch.backends.cudnn, logging.getLogger()
    return {
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "cudnn": (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32),
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "logging": (list(root_logger.handlers), root_logger.level, logging.getLogger("tta_bench").level),
        "streams": (sys.stdout, sys.stderr),
        "environment": dict(os.environ),
        "pixel limit": Image.MAX_IMAGE_PIXELS,
    }


def test_inline_gives_same_tables_and_restores_process_state(completed_sweep, tmp_path, capsys):
    torch.set_num_threads(2)
    try:
        with torch.no_grad():
            expected_state = get_process_state()
            assert run_inline(completed_sweep / "small.yaml", completed_sweep / "data", tmp_path / "out")
            assert get_process_state() == expected_state
    finally:
        torch.set_num_threads(1)
    assert capsys.readouterr() == ("", "")
    options = "--format", "json", "--selection", "all"
    assert run_collect(tmp_path / "out", *options) == run_collect(completed_sweep / "out", *options)


@pytest.mark.parametrize(
    ("statement", "expected_type"), [("1 / 0", ZeroDivisionError), ("open('/absent/file')", RuntimeError)]
)
def test_inline_raises_job_exception_with_plugin_frame(tmp_path, data_directory, statement, expected_type):
    with pytest.raises(expected_type) as raised:
        run_inline(write_plugin_sweep(tmp_path, statement), data_directory, tmp_path / "out")
    report = "".join(traceback.format_exception(raised.value))
    assert 'plugin.py", line 8, in step' in report
    assert "the job 'mine on B" in report
    assert "Failed: mine on B" in invoke_cli("status", tmp_path / "out").stdout


def test_breakpoint_in_inline_job_reads_standard_input(tmp_path, data_directory):
    path = write_plugin_sweep(tmp_path, "breakpoint()")
    arguments = "-m", "tta_bench", "sweep", path, "--launcher", "inline"
    assert "(Pdb) 42" in run_python(*arguments, cwd=tmp_path, standard_input="p local_value\ncontinue\n")


def test_class_defined_in_script_runs_in_workers_and_inline(tmp_path, data_directory):
    write_sweep(tmp_path, algorithms=["source", "mine"], resources={"threads": 1, "workers": 1})
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    assert run_python("script.py", cwd=tmp_path) == "script started\n"
    assert run_collect(tmp_path / "local", "--format", "csv") == run_collect(tmp_path / "inline", "--format", "csv")


def test_notebook_class_reruns_only_after_its_cell_is_edited(tmp_path, data_directory):
    sweep = read_sweep(write_sweep(tmp_path, algorithms=["source", "mine"], dataset=ONE_TARGET, train={"steps": 2}))
    namespace = {"__name__": "__main__"}
    cell = PLUGIN.format(statement="pass") + "    class Settings(Adapter.Settings):\n        scale: float = 1.0\n"

    def plan_cell(source):
        exec(source, namespace)
        return build_plan(sweep, data_directory, OutputDirectory(tmp_path / "out"))

    assert run_plans([plan_cell(cell)], "inline")
    assert plan_cell("").list_jobs(pending=True) == []
    assert plan_cell(cell).list_jobs(pending=True) == []
    pending_jobs = plan_cell(cell.replace("return self", "return -self")).list_jobs(pending=True)
    assert [job.title.split()[0] for job in pending_jobs if job.stage == "adapt"] == ["mine"]


def test_unknown_launcher_is_refused_with_closest_name(tmp_path, data_directory):
    plan = build_plan(read_sweep(write_sweep(tmp_path)), data_directory, OutputDirectory(tmp_path / "out"))
    with pytest.raises(InputError, match="unknown launcher 'inlin'; did you mean 'inline'"):
        run_plans([plan], "inlin")
