"""Sites from directories, and the keys of `dataset` that choose and identify them."""

import shutil

import numpy as np
import pytest
from dataset_helpers import get_sites, load_content_keys, load_test_dataset, make_patient_rows, write_manifest
from helpers import make_image, make_sites

from tta_bench.core.config import validate_config
from tta_bench.core.errors import InputError
from tta_bench.data.config import DatasetConfig
from tta_bench.data.datasets import Request

SYSTEM_FILES = (".DS_Store", "._1.jpg", "Thumbs.db", "notes.txt", "__MACOSX/0/._a.jpg", ".ipynb_checkpoints/a.png")


def test_directory_sites_ignore_system_files_and_link_cycles(data_directory):
    expected = load_content_keys(data_directory, folder="sites")
    for subdirectory in ("", "A", "A/0"):
        for name in (*SYSTEM_FILES, "DICOMDIR"):
            path = data_directory / "sites" / subdirectory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("not an image")
    (data_directory / "sites/A/0/cycle").symlink_to(data_directory / "sites/A/0")
    assert load_content_keys(data_directory, folder="sites") == expected


def test_target_without_one_class_keeps_other_label_indices(data_directory):
    shutil.rmtree(data_directory / "sites/A/1")
    assert np.bincount(load_test_dataset(data_directory, folder="sites").targets[0].labels).tolist() == [15, 0, 8]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"source": "Hom"}, "did you mean 'Home'"),
        ({"targets": ["Home"]}, "both source and target"),
        ({"targets": ["A", "a"]}, "'A' is listed twice"),
        ({"folder": "nowhere"}, "nowhere"),
        ({"classes": ["0", "1"]}, "'2', which dataset.classes lacks"),
        ({"name": "demo"}, "is synthetic"),
    ],
)
def test_invalid_dataset_config_is_rejected_with_cause(data_directory, config, message):
    with pytest.raises(InputError, match=message):
        load_test_dataset(data_directory, **{"folder": "sites"} | config)


@pytest.mark.parametrize(
    ("image_path", "message"),
    [(None, "'C' has no images"), ("7/a.png", "'C' has the class '7', which the source lacks"), ("a.png", "a.png")],
)
def test_invalid_site_directory_is_rejected_with_cause(data_directory, image_path, message):
    (data_directory / "sites/C/7").mkdir(parents=True)
    if image_path:
        make_image(999).save(data_directory / "sites/C" / image_path)
    with pytest.raises(InputError, match=message):
        load_test_dataset(data_directory, folder="sites")


@pytest.mark.parametrize(
    "names",
    [("St Luke", "St Luke "), ("St Luke", "St  Luke"), ("St Luke", "st luke"), ("São", "Sa\u0303o"), ("01", "01 ")],
)
def test_directories_with_equivalent_site_names_are_rejected(tmp_path, names):
    make_sites(tmp_path, {"Home": {0: 1, 1: 1}, **{name: {0: 1} for name in names}})
    with pytest.raises(InputError, match="both name the site"):
        load_test_dataset(tmp_path, folder="sites")


def test_stratified_subsample_keeps_every_class(tmp_path):
    make_sites(tmp_path, {"Home": {0: 40, 1: 1, 2: 9}, "A": {0: 1}})
    site = load_test_dataset(tmp_path, folder="sites").source[0]
    assert np.bincount(site.subsample(10, stratified=True).labels).tolist() in ([7, 1, 2], [8, 1, 1])


def test_unstratified_subsample_is_independent_of_labels(data_directory):
    site = load_test_dataset(data_directory, folder="sites").source[0]
    expected = site.subsample(10, stratified=False).paths
    site.labels[:] = site.labels[::-1].copy()
    assert site.subsample(10, stratified=False).paths == expected


@pytest.mark.parametrize(
    ("protocol", "crop", "expected"),
    [
        ("default", None, "disc"),
        ("paper", None, "threshold"),
        ("default", "threshold", "threshold"),
        ("paper", "disc", "disc"),
    ],
)
def test_crop_follows_protocol_unless_configured(tmp_path, protocol, crop, expected):
    config = DatasetConfig(name="demo", crop=crop)
    dataset = config.open_dataset(Request(tmp_path, tmp_path, protocol))
    assert config.create_preprocessing(dataset, protocol, 32, False).crop == expected


@pytest.mark.parametrize(
    ("scheme", "targets", "expected"),
    [
        ("leave-one-domain-out", [], [(["B", "Home"], ["A"]), (["A", "Home"], ["B"]), (["A", "B"], ["Home"])]),
        ("all-pairs", [], [(["A"], ["B", "Home"]), (["B"], ["A", "Home"]), (["Home"], ["A", "B"])]),
        ("all-pairs", ["home", "B"], [(["Home"], ["B"]), (["B"], ["Home"])]),
    ],
)
def test_scheme_expands_to_fixed_sources_and_targets(data_directory, scheme, targets, expected):
    request = Request(data_directory, data_directory)
    configs = DatasetConfig(folder="sites", scheme=scheme, targets=targets).expand_scheme(request)
    datasets = [config.open_dataset(request) for config in configs]
    assert [(dataset.source, dataset.targets) for dataset in datasets] == expected


