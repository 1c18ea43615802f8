"""The published corruption benchmarks: CIFAR-10-C, CIFAR-100-C and ImageNet-C."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from pydantic import PositiveInt

from tta_bench.core.config import StrictModel, validate_config
from tta_bench.core.hashing import hash_json
from tta_bench.data.corrupted_targets import Corruption, CorruptionsConfig
from tta_bench.data.datasets import Dataset, DownloadInfo, Request, SiteReader, datasets
from tta_bench.data.images.corruptions import SEVERITIES
from tta_bench.data.readers import cifar
from tta_bench.data.readers.file_index import (
    MissingSiteError,
    find_directory,
    is_image_candidate,
    list_directory,
    walk_files,
)
from tta_bench.data.readers.image_folder import read_class_directories
from tta_bench.data.sites import Sample

_IMAGENET_C_INFO = DownloadInfo(
    "the links at github.com/hendrycks/robustness, and ILSVRC2012's training images from image-net.org",
    "ImageNet's terms of access. Cite Russakovsky et al. 2015, and Hendrycks and Dietterich, ICLR 2019",
    "ImageNet-C/fog/5/n01440764/ILSVRC2012_val_00000293.JPEG, imagenet/train/n01440764/n01440764_18.JPEG",
)


class ImageNetOptions(StrictModel):
    images_per_class: PositiveInt = 50
    """Of the training set. Every file of a site is hashed, and the whole set has 1.28 million."""


@datasets.register("cifar10-c")
def create_cifar10_c(request: Request) -> Dataset:
    """From CIFAR-10's training set to the published corruptions of its test set."""
    return _create_cifar_dataset(request, cifar.CIFAR_10)


@datasets.register("cifar100-c")
def create_cifar100_c(request: Request) -> Dataset:
    """From CIFAR-100's training set to the published corruptions of its test set."""
    return _create_cifar_dataset(request, cifar.CIFAR_100)


@datasets.register("imagenet-c")
def create_imagenet_c(request: Request) -> Dataset:
    """From a subset of ImageNet's training set to the published corruptions of its validation set."""
    options = validate_config(ImageNetOptions, dict(request.options), "dataset.options")
    try:
        classes = [entry.name for entry in _list_training_directories(request)]
    except MissingSiteError:
        classes = []  # reading the source reports it
    source = SiteReader(partial(_read_imagenet_subset, request, options.images_per_class), _IMAGENET_C_INFO)
    return _create_dataset(source, "val", partial(_read_imagenet_c, request), classes)


def _create_cifar_dataset(request: Request, layout: cifar.CifarLayout) -> Dataset:
    source = SiteReader(partial(cifar.read_training_samples, request, layout), layout.download_info)
    return _create_dataset(source, "test", partial(cifar.read_corrupted_samples, request, layout), layout.class_names)


def _create_dataset(
    source: SiteReader, base_site: str, read_corrupted: Callable[[Corruption], list[Sample]], classes: Sequence[str]
) -> Dataset:
    sites = {"train": source}
    for corruption in CorruptionsConfig(severities=list(SEVERITIES)).list_corruptions(base_site):
        read = partial(read_corrupted, corruption)
        sites[corruption.target_name] = SiteReader(read, source.download_info, corruption=corruption)
    targets = [corruption.target_name for corruption in CorruptionsConfig().list_corruptions(base_site)]
    return Dataset(sites, source=["train"], targets=targets, classes=classes, training={"rotation": 0.0}, graded=False)


def _list_training_directories(request: Request) -> list[os.DirEntry[str]]:
    return [entry for entry in list_directory(find_directory(request.root, "imagenet/train")) if entry.is_dir()]


def _read_imagenet_subset(request: Request, images_per_class: int) -> list[Sample]:
    samples = []
    for entry in _list_training_directories(request):
        paths = filter(is_image_candidate, walk_files(entry.path))
        shuffled_paths = sorted(paths, key=lambda path: hash_json(os.path.basename(path)))
        samples += [Sample(path, entry.name) for path in shuffled_paths[:images_per_class]]
    return samples


def _read_imagenet_c(request: Request, corruption: Corruption) -> list[Sample]:
    directory = find_directory(request.root, f"ImageNet-C/{corruption.name}/{corruption.severity}")
    return [
        sample._replace(patient=f"ImageNet-C {sample.label} {os.path.basename(sample.path)}")
        for sample in read_class_directories(directory)
    ]
