"""Overlap of images and patients, as `validate_sites` finds it and `check` reports it."""

import shutil
from functools import cache

import numpy as np
import pytest
from dataset_helpers import inspect_test_dataset, make_patient_rows, write_manifest
from helpers import assert_input_error, invoke_cli, make_image, write_sweep
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_bytes
from tta_bench.data.identity import ImageSet, find_image_groups, hash_patient_ids
from tta_bench.data.images import preprocess
from tta_bench.data.images.near_duplicates import compute_signature
from tta_bench.data.images.synthetic_fundus import CAMERAS, draw_fundus
from tta_bench.data.splits import assign_group_ids
from tta_bench.data.validation import validate_sites


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    """`check` writes its cache to `out`."""
    monkeypatch.chdir(tmp_path)


@cache
def draw_photograph(seed, size=400):
    return draw_fundus(0.5, CAMERAS[0], 400, np.random.default_rng(seed)).resize((size, size))


def make_image_set(name, seeds, patients=None, size=400, origin=""):
    """Equal seeds give equal images at one `size`, and near-duplicates at two."""
    images = [draw_photograph(seed, size) for seed in seeds]
    hashes = np.array([hash_bytes(image.tobytes()) for image in images], np.bytes_)
    signatures = np.stack([compute_signature(image) for image in images])
    patient_hashes = hash_patient_ids(np.array(patients or [""] * len(seeds)))
    paths = [f"{name}/{index}.png" for index in range(len(seeds))]
    return ImageSet(name, hashes, hashes, signatures, patient_hashes, paths, origin)


def validate(source, targets, checkpoints=(), overlap="refuse", patient_ids="global"):
    return validate_sites([source], targets, checkpoints, overlap=overlap, patient_ids=patient_ids)


def get_dropped_indices(result):
    assert result.errors == []
    return {name: indices.tolist() for name, indices in result.dropped_indices.items()}


def test_disjoint_sites_have_no_findings():
    result = validate(make_image_set("Home", [0, 1]), [make_image_set("A", [2, 3]), make_image_set("B", [4])])
    assert (result.overlaps, result.notes) == ([], [])
    assert get_dropped_indices(result) == {"A": [], "B": []}


@pytest.mark.parametrize("size", [400, 200], ids=["copy", "resized"])
def test_source_image_in_target_is_refused_or_dropped(size):
    source, target = make_image_set("Home", [0, 1]), make_image_set("A", [2, 1, 3], size=size)
    with pytest.raises(InputError, match=r"(?s)source site 'Home'.*overlap: drop.*A/1\.png is a copy of Home/1\.png"):
        validate(source, [target]).raise_for_errors()
    assert get_dropped_indices(validate(source, [target], overlap="drop")) == {"A": [1]}


def test_featureless_copy_is_found_by_pixel_hash():
    signatures = compute_signature(Image.new("RGB", (64, 64)))[None]
    source, target = (ImageSet(name, np.array([name], "S"), np.array([b"black"]), signatures) for name in ("Home", "A"))
    assert [overlap.kind for overlap in validate(source, [target]).overlaps] == ["image"]


def test_source_patient_in_target_is_refused_dropped_or_declared_local():
    source = make_image_set("Home", [0, 1, 2], ["007", "8", ""])
    target = make_image_set("A", [3, 4, 5, 6], ["9", "7", "", "7"])
    with pytest.raises(InputError, match=r"shares 1 patient.*overlap: drop.*patient_ids: local"):
        validate(source, [target]).raise_for_errors()
    assert get_dropped_indices(validate(source, [target], overlap="drop")) == {"A": [1, 3]}
    assert validate(source, [target], patient_ids="local").overlaps == []


def test_drop_removes_other_images_of_overlapping_images_patient():
    source, target = make_image_set("Home", [0]), make_image_set("A", [1, 0, 2], ["p", "p", "q"])
    assert get_dropped_indices(validate(source, [target], overlap="drop", patient_ids="local")) == {"A": [0, 1]}


def test_overlap_between_targets_is_refused_or_kept_in_first_target():
    source = make_image_set("Home", [0])
    first = make_image_set("A", [1, 2, 3], ["", "", "p"])
    second = make_image_set("B", [4, 5, 1], ["p", "", ""], size=200)
    with pytest.raises(InputError, match=r"'B' shares 1 image.* with the target 'A'"):
        validate(source, [first, second]).raise_for_errors()
    assert get_dropped_indices(validate(source, [first, second], overlap="drop")) == {"A": [], "B": [0, 2]}
    assert get_dropped_indices(validate(source, [second, first], overlap="drop")) == {"A": [0, 2], "B": []}


def test_targets_of_one_origin_are_compared_with_source_only():
    targets = [make_image_set(name, [0, 1], ["p", "q"], origin="test") for name in ("fog", "snow")]
    assert get_dropped_indices(validate(make_image_set("Home", [1]), targets, overlap="drop")) == {
        "fog": [1],
        "snow": [1],
    }


