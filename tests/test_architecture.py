"""Imports follow the layer table in docs/architecture.md, only `cli` prints, and importing has no side effects."""

import ast
import subprocess
import sys

import pytest
from helpers import ENVIRONMENT, ROOT
from processes import run_python

PACKAGE_DIRECTORY = ROOT / "tta_bench"
STORAGE_LAYERS = {"core", "resources", "records", "storage", "metrics"}
USE_CASES = {"api", "experiments", "inference", "leaderboard", "listing", "paper"}
BELOW_EVALUATION = {*STORAGE_LAYERS, "data", "models", "algorithms"}
BELOW_USE_CASES = {*BELOW_EVALUATION, "evaluation", "sweep", "collect"}
ALLOWED_IMPORTS = {
    "__init__": {*USE_CASES, "collect", "data"},
    "__main__": {"cli"},
    "cli": BELOW_USE_CASES | USE_CASES,
    "api": BELOW_USE_CASES,
    "experiments": {*BELOW_USE_CASES, "api"},
    "inference": {*BELOW_USE_CASES, "api"},
    "leaderboard": {*BELOW_USE_CASES, "paper"},
    "listing": BELOW_USE_CASES,
    "paper": BELOW_USE_CASES,
    "collect": {*STORAGE_LAYERS, "data"},
    "sweep": {*BELOW_EVALUATION, "evaluation"},
    "evaluation": BELOW_EVALUATION,
    "algorithms": {"models", "core"},
    "models": {*STORAGE_LAYERS, "data"},
    "data": {"core"},
    "records": {"storage", "core"},
    "storage": {"core"},
    "metrics": {"core"},
    "core": set(),
    "resources": set(),
}
IMPORT_SCRIPT = """
import importlib, logging, os, pkgutil, random
import matplotlib, numpy, pandas, rich.console, sklearn, submitit, timm, torch, torch._dynamo
from PIL import Image, ImageFile

def get_state():
    return {
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.deterministic),
        "generators": (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()),
        "logging": (list(logging.root.handlers), logging.root.level),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "environment": dict(os.environ),
    }

expected = get_state()
import tta_bench
for module in pkgutil.walk_packages(tta_bench.__path__, "tta_bench."):
    importlib.import_module(module.name)
changed_names = [name for name, value in get_state().items() if value != expected[name]]
assert not changed_names, changed_names
"""
MODULE_PATHS = sorted(path.relative_to(PACKAGE_DIRECTORY) for path in PACKAGE_DIRECTORY.rglob("*.py"))


def get_layer(module_path):
    return module_path.with_suffix("").parts[0]


def find_imported_layers(module_path):
    names = []
    for node in ast.walk(ast.parse((PACKAGE_DIRECTORY / module_path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module_path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("tta_bench.")} - {"__version__"}


def test_layer_table_lists_every_package():
    assert set(map(get_layer, MODULE_PATHS)) == ALLOWED_IMPORTS.keys()


def test_imports_follow_layer_table():
    violations = set()
    for path in MODULE_PATHS:
        allowed = {get_layer(path), *ALLOWED_IMPORTS[get_layer(path)]}
        if path.name == "__main__.py":
            allowed.add("cli")
        violations |= {(path.as_posix(), layer) for layer in find_imported_layers(path) - allowed}
    assert violations == set()


@pytest.mark.parametrize(
    ("arguments", "excluded_module"),
    [
        (["--help"], "numpy"),
        (["collect", "{out}", "--format", "html", "--target", "B"], "torch"),
        (["status", "{out}"], "torch"),
    ],
)
def test_command_does_not_import_slow_module(completed_sweep, arguments, excluded_module):
    arguments = [argument.format(out=completed_sweep / "out") for argument in arguments]
    command = [sys.executable, "-X", "importtime", "-m", "tta_bench", *arguments]
    report = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "tta_bench.cli" in imported_modules
    assert excluded_module not in imported_modules


def test_only_cli_writes_to_terminal():
    output_names = {"print", "sys.stdout", "sys.stderr", "rich.console", "rich.progress", "logging.basicConfig"}
    violations = [
        f"{path}:{node.lineno}"
        for path in MODULE_PATHS
        if get_layer(path) != "cli"
        for node in ast.walk(ast.parse((PACKAGE_DIRECTORY / path).read_text(encoding="utf-8")))
        if (isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in output_names)
        or (isinstance(node, ast.ImportFrom) and node.module in output_names)
    ]
    assert violations == []


def test_importing_every_module_changes_no_global_state():
    run_python("-c", IMPORT_SCRIPT)
