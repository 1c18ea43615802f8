"""The code of docs/tutorial.md and docs/python.md runs as the pages give it."""

import os
import re
import subprocess
import sys

import numpy as np
import yaml
from helpers import ENVIRONMENT, ROOT
from processes import run_python

SMALL_DEMO = {"size": 32, "sites": {"Home": [6, 6], "Cool": [6, 6], "Hazy": [6, 6]}}


def read_code(page_name, language):
    page = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))


def test_tutorial_goes_from_a_new_method_to_a_latex_table(tmp_path):
    assert len((ROOT / "docs/tutorial.md").read_text(encoding="utf-8").splitlines()) < 60
    sweep = yaml.load(read_code("tutorial.md", "yaml"), yaml.BaseLoader)
    sweep["dataset"]["options"], sweep["train"]["steps"], sweep["seeds"] = SMALL_DEMO, 4, [0, 1]
    sweep["resources"] = {"threads": 1}
    (tmp_path / "margin.yaml").write_text(yaml.safe_dump(sweep))
    (tmp_path / "tutorial.py").write_text(read_code("tutorial.md", "python"))
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/bin").symlink_to(os.path.dirname(sys.executable))

    output = run_python("tutorial.py", cwd=tmp_path)
    assert re.search(r"margin +Cool .*accuracy", output, re.DOTALL)
    command = ["sh", "-ec", read_code("tutorial.md", "sh")]
    cost_report = subprocess.check_output(command, cwd=tmp_path, env=ENVIRONMENT, text=True)
    assert re.search(r"^margin ", cost_report, re.MULTILINE)
    table = (tmp_path / "table.tex").read_text(encoding="utf-8")
    assert re.search(r"\\begin\{tabular\}.*Cool.*Hazy.*Home.*Average.*\nmargin &.*\\end\{tabular\}", table, re.DOTALL)
    assert r"\documentclass" not in table


def test_python_page_replays_the_stored_predictions(completed_sweep_copy, monkeypatch):
    monkeypatch.chdir(completed_sweep_copy)
    namespace = {}
    exec(read_code("python.md", "python"), namespace)
    assert set(namespace["scores"]["algorithm"]) == {"source", "t3a", "tent-clf"}
    assert namespace["scores"]["ece"].between(0, 100).all()
    assert len(namespace["predictions"]) == 33
    expected = namespace["predictions"].filter(like="probability_")
    np.testing.assert_allclose(namespace["probabilities"], expected, atol=1e-4)