def test_scheme_with_one_site_is_rejected(data_directory):
    config = DatasetConfig(folder="sites", scheme="all-pairs", targets=["A"])
    with pytest.raises(InputError, match="requires at least 2 sites; got 1"):
        config.expand_scheme(Request(data_directory, data_directory))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"scheme": "all-pairs", "source": "Home"}, "source cannot be combined"),
        ({"scheme": "lodo"}, "scheme"),
        ({"columns": {"metadata": "sex"}}, "manifest is not set"),
        ({"classes": ["1", "1.0"]}, "classes lists one class twice"),
        ({"patient_pattern": "("}, "patient_pattern"),
        ({"corruptions": {"names": "gausian_noise"}}, "did you mean 'gaussian_noise'"),
        ({"corruptions": {"severities": [6]}}, "corruptions.severities"),
    ],
)
def test_dataset_schema_rejects_invalid_values_by_key(config, message):
    with pytest.raises(InputError, match=message):
        validate_config(DatasetConfig, {"folder": "sites"} | config, "dataset")


def test_corruptions_replace_each_target_with_one_target_per_pair(data_directory):
    corruptions = {"names": ["fog", "contrast"], "severities": [1, 5]}
    loaded_dataset = load_test_dataset(data_directory, folder="sites", targets="A", corruptions=corruptions)
    targets = loaded_dataset.scored_targets
    assert [target.name for target in targets] == ["A fog 1", "A fog 5", "A contrast 1", "A contrast 5"]
    assert all(target.site is loaded_dataset.targets[0] for target in targets)


def test_corrupted_target_preprocessing_applies_its_severity(data_directory):
    config = {
        "folder": "sites",
        "targets": "A",
        "corruptions": {"names": "contrast", "severities": [1, 5], "clean": True},
    }
    loaded_dataset = load_test_dataset(data_directory, **config)
    preprocessing = DatasetConfig(**config).create_preprocessing(loaded_dataset.dataset, "default", 32, False)
    clean, weak, strong = (
        target.get_preprocessing(preprocessing)(target.site.paths[0])[..., 0].std()
        for target in loaded_dataset.scored_targets
    )
    assert (weak / clean, strong / clean) == pytest.approx((0.4, 0.05), abs=0.01)


def load_site_identity(data_directory, **config):
    return load_test_dataset(data_directory, **config).site_identities["A"]


def relabel_one_image(site_directory):
    path = next((site_directory / "0").iterdir())
    path.rename(site_directory / "1" / path.name)


@pytest.mark.parametrize("spelling", ["sites/", "./sites", "sites/../sites", "link", "{root}/sites"])
def test_site_identity_detects_relabeling_under_any_path_spelling(data_directory, spelling):
    (data_directory / "link").symlink_to("sites")
    earlier = load_site_identity(data_directory, folder="sites")
    relabel_one_image(data_directory / "sites/A")
    later = load_site_identity(data_directory, folder=spelling.format(root=data_directory))
    assert later.locations == earlier.locations
    assert later.content != earlier.content


def test_site_identity_follows_moved_data_directory(tmp_path):
    earlier = load_site_identity(make_sites(tmp_path / "old"), folder="sites")
    later = load_site_identity((tmp_path / "old").rename(tmp_path / "new"), folder="sites")
    assert set(later.locations) & set(earlier.locations)
    assert later.content == earlier.content


def test_site_identity_differs_for_other_images_under_same_relative_path(tmp_path):
    first = load_site_identity(make_sites(tmp_path / "first"), folder="sites")
    second = load_site_identity(make_sites(tmp_path / "second", {"Home": {0: 1, 1: 1}, "A": {0: 1}}), folder="sites")
    assert set(first.locations).isdisjoint(second.locations)


def test_site_identity_content_is_independent_of_class_order(data_directory):
    expected = load_site_identity(data_directory, folder="sites")
    assert load_site_identity(data_directory, folder="sites", classes=["2", "1", "0"]) == expected


def test_site_identity_differs_for_another_label_column(tmp_path):
    rows = [[*row, str(1 - int(row[1]))] for row in make_patient_rows(tmp_path)]
    manifest = write_manifest(tmp_path, rows, ["path", "label", "site", "patient", "edema"])
    first = load_site_identity(tmp_path, manifest=manifest)
    second = load_site_identity(tmp_path, manifest=manifest, columns={"label": "edema"})
    assert set(first.locations).isdisjoint(second.locations)


def test_metadata_follows_images_and_changes_no_key(tmp_path):
    rows = [[*row, f"of {row[0]}"] for row in make_patient_rows(tmp_path)]
    manifest = write_manifest(tmp_path, rows, ["path", "label", "site", "patient", "Sex "])
    site = get_sites(load_test_dataset(tmp_path, manifest=manifest, columns={"metadata": ["sex"]}))["A"]
    subset = site.subsample(5, stratified=False)
    assert subset.metadata["sex"].tolist() == [f"of {path.rpartition('/')[2]}" for path in subset.paths]
    assert site.key == load_content_keys(tmp_path, manifest=manifest)[1]["A"]
    with pytest.raises(InputError, match="no line names the columns path, label, site, age"):
        load_test_dataset(tmp_path, manifest=manifest, columns={"metadata": ["age"]})
