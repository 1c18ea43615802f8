"""Patient ids from manifest columns, file names and DICOM headers."""

from zipfile import ZipFile

import numpy as np
import pydicom
import pytest
from dataset_helpers import get_sites, load_content_keys, load_test_dataset, make_patient_rows, write_manifest
from helpers import make_image, run_sweep_in_process, write_sweep

from tta_bench.core.errors import InputError
from tta_bench.data.identity import hash_patient_ids


@pytest.mark.parametrize(
    "header", ["Patient No", "subject_id", "MRN", "PID", "Patient #", "PatientNumber", "participant", "id_paciente"]
)
def test_patient_column_is_recognized_by_header(tmp_path, header):
    rows = make_patient_rows(tmp_path)
    expected = load_content_keys(tmp_path, manifest=write_manifest(tmp_path, rows))
    manifest = write_manifest(tmp_path, rows, ["path", "label", "site", header])
    assert load_content_keys(tmp_path, manifest=manifest) == expected


@pytest.mark.parametrize(
    "header",
    [
        *("ID", "Study ID", "case", "Hospital number", "Name", "患者番号", "Kennung"),
        *("Site Patient ID", "center_subject_no", "Site Patient #", "MRN at site"),
    ],
)
def test_possible_patient_column_requires_columns_patient(tmp_path, header):
    rows = [[*row[:3], f"P{100 + index // 2}"] for index, row in enumerate(make_patient_rows(tmp_path))]
    manifest = write_manifest(tmp_path, rows, ["path", "label", "site", header])
    with pytest.raises(InputError, match=rf"'{header}' may identify patients.*dataset\.columns\.patient"):
        load_test_dataset(tmp_path, manifest=manifest)
    named = load_test_dataset(tmp_path, manifest=manifest, columns={"patient": header})
    assert len(set(named.source[0].patients)) == 8
    absent = load_test_dataset(tmp_path, manifest=manifest, columns={"patient": "none"})
    assert set(absent.source[0].patients) == {""}


def test_two_patient_columns_require_columns_patient(tmp_path):
    rows = [[*row, row[3]] for row in make_patient_rows(tmp_path)]
    with pytest.raises(InputError, match="'MRN' or 'Subject' may identify patients"):
        load_test_dataset(
            tmp_path, manifest=write_manifest(tmp_path, rows, ["path", "label", "site", "MRN", "Subject"])
        )


def test_empty_patient_column_does_not_hide_populated_one(tmp_path):
    rows = make_patient_rows(tmp_path)
    expected = load_content_keys(tmp_path, manifest=write_manifest(tmp_path, rows))
    manifest = write_manifest(tmp_path, [[*row, ""] for row in rows], ["path", "label", "site", "MRN", "patient"])
    assert load_content_keys(tmp_path, manifest=manifest) == expected


def test_pattern_for_some_sites_does_not_hide_possible_patient_column(tmp_path):
    manifest = write_manifest(tmp_path, make_patient_rows(tmp_path), ["path", "label", "site", "case"])
    with pytest.raises(InputError, match="'case' may identify patients"):
        load_test_dataset(tmp_path, manifest=manifest, patient_pattern={"A": r"\d+"})


@pytest.mark.parametrize("header", ["image_id", "Image No", "file name", "slice_index", "fold_id", "Number of lesions"])
def test_repeated_image_numbers_are_not_patient_ids(tmp_path, header):
    rows = [[*row[:3], str(index % 8)] for index, row in enumerate(make_patient_rows(tmp_path))]
    manifest = write_manifest(tmp_path, rows, ["path", "label", "site", header])
    assert set(load_test_dataset(tmp_path, manifest=manifest).source[0].patients) == {""}


