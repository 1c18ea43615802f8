"""What a sweep's imported models determine before its data is read: the crop, the class order and the overlap."""

from dataclasses import dataclass
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_bytes
from tta_bench.data.config import DatasetConfig
from tta_bench.data.identity import ImageSet
from tta_bench.models.backbone_spec import BackboneSpec, resolve_backbone, resolve_weights_file
from tta_bench.sweep.config import BackboneConfig, SweepConfig
lazy from tta_bench.models.checkpoints import load_checkpoint_metadata, load_source_images


@dataclass(frozen=True, eq=False)
class ImportedModels:
    """The models of a sweep that it does not train.

    Attributes:
        backbones: By backbone label and seed.
        dataset: The sweep's `dataset` key, with the crop of the suite's own checkpoints among them.
        training_images: The distinct sets of images that those checkpoints record, and that any of the suite's
            checkpoints under `pretrained` record.
        has_foreign_model: Whether any model comes from another program.
    """

    backbones: dict[tuple[str, int], BackboneSpec]
    dataset: DatasetConfig
    training_images: tuple[ImageSet, ...]
    has_foreign_model: bool


def resolve_imported_models(sweep: SweepConfig, data_directory: Path) -> ImportedModels:
    """Locate and hash the files of a sweep's imported models.

    Raises:
        InputError: A file is missing, or `dataset` does not say or contradicts how a model's images were preprocessed.
    """
    backbones: dict[tuple[str, int], BackboneSpec] = {}
    encoder_paths: list[Path | None] = []
    for config in sweep.backbones:
        if config.checkpoint or sweep.train.merge(config.train).steps == 0:
            if sweep.dataset.scheme != "fixed":
                raise InputError(
                    f"dataset.scheme is {sweep.dataset.scheme}, which trains a model for each source, "
                    f"but the backbone {config.row_label} is not trained"
                )
            # An imported model's specification does not depend on the class count.
            specs = resolve_backbone_seeds(sweep, config, data_directory, class_count=0)
            backbones |= {(config.row_label, seed): spec for seed, spec in specs.items()}
            if not config.checkpoint and any(spec.is_native for spec in specs.values()):
                raise InputError(
                    f"train.steps is 0, and `pretrained` of the backbone {config.row_label} is a tta_bench checkpoint; "
                    "give it as `checkpoint`, which uses its classes and normalization"
                )
        else:
            encoder_paths += [resolve_weights_file(config, data_directory, seed) for seed in sweep.seeds]
    native_paths = list(dict.fromkeys(spec.weights_path for spec in backbones.values() if spec.is_native))
    foreign_labels = [label for (label, _), spec in backbones.items() if spec.weights_path not in native_paths]
    if foreign_labels and sweep.dataset.preprocess is None:
        raise InputError(
            f"the weights of the backbone {foreign_labels[0]} do not say how their training images were preprocessed; "
            "set dataset.preprocess to plain, fundus or fundus-dr"
        )
    dataset, training_images = sweep.dataset, {}
    for path in filter(None, native_paths):
        dataset = _apply_checkpoint_crop(dataset, path)
    for path in filter(None, dict.fromkeys([*native_paths, *encoder_paths])):
        if images := load_source_images(path):
            image_set = ImageSet(path.name, images.file_hashes, images.pixel_hashes, images.signatures)
            training_images[hash_bytes(images.file_hashes.tobytes())] = image_set
    return ImportedModels(backbones, dataset, tuple(training_images.values()), bool(foreign_labels))


def resolve_backbone_seeds(
    sweep: SweepConfig, config: BackboneConfig, data_directory: Path, class_count: int
) -> dict[int, BackboneSpec]:
    """Return a backbone's specification for each of the sweep's seeds. A file that they share is hashed once."""
    keep_head = not config.checkpoint and sweep.train.merge(config.train).steps == 0

    def resolve_for_seed(seed: int) -> BackboneSpec:
        return resolve_backbone(config, data_directory, seed, class_count, sweep.image_size, keep_head)

    if config.has_file_per_seed:
        return {seed: resolve_for_seed(seed) for seed in sweep.seeds}
    return dict.fromkeys(sweep.seeds, resolve_for_seed(sweep.seeds[0]))


def _apply_checkpoint_crop(dataset: DatasetConfig, path: Path) -> DatasetConfig:
    preprocessing = load_checkpoint_metadata(path).preprocessing
    if preprocessing.recipe == "plain":
        return dataset
    if dataset.crop not in {None, preprocessing.crop}:
        raise InputError(
            f"{path} was trained with `crop: {preprocessing.crop}`, but dataset.crop or another checkpoint of this "
            f"sweep has `crop: {dataset.crop}`; evaluate it in a sweep of its own"
        )
    return dataset.model_copy(update={"crop": preprocessing.crop})
