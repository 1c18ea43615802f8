"""MedMNIST, CIFAR-C, ImageNet-C and DomainBed's datasets, as generated files in their publishers' layouts."""

import tracemalloc

import numpy as np
import pytest
from dataset_helpers import get_sites, inspect_test_dataset, load_test_dataset
from helpers import make_image, make_sites, run_sweep_in_process, write_sweep
from torchvision.datasets import ImageFolder

from tta_bench.core.errors import InputError
from tta_bench.data.datasets import Request, datasets
from tta_bench.data.images.decode import decode_image
from tta_bench.records import read_record


def make_pixels(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def read_labeled_pixels(loaded_dataset, site_name):
    """Return a site's (RGB bytes, class name) pairs."""
    site = get_sites(loaded_dataset)[site_name]
    names = [loaded_dataset.classes[label] for label in site.labels]
    return sorted((decode_image(path)[0].tobytes(), name) for path, name in zip(site.paths, names, strict=True))


def list_labeled_pixels(images, labels):
    rgb_images = images if images.ndim == 4 else np.stack([images] * 3, axis=-1)
    return sorted((image.tobytes(), str(label)) for image, label in zip(rgb_images, labels, strict=True))


def write_medmnist(path, image_shape, class_count, **replacements):
    arrays = {}
    for seed, (split, count) in enumerate({"train": 16, "val": 3, "test": 5}.items()):
        arrays[f"{split}_images"] = make_pixels((count, *image_shape), seed)
        arrays[f"{split}_labels"] = (np.arange(count, dtype=np.uint8) % class_count)[:, None]
    np.savez_compressed(path, **arrays | replacements)
    return arrays


@pytest.mark.parametrize(
    ("name", "class_count", "options", "file_name", "image_shape"),
    [
        ("bloodmnist", 8, {}, "bloodmnist.npz", (28, 28, 3)),
        ("octmnist", 4, {"size": "64"}, "octmnist_64.npz", (64, 64)),
    ],
)
def test_medmnist_sites_equal_archive_splits(tmp_path, name, class_count, options, file_name, image_shape):
    arrays = write_medmnist(tmp_path / file_name, image_shape, class_count)
    loaded_dataset = load_test_dataset(tmp_path, name=name, options=options)
    assert list(get_sites(loaded_dataset)) == ["train", "test"]
    assert not loaded_dataset.graded
    for split in ("train", "test"):
        expected = list_labeled_pixels(arrays[f"{split}_images"], arrays[f"{split}_labels"][:, 0])
        assert read_labeled_pixels(loaded_dataset, split) == expected


def test_breastmnist_positive_class_is_label_zero(tmp_path):
    write_medmnist(tmp_path / "breastmnist.npz", (28, 28), 2)
    loaded_dataset = load_test_dataset(tmp_path, name="breastmnist")
    assert loaded_dataset.classes == ["normal or benign", "malignant"]
    assert loaded_dataset.output_classes == ["malignant", "normal or benign"]
    assert np.bincount(loaded_dataset.targets[0].labels).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"test_labels": np.array([print] * 5, object)}, "not a readable array of numbers"),
        ({"test_labels": np.zeros((5, 14), np.uint8)}, r"test_labels has dtype uint8 and shape \(5, 14\)"),
        ({"test_labels": np.full((5, 1), 4)}, "test_labels has the label 4; expected 0 to 3"),
        ({"test_images": np.zeros((5, 28, 28, 28), np.uint8)}, "test_images has dtype uint8 and shape"),
        ({"test_images": np.zeros((5, 28, 28))}, "test_images has dtype float64"),
    ],
)
def test_invalid_medmnist_array_is_rejected(tmp_path, replacements, message):
    write_medmnist(tmp_path / "octmnist.npz", (28, 28), 4, **replacements)
    with pytest.raises(InputError, match=message):
        load_test_dataset(tmp_path, name="octmnist")


def test_truncated_medmnist_archive_is_rejected_by_name(tmp_path):
    write_medmnist(path := tmp_path / "octmnist.npz", (28, 28), 4)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"octmnist\.npz is not a readable \.npz file"):
        load_test_dataset(tmp_path, name="octmnist")


def test_medmnist_archive_is_not_loaded_whole(tmp_path):
    images = np.zeros((200, 224, 224), np.uint8)
    replacements = {"train_images": images, "train_labels": np.arange(200)[:, None] % 4}
    write_medmnist(tmp_path / "octmnist_224.npz", (224, 224), 4, **replacements)
    write_medmnist(tmp_path / "octmnist.npz", (28, 28), 4)
    load_test_dataset(tmp_path, name="octmnist")  # so that imports are not measured
    tracemalloc.start()
    try:
        load_test_dataset(tmp_path, name="octmnist", options={"size": 224})
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < images.nbytes / 4


def write_cifar(root, class_count, training_image_count=10):
    """Return the training images and labels, and the 5 × 4 images and labels of fog.npy."""
    images, labels = (
        make_pixels((training_image_count, 32, 32, 3)),
        np.arange(training_image_count, dtype=np.uint8) % 10,
    )
    label_columns = [labels] if class_count == 10 else [np.full_like(labels, 19), labels]  # coarse, then fine
    records = np.column_stack([*label_columns, images.transpose(0, 3, 1, 2).reshape(len(images), -1)])
    names = [f"cifar-10-batches-bin/data_batch_{number}.bin" for number in range(1, 6)]
    names = names if class_count == 10 else ["cifar-100-binary/train.bin"]
    for name, batch in zip(names, np.split(records, len(names)), strict=True):
        (root / name).parent.mkdir(exist_ok=True)
        batch.tofile(root / name)
    (directory := root / f"CIFAR-{class_count}-C").mkdir()
    corrupted_images, corrupted_labels = make_pixels((20, 32, 32, 3), 1), np.tile(labels[[3, 1, 1, 9]], 5)
    np.save(directory / "labels.npy", corrupted_labels)
    np.save(directory / "fog.npy", corrupted_images)
    np.save(directory / "pixelate.npy", corrupted_images ^ 1)
    return images, labels, corrupted_images, corrupted_labels


