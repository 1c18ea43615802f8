from statistics import fmean

import pytest
from fake_sweeps import load_sweep, make_grid, make_site, write_fake_sweep
from helpers import assert_input_error, collect_csv_rows, run_collect

from tta_bench.paper.published_counts import is_comparable
from tta_bench.paper.reference import FUNOTTA_PAPER

KAGGLE = make_site("Kaggle", (708,) * 5)
IDRID = make_site("IDRiD", (168, 25, 168, 93, 62))
DEEPDRID = make_site("DeepDRiD", (540, 139, 234, 214, 72))
MESSIDOR = make_site("Messidor-2", (50, 27, 34, 7, 3))
WITHOUT_DAL = make_grid("funotta", label="No alignment", changed={"alignment_weight": 0.0})


def write_dr_sweep(directory, grids, targets=(IDRID,), backbone=("ResNet-50", "resnet50"), dataset="dr"):
    return write_fake_sweep(directory, grids, targets, [KAGGLE], [0], backbone, dataset=dataset, protocol="paper")


def collect_auc_cells(directory):
    rows = collect_csv_rows(directory, "--selection", "default", "--metric", "auc")
    return {(row["algorithm"], row["target"]): row for row in rows}


def find_paper_rows(directory):
    scores = FUNOTTA_PAPER.find_scores(load_sweep(directory), "shuffled").scores
    return {row.algorithm: (row.table, row.paper_row) for row in scores.itertuples()}


def test_rows_are_matched_by_algorithm_and_settings_not_by_label(tmp_path):
    grids = [
        make_grid("tent-clf", label="FunOTTA without DAL"),
        make_grid("tent", label="TENT†"),
        make_grid("funotta", label="Ours"),
        make_grid("funotta", label="FunOTTA", changed={"filter": "entropy"}),
        WITHOUT_DAL,
    ]
    assert find_paper_rows(write_dr_sweep(tmp_path, grids)) == {
        "FunOTTA without DAL": (3, "TENT"),
        "Ours": (3, "FunOTTA"),
        "No alignment": (5, "FunOTTA without DAL"),
    }


def test_full_method_is_compared_with_ablation_table_in_an_ablation_sweep(tmp_path):
    rows = find_paper_rows(write_dr_sweep(tmp_path, [make_grid("source"), WITHOUT_DAL, make_grid("funotta")]))
    assert (rows["funotta"], rows["source"]) == ((5, "FunOTTA"), (3, "Source"))


def test_backbone_is_matched_by_name_not_by_label(tmp_path):
    write_dr_sweep(tmp_path, [make_grid("source")], backbone=("resnet50", "tiny"))
    assert "resnet18 and resnet50" in assert_input_error("collect", tmp_path, "--published")


def test_average_beside_the_paper_covers_only_comparable_targets(tmp_path):
    cells = collect_auc_cells(write_dr_sweep(tmp_path, [make_grid("funotta")], [MESSIDOR, IDRID, DEEPDRID]))
    published = {target: cell["published"] for (_, target), cell in cells.items()}
    expected = {"Messidor-2": "79.1", "IDRiD": "77.6", "DeepDRiD": "77.2", "average": "", "comparable average": "77.4"}
    assert published == expected
    mean = fmean(float(cells["funotta", target]["mean"]) for target in ("IDRiD", "DeepDRiD"))
    assert float(cells["funotta", "comparable average"]["difference"]) == pytest.approx(mean - 77.4, abs=1e-5)
    report = run_collect(tmp_path, "--format", "markdown")
    assert f"{mean:.1f} / 77.4" in report
    assert "in every class, and no more): IDRiD, DeepDRiD." in report
    differences = "Messidor-2 50/27/34/7/3 against 1017/270/347/75/35; DeepDRiD 540/139/234/214/72 against 540/140/"
    assert report.count(f"Table 2 (ours against the paper's): {differences}") == report.count("### ") == 4


def test_published_counts_need_no_notice_and_keep_the_plain_average(tmp_path):
    assert (
        collect_auc_cells(write_dr_sweep(tmp_path, [make_grid("funotta")]))["funotta", "average"]["published"] == "77.6"
    )
    assert "Table 2" not in run_collect(tmp_path, "--format", "markdown")


def test_label_shift_counts_are_compared_with_the_suites_reading(tmp_path):
    write_dr_sweep(tmp_path, [make_grid("source")], [make_site("DR-LS", (168, 39, 168, 28, 35))], dataset="dr-ls")
    report = run_collect(tmp_path, "--format", "markdown")
    assert "DR-LS 168/39/168/28/35 against 168/395/168/286/357" in report
    assert "no target is comparable" in report


@pytest.mark.parametrize(
    ("counts", "expected"), [((100, 70), True), ((90, 63), True), ((100, 62), False), ((101, 70), False)]
)
def test_target_is_comparable_from_90_percent_up_to_the_published_count(counts, expected):
    assert is_comparable(counts, (100, 70)) == expected


def test_glaucoma_is_compared_only_from_the_papers_source(tmp_path):
    source, target = [make_site("EyePACS", (0, 3269)), make_site("OIA-ODIR", (20, 20))], make_site("PAPILA", (170, 47))
    options = {"backbone": ("resnet50", "resnet50"), "dataset": "glaucoma", "seeds": [0]}
    for name, sites in (("whole", source), ("other", source[1:])):
        write_fake_sweep(tmp_path / name, [make_grid("source")], [target], sites, **options)
    report = run_collect(tmp_path / "whole", "--published", "--format", "markdown")
    assert "paper's Table 4" in report
    assert "(ours against the paper's): OIA-ODIR 20/20 against 4151/291." in report
    assert "from their own sources" in assert_input_error("collect", tmp_path / "other", "--published")