def test_attribute_columns_and_unique_ids_are_not_patient_columns(tmp_path):
    rows = [
        [*row[:3], str(40 + index // 2), f"IM{index:03}", "LR"[index % 2], f"C0{index % 3}"]
        for index, row in enumerate(make_patient_rows(tmp_path))
    ]
    header = ["path", "label", "site", "Patient Age", "image_id", "eye", "camera_id"]
    assert set(load_test_dataset(tmp_path, manifest=write_manifest(tmp_path, rows, header)).source[0].patients) == {""}


@pytest.mark.parametrize(
    "spellings", [("7", "007", "7.0"), ("P12", "p12", " P12"), ("1002", "1,002", "1 002", "1.002")]
)
def test_patient_hash_is_equal_for_spellings_of_one_id(spellings):
    hashes = hash_patient_ids(np.array([*spellings, "8", ""])).tolist()
    assert len(set(hashes[:-2])) == 1
    assert hashes[-2] != hashes[0]
    assert hashes[-1] == b""


def write_named_images(data_directory, names_by_site):
    paths = [
        data_directory / "sites" / site / str(index % 2) / f"{name}.png"
        for site, names in names_by_site.items()
        for index, name in enumerate(names)
    ]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        make_image(2 * index).save(path)


def load_patients(data_directory, **config):
    sites = get_sites(load_test_dataset(data_directory, folder="sites", **config))
    return {name: sorted(site.patients.tolist()) for name, site in sites.items()}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [(r"^(\d+)_|^P(\d+)_", ["1", "1", "2"]), (r"\d+", ["1", "1", "2"]), (r"^(\d+)_|^P", ["", "", "1"])],
)
def test_patient_pattern_takes_first_matching_group(tmp_path, pattern, expected):
    write_named_images(tmp_path, {"Home": ["1_left", "P1_right", "P2_left"], "A": ["scan"]})
    assert load_patients(tmp_path, patient_pattern=pattern) == {"Home": expected, "A": [""]}


@pytest.mark.parametrize("names", [["scan a", "scan b"], ["3_left", "scan b"]], ids=["no file", "some files"])
def test_patient_pattern_must_match_every_source_site(tmp_path, names):
    write_named_images(tmp_path, {"Home": ["1_left", "1_right"], "Second": names, "A": ["2_left"]})
    with pytest.raises(InputError, match=r"(?s)patient_pattern .* of the site 'Second'.*scan b\.png"):
        load_patients(tmp_path, source=["Home", "Second"], patient_pattern=r"^(\d+)_")


def test_patient_pattern_mapping_applies_to_named_sites(tmp_path):
    write_named_images(tmp_path, {"Home": ["1_left", "scan"], "A": ["2_left"]})
    assert load_patients(tmp_path, patient_pattern={"a": r"^(\d+)_"}) == {"Home": ["", ""], "A": ["2"]}
    with pytest.raises(InputError, match="of the site 'A'"):
        load_patients(tmp_path, patient_pattern={"A": "^P"})


def write_dicom_files(data_directory, patient_ids):
    """Write one file for each entry of `patient_ids`, which maps a path below `sites` to its PatientID."""
    for index, (name, patient_id) in enumerate(patient_ids.items()):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.PatientID = pydicom.uid.SecondaryCaptureImageStorage, patient_id
        dataset.set_pixel_data(np.asarray(make_image(2 * index)), "RGB", 8)
        path = data_directory / "sites" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)


def test_dicom_patient_id_is_read_unless_disabled(tmp_path):
    patient_ids = {"Home/0/IM1": "MRN-1", "Home/1/IM2.dcm": "mrn-1 ", "Home/1/1.2.3": "Anonymous", "A/0/IM1": "007"}
    write_dicom_files(tmp_path, patient_ids)
    assert load_patients(tmp_path) == {"Home": ["", "mrn-1", "mrn-1"], "A": ["7"]}
    assert load_patients(tmp_path, columns={"patient": False}) == {"Home": ["", "", ""], "A": [""]}


def test_dicom_patient_id_groups_predictions_and_reaches_no_output_file(tmp_path):
    names = [f"{site}/{index % 2}/IM{index}" for site in ("Home", "A") for index in range(12)]
    write_dicom_files(tmp_path, {name: f"secret-{index // 2}" for index, name in enumerate(names)})
    sweep_path = write_sweep(tmp_path, algorithms=["source"], train={"steps": 2, "batch_size": 4})
    run_sweep_in_process(sweep_path, tmp_path, tmp_path / "out")
    (predictions_path,) = (tmp_path / "out/records").rglob("*.npz")
    assert np.unique(np.load(predictions_path)["groups"], return_counts=True)[1].tolist() == [2] * 6
    for path in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        content = path.read_bytes()
        if path.suffix == ".npz":
            with ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        assert not any("secret-".encode(encoding) in content for encoding in ("utf-8", "utf-32-le")), path
