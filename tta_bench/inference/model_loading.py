"""Loads the checkpoint of `tta-bench adapt`, native or from another program."""

from pathlib import Path

from pydantic import Field

from tta_bench.core.config import NameList
from tta_bench.core.errors import InputError
from tta_bench.data.images.preprocess import Crop, Fit, Preprocessing, Recipe
from tta_bench.models.checkpoint_import import ImportOptions, import_checkpoint
from tta_bench.models.checkpoints import Checkpoint, is_native_checkpoint, load_checkpoint_metadata
from tta_bench.models.hub import is_repository_name, resolve_repository
from tta_bench.models.weight_files import read_weight_file


class ModelOptions(ImportOptions):
    """The options that describe a model. A native checkpoint needs none, and must agree with those that are given."""

    backbone: str | None = None
    classes: NameList = []
    preprocess: Recipe | None = None
    image_size: int | None = Field(None, ge=16, le=4096)
    fit: Fit | None = None
    crop: Crop | None = None


def load_model(path: Path, options: ModelOptions, state_crop: Crop | None = None) -> Checkpoint:
    """Return the checkpoint at `path`.

    Args:
        path: The file.
        options: The command's options.
        state_crop: The fundus crop of the state that is continued, which is the default for another program's file.
    """
    values = {"recipe": options.preprocess, "size": options.image_size, "fit": options.fit, "crop": options.crop}
    overrides = {key: value for key, value in values.items() if value}
    if is_native_checkpoint(path):
        defaults = load_checkpoint_metadata(path).preprocessing.model_dump()
    elif options.preprocess:
        defaults = {"crop": state_crop or "disc"}
    else:
        read_weight_file(path)  # a file that could run code is reported first
        raise InputError(
            f"{path} does not say how its images were prepared; give --preprocess plain, fundus or fundus-dr"
        )
    preprocessing = Preprocessing.model_validate(defaults | overrides)
    backbone, arguments = options.backbone, {}
    if backbone and is_repository_name(backbone):
        repository = resolve_repository(backbone, Path(), with_weights=False)
        backbone, arguments = repository.architecture, repository.arguments
        options = options.with_default_normalization(repository.config)
    return import_checkpoint(path, backbone, options.classes, preprocessing, options, arguments)
