"""The README's example runs, and its method count is current."""

import re
import subprocess
import sys

from helpers import ROOT, write_sweep
from processes import run_python

README_TEXT = (ROOT / "README.md").read_text(encoding="utf-8")


def test_readme_example_runs_as_a_script(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", README_TEXT, re.DOTALL)
    assert len(code.splitlines()) <= 10
    dataset = {"name": "demo", "options": {"size": 32, "sites": {"Home": [6, 6], "Hazy": [20, 20]}}}
    sweep_path = write_sweep(tmp_path, dataset=dataset, train={"steps": 4}, resources={"workers": 1, "threads": 1})
    sweep_path.rename(tmp_path / "demo")  # a file takes precedence over the shipped sweep of its name
    (tmp_path / "example.py").write_text(f"{code}print(list(probabilities.shape))")
    output = run_python("example.py", cwd=tmp_path)
    assert re.search(r"\nsource +\d+.*\nt3a +\d+.*\n\[8, 2\]", output, re.DOTALL)


def test_clone_beside_a_script_does_not_hide_the_package(tmp_path):
    (tmp_path / "tta_bench").mkdir()
    command = [sys.executable, "-c", "import tta_bench; print(tta_bench.__file__)"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip().endswith("__init__.py")


def test_readme_method_count_equals_algorithms_page():
    method_count = (ROOT / "docs/algorithms.md").read_text(encoding="utf-8").count("\n## `")
    assert re.search(r"\| Registered methods.*?\| (\d+) ", README_TEXT)[1] == str(method_count)
