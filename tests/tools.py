"""External programs that some tests require. CI sets TTA_BENCH_REQUIRE_TOOLS, so that a missing one fails there."""

import os
import shutil
import subprocess

import pytest


def require_executable(program):
    """Return the path of `program`, or skip the test if it is not installed."""
    if not (path := shutil.which(program)):
        assert not os.environ.get("TTA_BENCH_REQUIRE_TOOLS"), f"{program} is required"
        pytest.skip(f"requires {program}")
    return path


def run_command(*command, **options):
    """Return the standard output of `command`, whatever its exit status."""
    return subprocess.run(command, capture_output=True, text=True, **options).stdout


def compile_latex(path):
    command = [require_executable("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", path.name]
    result = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