@pytest.mark.parametrize("class_count", [10, 100])
def test_cifar_c_targets_are_severity_slices(tmp_path, class_count):
    images, labels, corrupted_images, corrupted_labels = write_cifar(tmp_path, class_count)
    corruptions = {"names": "fog", "severities": [2, 5]}
    loaded_dataset = load_test_dataset(tmp_path, name=f"cifar{class_count}-c", corruptions=corruptions)
    assert read_labeled_pixels(loaded_dataset, "train") == list_labeled_pixels(images, labels)
    for name, rows in {"test fog 2": slice(4, 8), "test fog 5": slice(16, 20)}.items():
        expected = list_labeled_pixels(corrupted_images[rows], corrupted_labels[rows])
        assert read_labeled_pixels(loaded_dataset, name) == expected
    targets = loaded_dataset.scored_targets
    assert [(*target.corruption, target.is_generated) for target in targets] == [
        ("test", "fog", 2, False),
        ("test", "fog", 5, False),
    ]


def test_cifar_c_targets_show_same_subjects_and_are_not_overlap(tmp_path):
    write_cifar(tmp_path, 10)
    config = {"name": "cifar10-c", "corruptions": {"names": ["fog", "pixelate"]}}
    first, second = (site.subsample(3, stratified=False) for site in load_test_dataset(tmp_path, **config).targets)
    assert [path.rpartition("#")[2] for path in first.paths] == [path.rpartition("#")[2] for path in second.paths]
    assert inspect_test_dataset(tmp_path, **config).errors == []


def test_cifar_c_missing_corruption_is_reported_by_name(tmp_path):
    write_cifar(tmp_path, 10)
    with pytest.raises(InputError, match=r"CIFAR-10-C/gaussian_noise\.npy.*--skip-missing"):
        load_test_dataset(tmp_path, name="cifar10-c")


def assert_equal_to_image_folder(site, directory):
    assert sorted(zip(site.paths, site.labels.tolist(), strict=True)) == sorted(ImageFolder(directory).samples)


def test_imagenet_c_target_equals_image_folder(tmp_path):
    directories = ["imagenet/train", "ImageNet-C/fog/3", "ImageNet-C/fog/5"]
    paths = [
        tmp_path / name / wnid / f"{index}.JPEG"
        for name in directories
        for wnid in ("n02", "n01")
        for index in range(3)
    ]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        make_image(2 * index).save(path)
    config = {"corruptions": {"names": "fog", "severities": [3, 5]}, "options": {"images_per_class": 2}}
    sites = get_sites(load_test_dataset(tmp_path, name="imagenet-c", **config))
    assert np.bincount(sites["train"].labels).tolist() == [2, 2]
    assert_equal_to_image_folder(sites["val fog 3"], tmp_path / "ImageNet-C/fog/3")
    assert sites["val fog 3"].patients.tolist() == sites["val fog 5"].patients.tolist()


@pytest.mark.parametrize(
    ("name", "directory_name"), [("pacs", "PACS"), ("vlcs", "VLCS"), ("office-home", "office_home")]
)
def test_domainbed_sites_equal_image_folders(tmp_path, name, directory_name):
    make_sites(tmp_path, {site: {"Table": 2, "TV": 3, "Alarm_Clock": 1} for site in ("Art", "Real World")})
    directory = (tmp_path / "sites").rename(tmp_path / directory_name)
    loaded_dataset = load_test_dataset(tmp_path, name=name, source="Art")
    assert (loaded_dataset.classes, loaded_dataset.graded) == (["Alarm_Clock", "TV", "Table"], False)
    for site_name, site in get_sites(loaded_dataset).items():
        assert_equal_to_image_folder(site, directory / site_name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pacs", {"rotation": 0}),
        ("cifar10-c", {"rotation": 0}),
        ("pneumoniamnist", {"rotation": 0}),
        ("organamnist", {"rotation": 0, "horizontal_flip": False}),
        ("bloodmnist", {}),
    ],
)
def test_training_defaults_preserve_fixed_orientation(tmp_path, name, expected):
    (tmp_path / "PACS").mkdir()
    assert datasets[name](Request(tmp_path, tmp_path)).training == expected


def run_sweep_for_class_counts(data_directory, dataset):
    """Run a short sweep, and return each target's scored class counts."""
    sweep_path = write_sweep(
        data_directory, dataset=dataset, algorithms=["source"], train={"steps": 2, "batch_size": 4}
    )
    run_sweep_in_process(sweep_path, data_directory, data_directory / "out")
    records = map(read_record, (data_directory / "out/records").rglob("*.json"))
    return {record.target: record.class_counts for record in records}


def test_sweep_on_medmnist_scores_test_split(tmp_path):
    write_medmnist(tmp_path / "octmnist.npz", (28, 28), 4)
    assert run_sweep_for_class_counts(tmp_path, "octmnist") == {"test": [2, 1, 1, 1]}


def test_sweep_on_cifar_c_scores_each_corruption(tmp_path):
    write_cifar(tmp_path, 10, training_image_count=50)
    actual = run_sweep_for_class_counts(tmp_path, {"name": "cifar10-c", "corruptions": {"names": ["fog", "pixelate"]}})
    expected_counts = [0, 2, 0, 1, 0, 0, 0, 0, 0, 1]
    assert actual == {"test fog 5": expected_counts, "test pixelate 5": expected_counts}
