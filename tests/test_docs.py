"""The documentation's examples run, and its commands, keys and links exist."""

import re
import shlex

import pytest
import typer.main
from helpers import (
    ROOT,
    collect_csv_rows,
    make_image,
    run_sweep_in_process,
)
from processes import run_python

from tta_bench.cli import app
from tta_bench.sweep.config import find_sweep_file, read_sweep

PAGE_PATHS = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/**/README.md")]
SMALL_OVERRIDES = [
    "backbones=tiny",
    "seeds=0",
    "resources.threads=1",
    "image_size=16",
    "train={steps: 4, batch_size: 8}",
]
SMALL_DEMO_OVERRIDE = "dataset.options={size: 32, sites: {Home: [8, 8], Away: [4, 4]}}"
for_each_page = pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: str(page.relative_to(ROOT)))


def find_code_blocks(page, language):
    """Return the fenced blocks of `language` in `page`, a name under docs/ or an absolute path."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def list_anchors(path):
    """Return the anchors that GitHub gives to the headings of a page."""
    headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def write_file(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@for_each_page
def test_page_has_valid_sweep_files_options_and_links(page, tmp_path):
    for text in find_code_blocks(page, "yaml"):
        assert read_sweep(write_file(tmp_path / "a.yaml", text)).algorithms
    commands = typer.main.get_command(app).commands
    for line in "".join(find_code_blocks(page, "sh")).splitlines():
        if match := re.search(r"(?:tta-bench |-m tta_bench\.)(\w+)(.*)", line):
            known_options = {
                option
                for parameter in commands[match[1]].params
                for option in (*parameter.opts, *parameter.secondary_opts)
            }
            options = {word for word in shlex.split(match[2], comments=True) if word.startswith("--")}
            assert options <= known_options, line
        for name in re.findall(r"SWEEP=([\w-]+)(?: |$)", line):
            assert find_sweep_file(name)
    for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link


@for_each_page
def test_section_links_name_existing_headings(page):
    links = re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    broken_links = [
        f"{path}#{anchor}" for path, anchor in links if anchor not in list_anchors(page.parent / (path or page.name))
    ]
    assert broken_links == []


def test_algorithms_page_equals_generated_listing():
    expected_text = run_python("-m", "tta_bench", "list", "settings")  # a new process, without other tests' plugins
    assert (ROOT / "docs/algorithms.md").read_text(encoding="utf-8") == expected_text, "run `make docs`"


def test_own_data_examples_score_every_target(tmp_path, data_directory):
    (data_directory / "scans").mkdir()
    for index in (1, 2):
        make_image(5000 + index).save(data_directory / f"scans/00{index}.png")
    write_file(data_directory / "st-luke.csv", *find_code_blocks("own-data.md", "csv"))
    for text, extra_targets in zip(find_code_blocks("own-data.md", "yaml"), [set(), {"St Luke"}], strict=True):
        run_sweep_in_process(
            write_file(tmp_path / "a.yaml", text), data_directory, tmp_path / "out", [*SMALL_OVERRIDES, "search=false"]
        )
        assert {row["target"] for row in collect_csv_rows(tmp_path / "out")} == {"A", "B", "average", *extra_targets}


def test_sweeps_example_scores_every_stream_and_algorithm(tmp_path):
    run_sweep_in_process(
        write_file(tmp_path / "a.yaml", *find_code_blocks("sweeps.md", "yaml")),
        tmp_path,
        tmp_path / "out",
        [*SMALL_OVERRIDES, SMALL_DEMO_OVERRIDE],
    )
    assert len({(row["stream"], row["algorithm"]) for row in collect_csv_rows(tmp_path / "out")}) == 18


def test_own_method_dataset_and_backbone_run_in_workers(tmp_path, data_directory):
    gradient_algorithm, *other_blocks = find_code_blocks("own-method.md", "python")
    assert len(gradient_algorithm.splitlines()) < 30
    write_file(tmp_path / "margin.py", gradient_algorithm)
    write_file(tmp_path / "others.py", "".join([*other_blocks, *find_code_blocks("plugins.md", "python")]))
    sweep_path = write_file(tmp_path / "margin.yaml", *find_code_blocks("own-method.md", "yaml"))
    overrides = [
        *SMALL_OVERRIDES,
        "plugins=[margin.py, others.py]",
        "dataset=ours",
        "backbones=shallow",
        "algorithms=[margin, centre, sharpen]",
    ]
    arguments = (
        sweep_path,
        "--data",
        data_directory,
        "--out",
        tmp_path / "out",
        "--workers",
        1,
        *(f"--set={override}" for override in overrides),
    )
    tables = run_python("-m", "tta_bench.sweep", *arguments, "--details")
    assert re.search(r"\nmargin +1 .*\ncentre +1 .*\nsharpen +1 ", tables)
    counts = {row["algorithm"]: row["settings_allowed"] for row in collect_csv_rows(tmp_path / "out")}
    assert counts == {"margin": "4", "centre": "1", "sharpen": "1"}
    write_file(tmp_path / "margin.py", gradient_algorithm.replace("< self", "<= self"))
    pending_lines = [
        line
        for line in run_python("-m", "tta_bench.sweep", *arguments, "--dry-run").splitlines()
        if line.startswith("to run")
    ]
    assert [line.split()[2] for line in pending_lines] == ["check", "margin", "margin"]


def test_python_examples_run(completed_sweep_copy, monkeypatch, capsys):
    monkeypatch.chdir(completed_sweep_copy)
    namespace = {}
    for code in [*find_code_blocks("adapting.md", "python"), *find_code_blocks("formats.md", "python")]:
        exec(code, namespace)
    assert namespace["probabilities"].shape == (8, 5)
    assert "t3a A (4, 33, 3)" in capsys.readouterr().out
