from collections.abc import Callable, Sequence
from functools import partial

from tta_bench.core.config import StrictModel, validate_config
from tta_bench.core.errors import InputError
from tta_bench.data.datasets import Dataset, Request, SiteReader, datasets
from tta_bench.data.readers import medmnist

_DEFAULT_SIZE = 28
_SIZES = (_DEFAULT_SIZE, 64, 128, 224)
_CLASS_COUNTS = {
    "bloodmnist": 8,
    "dermamnist": 7,
    "octmnist": 4,
    "organamnist": 11,
    "organcmnist": 11,
    "organsmnist": 11,
    "pathmnist": 9,
    "retinamnist": 5,
    "tissuemnist": 8,
}
_SUBSET_LABELS: dict[str, Sequence[str]] = {
    **{name: [str(label) for label in range(count)] for name, count in _CLASS_COUNTS.items()},
    "breastmnist": ("malignant", "normal or benign"),
    "pneumoniamnist": ("normal", "pneumonia"),
}
"""The class name of each label value, for the two-dimensional subsets with one label per image."""
_TRAINING_DEFAULTS: dict[str, dict[str, float]] = {
    **{name: {"rotation": 0.0} for name in ("breastmnist", "octmnist", "pneumoniamnist")},
    # These have separate classes for the left and the right kidney, lung and femur.
    **{name: {"rotation": 0.0, "horizontal_flip": False} for name in ("organamnist", "organcmnist", "organsmnist")},
}


class MedMnistOptions(StrictModel):
    size: int = _DEFAULT_SIZE


def _make_dataset_function(subset: str) -> Callable[[Request], Dataset]:
    def create_dataset(request: Request) -> Dataset:
        size = validate_config(MedMnistOptions, dict(request.options), "dataset.options").size
        if size not in _SIZES:
            raise InputError(f"dataset.options.size is {size}; expected one of {', '.join(map(str, _SIZES))}")
        file_name = f"{subset}.npz" if size == _DEFAULT_SIZE else f"{subset}_{size}.npz"
        labels = _SUBSET_LABELS[subset]
        sites = {
            split: SiteReader(partial(medmnist.read_samples, request, file_name, split, labels), medmnist.DOWNLOAD_INFO)
            for split in ("train", "val", "test")
        }
        return Dataset(
            sites,
            source=["train"],
            targets=["test"],
            classes=labels[::-1] if subset == "breastmnist" else labels,  # its label 0 is the positive class
            output_classes=labels,
            training=_TRAINING_DEFAULTS.get(subset, {}),
            graded=subset == "retinamnist",
            remote_files=[medmnist.REMOTE_FILES[file_name]] if size == _DEFAULT_SIZE else [],
        )

    create_dataset.__doc__ = f"MedMNIST's {subset}.npz, from its training split to its test split."
    return create_dataset


for _subset in _SUBSET_LABELS:
    datasets.register(_subset)(_make_dataset_function(_subset))
