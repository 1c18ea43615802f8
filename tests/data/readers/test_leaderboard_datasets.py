"""The leaderboard's datasets, as generated files in their publishers' layouts."""

import os
from collections import Counter

import pytest
from helpers import invoke_cli
from leaderboard_trees import write_bus_bra, write_ham10000, write_image, write_papila

from tta_bench.core.errors import InputError
from tta_bench.data.datasets import Request, datasets
from tta_bench.data.readers.file_index import MissingSiteError
from tta_bench.leaderboard.tasks import TASKS


def read_site(root, dataset, site):
    return datasets[dataset](Request(root, root / ".cache")).sites[site].read()


@pytest.mark.parametrize(
    ("table_name", "separator"),
    [("HAM10000_metadata.csv", ","), ("HAM10000_metadata.tab", "\t"), ("HAM10000_metadata", ",")],
)
def test_ham10000_site_has_three_diagnoses_and_lesion_ids(tmp_path, table_name, separator):
    write_ham10000(tmp_path, table_name, separator)
    samples = read_site(tmp_path, "ham10000", "rosendahl")
    assert Counter(sample.label for sample in samples) == {"bkl": 6, "nv": 6, "mel": 6}
    assert (os.path.basename(samples[0].path), samples[0].patient) == ("ISIC_0000048.jpg", "HAM_0000012")
    assert len({sample.patient for sample in samples}) == 9


def test_ham10000_table_without_sites_is_reported_as_missing(tmp_path):
    (tmp_path / "HAM10000_metadata.csv").write_text("lesion_id,image_id,dx\nHAM_1,ISIC_1,nv\n")
    with pytest.raises(MissingSiteError, match="no line names the columns lesion_id, image_id, dx, dataset"):
        read_site(tmp_path, "ham10000", "rosendahl")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(",nv,", ",nevus,", "line 8: dx is 'nevus'"), (",vienna_dias", ",Vienna", "line 74: dataset is 'Vienna'")],
)
def test_ham10000_unknown_value_is_rejected(tmp_path, old, new, message):
    write_ham10000(tmp_path)
    path = tmp_path / "ham/HAM10000_metadata.csv"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        read_site(tmp_path, "ham10000", "rosendahl")


def test_bus_bra_site_has_one_scanner_and_case_ids(tmp_path):
    write_bus_bra(tmp_path)
    samples = read_site(tmp_path, "breast-ultrasound", "BUSBRA-Aplio300")
    assert [(os.path.basename(sample.path), sample.label, sample.patient) for sample in samples[1:3]] == [
        ("bus_0013-r.png", "benign", "BUS-BRA 13"),
        ("bus_0014-l.png", "malignant", "BUS-BRA 14"),
    ]
    assert len(samples) == 12


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("GE Logiq 5", "Logiq5", "line 2: Device is 'Logiq5'"), ("-l,1,", "-l,,", "line 2: Case is ''")],
)
def test_bus_bra_invalid_value_is_rejected(tmp_path, old, new, message):
    write_bus_bra(tmp_path)
    path = tmp_path / "BUSBRA/bus_data.csv"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        read_site(tmp_path, "breast-ultrasound", "BUSBRA-Logiq5")


def test_busi_site_has_no_masks_and_no_normal_images(tmp_path):
    names = ["benign/benign (1)", "benign/benign (1)_mask", "benign/benign (1)_mask_1", "normal/normal (1)"]
    for seed, name in enumerate(names):
        write_image(tmp_path / f"breast-ultrasound/BUSI/{name}.png", seed)
    (sample,) = read_site(tmp_path, "breast-ultrasound", "BUSI")
    assert (os.path.basename(sample.path), sample.label) == ("benign (1).png", "benign")


def test_papila_labels_each_eye_and_omits_suspects(tmp_path):
    write_papila(tmp_path, {"OD": [2, 0, 1], "OS": [2, 1, 1]})
    samples = read_site(tmp_path, "glaucoma-sites", "PAPILA")
    assert [(os.path.basename(sample.path), sample.label, sample.patient) for sample in samples] == [
        ("RET003OD.jpg", "non-glaucoma", "PAPILA 003"),
        ("RET004OD.jpg", "glaucoma", "PAPILA 004"),
        ("RET003OS.jpg", "glaucoma", "PAPILA 003"),
        ("RET004OS.jpg", "glaucoma", "PAPILA 004"),
    ]


def test_papila_row_without_diagnosis_is_rejected(tmp_path):
    write_papila(tmp_path, {"OD": [0, None], "OS": [0, 0]})
    with pytest.raises(InputError, match="line 5: ID is '#003' and Diagnosis is ''"):
        read_site(tmp_path, "glaucoma-sites", "PAPILA")


def test_fetal_planes_site_merges_brain_planes_and_omits_others(tmp_path):
    planes = ["Fetal brain;Other", "Fetal brain;Trans-thalamic", "Fetal femur;", "Maternal cervix;", "Other;"]
    lines = [f"Patient{index};{index};{plane};Op. 1;Aloka;1 " for index, plane in enumerate(planes)]
    header = "Image_name;Patient_num;Plane;Brain_plane;Operator;US_Machine;Train "
    (tmp_path / "FETAL_PLANES_DB_data.csv").write_text("\n".join([header, *lines]))
    for index in range(len(planes)):
        write_image(tmp_path / f"Images/Patient{index}.png", index)
    assert [(sample.label, sample.patient) for sample in read_site(tmp_path, "fetal-planes", "Aloka")] == [
        ("Fetal brain", "0"),
        ("Fetal brain", "1"),
        ("Fetal femur", "2"),
    ]


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_check_says_where_to_get_each_missing_site(tmp_path, task):
    result = invoke_cli("check", "leaderboard", "--data", tmp_path, *(f"--set={item}" for item in task.overrides))
    site_count = len(datasets[task.dataset](Request(tmp_path, tmp_path)).sites)
    assert result.exit_code == 2
    assert [result.stdout.count(text) for text in ("): missing", "get it:", "terms:")] == [site_count] * 3
