"""`tta-bench paper` at a very small scale, on generated downloads."""

import csv

import pytest
from helpers import assert_input_error, invoke_cli
from publisher_trees import make_downloads
from tools import compile_latex

from tta_bench.paper.published_scores import PAPER_BACKBONES

OVERRIDES = [
    "backbones=[tiny]",
    "seeds=[0]",
    "image_size=16",
    "train.steps=2",
    "train.batch_size=8",
    "target_images=10",
    "source_val=false",
    "upper_bound.epochs=1",
]


@pytest.fixture(scope="module")
def paper_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    data_directory = make_downloads(directory / "data")
    (data_directory / "DDR-dataset/DR_grading/train.txt").unlink()
    options = ["--launcher=inline", "--default-only=unidg,tast", *(f"--set={override}" for override in OVERRIDES)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PAPER_BACKBONES, "tiny", "resnet50")
        result = invoke_cli("paper", "--data", data_directory, "--out", directory / "out", *options)
    assert result.exit_code == 0, result.output
    return directory / "out"


def test_paper_writes_every_table_and_figure(paper_output):
    names = {path.name for path in (paper_output / "paper").iterdir()}
    assert {f"table-{number}.{extension}" for number in range(2, 8) for extension in ("tex", "md")} <= names
    assert {"recalibration.md", "recalibration.tex"} <= names
    figures = [f"figure-{number}-{disease}" for number in range(2, 8) for disease in ("dr", "glaucoma")]
    assert {f"{name}.{extension}" for name in [*figures, "figure-8-dr-ls"] for extension in ("pdf", "png")} <= names


def test_paper_tables_state_every_reduction(paper_output):
    table = (paper_output / "paper/table-3.md").read_text(encoding="utf-8")
    for statement in ("2 steps at batch 8, 16 pixels", "n = 1", "APTOS 10 of 20", "averages: OIA-DDR", "Upper bound"):
        assert statement in table
    assert "against 1805/370/999/193/295" in table
    assert table.index("selection oracle") < table.index("selection default")


def test_default_only_removes_the_grids_of_those_algorithms_alone(paper_output):
    with (paper_output / "paper/cells.csv").open(encoding="utf-8") as file:
        counts = {(row["algorithm"], row["settings_allowed"]) for row in csv.DictReader(file)}
    assert {count for count in counts if count[0] in {"unidg", "tast", "t3a"}} == {
        ("unidg", "1"),
        ("tast", "1"),
        ("t3a", "4"),
    }


def test_default_only_refuses_an_algorithm_of_no_sweep(tmp_path):
    error = assert_input_error("paper", "--data", tmp_path, "--out", tmp_path, "--default-only", "uindg")
    assert "'uindg'" in error
    assert "unidg" in error


def test_upper_bound_override_adds_no_row_to_ablations(paper_output):
    assert "Upper bound" not in (paper_output / "paper/table-5.md").read_text(encoding="utf-8")


def test_paper_sweeps_share_source_models(paper_output):
    assert len(list((paper_output / "checkpoints").glob("*.safetensors"))) == 2


@pytest.mark.parametrize("table_number", [2, 3, 7])
def test_paper_tables_compile(paper_output, table_number):
    compile_latex(paper_output / "paper" / f"table-{table_number}.tex")


def test_every_row_of_the_shipped_sweeps_has_its_published_score(paper_output):
    with (paper_output / "paper/cells.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if (row["selection"], row["metric"]) == ("oracle", "auc")]
    assert all(bool(row["published"]) == (row["target"] != "average") for row in rows)  # no target is comparable
    cells = {(row["sweep"], row["algorithm"], row["target"]): row for row in rows}
    cell = cells["table-3", "funotta", "APTOS"]
    assert float(cell["published"]) == 81.9
    assert float(cell["difference"]) == pytest.approx(float(cell["mean"]) - 81.9, abs=1e-5)
    assert float(cells["table-6", "FunOTTA without DAL", "ORIGA"]["published"]) == 76.1
    assert float(cells["table-7", "upper-bound", "DR-LS"]["published"]) == 87.1


def test_paper_refuses_directory_without_its_datasets(tmp_path):
    assert "none of the paper's datasets" in assert_input_error("paper", "--data", tmp_path, "--out", tmp_path / "out")
