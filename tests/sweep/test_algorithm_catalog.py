"""Planning from the cached algorithm catalog, in new processes that have not imported the algorithms."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers import ENVIRONMENT, ROOT, write_sweep

from tta_bench.sweep.algorithm_catalog import AlgorithmCatalog
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.config_checks import validate_sweep

PLANNING_SCRIPT = """
import json, pathlib, sys
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import read_sweep
from tta_bench.sweep.plan import build_plan

plan = build_plan(read_sweep("small.yaml"), pathlib.Path("data"), OutputDirectory(pathlib.Path("out")))
index = plan.indexes[0].model_dump(mode="json", exclude={"planned_at"})
resources = [job.resource_class.name for job in plan.jobs]
print(json.dumps({"imports_torch": "torch" in sys.modules, "plan": index | {"resources": resources}}))
"""
ALGORITHMS = ["source", "t3a", "steady", {"name": "tent", "grid": {"steps": [1, 2], "lr": [0.1, 1]}}]


def plan_in_new_process(directory):
    """Return whether planning imported torch, and the plan. A copy of the package in `directory` takes precedence."""
    command = [sys.executable, "-c", PLANNING_SCRIPT]
    result = json.loads(subprocess.check_output(command, cwd=directory, env=ENVIRONMENT))
    return result["imports_torch"], result["plan"]


def test_cached_catalog_gives_equal_plan_without_torch_until_an_input_changes(tmp_path, data_directory):
    package_directory = shutil.copytree(ROOT / "tta_bench", tmp_path / "tta_bench")
    write_sweep(tmp_path, algorithms=ALGORITHMS, backbones=["tiny", "resnet18"])
    _, expected = plan_in_new_process(tmp_path)
    assert plan_in_new_process(tmp_path) == (False, expected)

    next(data_directory.glob("sites/B/0/*.png")).unlink()
    imports_torch, actual = plan_in_new_process(tmp_path)
    assert not imports_torch
    assert actual["targets"][1]["whole_size"] == expected["targets"][1]["whole_size"] - 1

    with (package_directory / "algorithms/t3a.py").open("a") as file:
        file.write("T3A.grid = {'bank_size': [7, 8]}\n")
    _, actual = plan_in_new_process(tmp_path)
    assert [settings["bank_size"] for settings in actual["methods"][1]["settings"][:2]] == [7, 8]

    reordered_tent = {"name": "tent", "grid": {"lr": [0.1, 1], "steps": [1, 2]}}
    write_sweep(tmp_path, algorithms=[*ALGORITHMS[:-1], reordered_tent])
    _, actual = plan_in_new_process(tmp_path)
    assert [settings["lr"] for settings in expected["methods"][3]["settings"][:4]] == [0.1, 1, 0.1, 1]
    assert [settings["lr"] for settings in actual["methods"][3]["settings"][:4]] == [0.1, 0.1, 1, 1]


def test_catalog_is_neither_read_nor_written_once_the_registry_is_imported(tmp_path):
    sweep = read_sweep(write_sweep(tmp_path))
    validate_sweep(sweep)
    validate_sweep(sweep, tmp_path / "catalogs")
    assert not (tmp_path / "catalogs").exists()


@pytest.mark.parametrize("name", ["demo", "table-3", "table-5", "figure-3-dr"])
def test_catalog_keeps_values_and_types_in_json(name):
    expected = validate_sweep(read_sweep(name))
    actual = AlgorithmCatalog.model_validate(json.loads(json.dumps(expected.model_dump(mode="json"))))
    assert repr(actual) == repr(expected)
