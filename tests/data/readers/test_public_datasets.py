import shutil

import numpy as np
import pytest
from helpers import invoke_cli
from publisher_trees import make_downloads

from tta_bench.core.errors import InputError
from tta_bench.data.config import DatasetConfig
from tta_bench.data.datasets import Request
from tta_bench.data.inspection import inspect_dataset
from tta_bench.data.loading import load_dataset


@pytest.fixture(scope="module")
def downloads_directory(tmp_path_factory):
    return make_downloads(tmp_path_factory.mktemp("downloads"))


@pytest.fixture
def downloads_copy(downloads_directory, tmp_path):
    return shutil.copytree(downloads_directory, tmp_path / "data")


def load_sites(root, name, protocol="default", **options):
    loaded_dataset = load_dataset(DatasetConfig(name=name), Request(root, root, protocol), None, **options)
    return {site.name: site for site in (*loaded_dataset.source, *loaded_dataset.targets)}


def load_class_counts(*arguments, **options):
    return {name: np.bincount(site.labels).tolist() for name, site in load_sites(*arguments, **options).items()}


def test_dr_reads_every_publisher_layout(downloads_directory):
    targets = dict.fromkeys(["Messidor-2", "APTOS", "IDRiD", "OIA-DDR", "DeepDRiD"], [4] * 5)
    assert load_class_counts(downloads_directory, "dr") == {"Kaggle": [6] * 5} | targets
    sites = load_sites(downloads_directory, "dr")
    assert [len(set(sites[name].patients)) for name in ("Kaggle", "Messidor-2", "DeepDRiD")] == [15, 10, 10]
    assert all("B. Disease Grading" in path for path in sites["IDRiD"].paths)
    assert load_class_counts(downloads_directory, "dr-ls")["DR-LS"] == [4, 8, 4, 8, 8]


def test_glaucoma_corrections_depend_on_protocol(downloads_directory):
    shared_counts = {
        "EyePACS": [0, 10],
        "OIA-ODIR": [12, 2],
        "ORIGA": [4, 2],
        "BEH": [4, 2],
        "sjchoi86": [4, 2],
        "REFUGE1": [8, 4],
    }
    assert load_class_counts(downloads_directory, "glaucoma") == shared_counts | {"FIVES": [3, 3], "PAPILA": [4, 2]}
    assert load_class_counts(downloads_directory, "glaucoma", "paper") == shared_counts | {
        "FIVES": [4, 2],
        "PAPILA": [2, 1],
    }
    assert len(set(load_sites(downloads_directory, "glaucoma")["OIA-ODIR"].patients)) == 7


def test_fetal8_reverse_swaps_source_and_target(downloads_directory):
    assert list(load_class_counts(downloads_directory, "fetal8").items()) == [
        ("Aloka", [2] * 8),
        ("Voluson E6", [1] * 8),
    ]
    assert list(load_class_counts(downloads_directory, "fetal8-reverse")) == ["Voluson E6", "Aloka"]


def test_fetal8_target_excludes_source_patient_except_under_paper_protocol(downloads_copy):
    path = downloads_copy / "fetal/FETAL_PLANES_DB_data.csv"
    path.write_text(path.read_text().replace("Patient2_0;20;", "Patient2_0;10;"))
    assert load_class_counts(downloads_copy, "fetal8")["Voluson E6"] == [0] + [1] * 7
    assert load_class_counts(downloads_copy, "fetal8", "paper")["Voluson E6"] == [1] * 8
    for protocol in ("default", "paper"):
        options = {"image_size": 32, "full_decode": False, "thread_count": 1}
        assert inspect_dataset(DatasetConfig(name="fetal8"), downloads_copy, protocol, **options).errors == []


def test_published_splits_apply_to_paper_protocol_only(downloads_directory):
    assert load_sites(downloads_directory, "dr", "paper")["Kaggle"].validation_folds.sum(axis=0).tolist() == [6] * 5
    assert (
        load_sites(downloads_directory, "glaucoma", "paper")["EyePACS"].validation_folds.sum(axis=0).tolist() == [2] * 5
    )
    assert load_sites(downloads_directory, "dr")["Kaggle"].validation_folds.size == 0


def test_dr_source_without_published_subset_is_balanced(downloads_copy):
    shutil.rmtree(downloads_copy / "authors")
    assert load_class_counts(downloads_copy, "dr", "paper")["Kaggle"] == [6] * 5


def test_missing_targets_are_reported_or_skipped(downloads_copy):
    shutil.rmtree(downloads_copy / "aptos")
    shutil.rmtree(downloads_copy / "adcis")
    with pytest.raises(InputError, match=r"'Messidor-2' is missing.*none of its images.*--skip-missing"):
        load_sites(downloads_copy, "dr")
    assert list(load_sites(downloads_copy, "dr", skip_missing=True)) == ["Kaggle", "IDRiD", "OIA-DDR", "DeepDRiD"]
    result = invoke_cli("check", "table-3", "--data", downloads_copy, "--out", downloads_copy.parent / "out")
    assert result.exit_code == 2
    assert "APTOS (target): missing" in result.stdout
    assert "kaggle.com/competitions/aptos2019" in result.stdout
    assert "published:  168 / 25 / 168 / 93 / 62 (different)" in result.stdout


def test_skip_missing_rejects_incomplete_download(downloads_copy):
    (downloads_copy / "DDR-dataset/DR_grading/train/007-3.jpg").unlink()
    with pytest.raises(InputError, match=r"007-3\.jpg"):
        load_sites(downloads_copy, "dr", skip_missing=True)