@pytest.mark.parametrize("has_signatures", [True, False])
def test_checkpoint_training_image_in_target_is_refused_or_dropped(has_signatures):
    source, target = make_image_set("Home", [0]), make_image_set("A", [1, 2])
    images = make_image_set("", [2], size=200 if has_signatures else 400)
    other_pixel_hashes = np.array([b"another preprocessing"])
    checkpoint = ImageSet(
        "model.safetensors", images.file_hashes, other_pixel_hashes, images.signatures if has_signatures else None
    )
    with pytest.raises(InputError, match=r"(?s)checkpoint model\.safetensors.*A/1\.png is a copy of a training image"):
        validate(source, [target], [checkpoint]).raise_for_errors()
    assert get_dropped_indices(validate(source, [target], [checkpoint], overlap="drop")) == {"A": [1]}


def test_drop_that_empties_target_is_refused():
    result = validate(make_image_set("Home", [0, 1]), [make_image_set("A", [1])], overlap="drop")
    with pytest.raises(InputError, match="every image of the site 'A'"):
        result.raise_for_errors()


def test_image_groups_chain_near_duplicates_and_patients_across_sets():
    image_sets = [make_image_set("Home", [0, 1, 2], ["p", "p", ""]), make_image_set("Second", [3, 1], size=200)]
    assert find_image_groups(image_sets).tolist() == [0, 0, 1, 2, 0]
    assert find_image_groups(image_sets, by_patient=False).tolist() == [0, 1, 2, 3, 1]


def test_image_groups_without_near_duplicates_equal_pixel_hash_groups():
    patients = ["b", "", "a", "", "b", "a"]
    images = make_image_set("Home", [0, 1, 2, 1, 3, 4], patients)
    assert find_image_groups([images]).tolist() == assign_group_ids(images.pixel_hashes, np.array(patients)).tolist()


@pytest.mark.parametrize("full_decode", [False, True])
@pytest.mark.parametrize(("name", "size"), [("copy.png", 800), ("copy.jpg", 300)])
def test_inspection_finds_reencoded_copy_of_large_jpeg(data_directory, name, size, full_decode):
    draw_photograph(0, 800).save(data_directory / "sites/Home/0/original.jpg", quality=92)
    Image.open(data_directory / "sites/Home/0/original.jpg").resize((size, size)).save(
        data_directory / "sites/A/0" / name
    )
    report = inspect_test_dataset(data_directory, folder="sites", source="Home", full_decode=full_decode)
    (error,) = report.errors
    assert f"{name} is a copy of {data_directory}/sites/Home/0/original.jpg" in error


def test_inspection_compares_every_pair_of_sites_under_scheme(data_directory):
    shutil.copy(next((data_directory / "sites/A/0").iterdir()), data_directory / "sites/B/0/copy.png")
    report = inspect_test_dataset(data_directory, folder="sites", scheme="leave-one-domain-out")
    assert {site.role for site in report.sites} == {"source and target"}
    (error,) = report.errors
    assert "copy.png" in error


def test_check_counts_duplicates_within_site(data_directory, tmp_path):
    shutil.copy(next((data_directory / "sites/A/0").iterdir()), data_directory / "sites/A/1/copy.png")
    result = invoke_cli("check", write_sweep(tmp_path), "--data", data_directory)
    assert result.exit_code == 0
    assert "counts:     15 / 11 / 8" in result.stdout
    assert "duplicates: 1 (1 with conflicting labels)" in result.stdout


def test_check_lists_every_error(data_directory, tmp_path):
    shutil.copy(next((data_directory / "sites/A/0").iterdir()), data_directory / "sites/Home/0/leak.png")
    (data_directory / "sites/B/0/scan.dcm").write_text("not decodable")
    (data_directory / "sites/B/7").mkdir()
    make_image(999).save(data_directory / "sites/B/7/a.png")
    message = assert_input_error("check", write_sweep(tmp_path), "--data", data_directory)
    assert all(part in message for part in ("scan.dcm", "leak.png", "overlap: drop", "the class '7'"))


def test_check_refuses_shared_patients_and_reports_dropped_images(tmp_path):
    rows = make_patient_rows(tmp_path)
    rows[-1][3] = rows[-2][3] = "P0"
    sweep_path = write_sweep(tmp_path, dataset={"manifest": write_manifest(tmp_path, rows), "source": "Home"})
    assert "patient_ids: local" in assert_input_error("check", sweep_path, "--data", tmp_path)
    result = invoke_cli("check", sweep_path, "--data", tmp_path, "--set", "dataset.overlap=drop")
    assert result.exit_code == 0
    assert "leaves out 2 of the 8 images of 'A'" in result.stdout
    assert invoke_cli("check", sweep_path, "--data", tmp_path, "--set", "dataset.patient_ids=local").exit_code == 0


@pytest.mark.parametrize(("full_decode", "expected"), [(False, {64}), (True, {None})])
def test_check_honors_full_decode(data_directory, tmp_path, monkeypatch, full_decode, expected):
    min_side_lengths, decode_image = set(), preprocess.decode_image

    def record_decode(path, min_side_length=None):
        min_side_lengths.add(min_side_length)
        return decode_image(path, min_side_length)

    monkeypatch.setattr(preprocess, "decode_image", record_decode)
    assert invoke_cli("check", write_sweep(tmp_path, full_decode=full_decode), "--data", data_directory).exit_code == 0
    assert min_side_lengths == expected
