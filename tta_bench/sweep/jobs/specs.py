"""The immutable inputs of jobs. Each specification gives the key and the path of what is computed from it.

The order and the values of the hashed tuples are a stored format: a change reruns finished work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tta_bench.core import versions
from tta_bench.core.hashing import hash_json
from tta_bench.data import validation
from tta_bench.data.identity import ImageSet
from tta_bench.data.images.preprocess import Preprocessing
from tta_bench.data.patients import PatientIdScope
from tta_bench.data.protocols import Protocol
from tta_bench.data.sites import Site
from tta_bench.data.streams import StreamSpec
from tta_bench.models.backbone_spec import BackboneSpec
from tta_bench.models.names import Precision
from tta_bench.models.training_config import TrainingConfig
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import AlgorithmGrid

VALIDATION = "source validation"


@dataclass(frozen=True, eq=False)
class SiteSpec:
    """A site's images under one preprocessing."""

    site: Site
    preprocessing: Preprocessing

    @cached_property
    def key(self) -> str:
        """The key of the image cache, which does not depend on labels."""
        return hash_json("prepare", (versions.IMAGES_VERSION, self.site.images_key, self.preprocessing.model_dump()))

    @property
    def key_inputs(self) -> tuple[str, str]:
        """Identifies the pixels and the labels."""
        return self.key, self.site.key

    def get_cache_path(self, output_directory: OutputDirectory) -> Path:
        return output_directory.images_directory / f"{self.key}.npy"


@dataclass(frozen=True, eq=False)
class TargetSpec:
    """A column of the tables.

    Attributes:
        images: The images that are scored.
        base: The same images without a generated corruption. Overlap and duplicates are found in these.
        drop_key: Under `overlap: drop`, a hash of all that decides which images are dropped. Otherwise empty.
    """

    images: SiteSpec
    base: SiteSpec
    drop_key: str = ""

    @property
    def name(self) -> str:
        return self.images.site.name

    @property
    def groups_key(self) -> str:
        """The name of the target's array in the verify job's output."""
        return hash_json(self.base.key_inputs, self.drop_key)


@dataclass(frozen=True, eq=False)
class SourceModelSpec:
    """A source model, trained on `source` or imported.

    Attributes:
        label: The backbone's name in tables. It is not part of the key.
        classes: The class of each output.
        output_classes: The same classes, in the order of the outputs in an imported model's file.
        augments_first: Whether training crops at random before the mask and the illumination correction.
    """

    label: str
    source: tuple[SiteSpec, ...]
    classes: tuple[str, ...]
    output_classes: tuple[str, ...]
    protocol: Protocol
    backbone: BackboneSpec
    training: TrainingConfig
    seed: int
    precision: Precision
    augments_first: bool = False

    @property
    def name(self) -> str:
        source_name = " + ".join(spec.site.name for spec in self.source)
        return f"{self.backbone.options.name} on {source_name}, seed {self.seed}"

    @property
    def preprocessing(self) -> Preprocessing:
        return self.source[0].preprocessing

    @cached_property
    def key(self) -> str:
        backbone = self.backbone
        data = [spec.key_inputs for spec in self.source], self.classes, self.protocol
        recipe = (
            backbone.weights_hash if backbone.is_imported else (backbone.pretrained, self.training.get_key_inputs())
        )
        inputs: list[object] = [versions.TRAINING_VERSION, data, backbone.name, backbone.plugin_hash, recipe]
        inputs += [self.seed, self.precision]
        if self.augments_first and not backbone.is_imported:
            inputs.append("before-preprocessing")
        if self.output_classes != self.classes:
            inputs.append(self.output_classes)
        return hash_json("train", [*inputs, *backbone.extra_key_inputs, *versions.list_raised_versions("splits")])

    def get_checkpoint_path(self, output_directory: OutputDirectory) -> Path:
        return output_directory.get_checkpoint_path(self.key)

    def get_features_directory(self, output_directory: OutputDirectory) -> Path:
        return output_directory.features_directory / self.key

    def list_unmasked_sites(self, sites: Sequence[SiteSpec]) -> list[SiteSpec]:
        """Return the additional image caches that training on `sites` reads."""
        return [SiteSpec(spec.site, spec.preprocessing.without_mask()) for spec in sites if self.augments_first]


@dataclass(frozen=True, eq=False)
class DomainSpec:
    """The images that a source model is scored on: a target's or, without a target, its own validation images."""

    model: SourceModelSpec
    target: TargetSpec | None = None

    @property
    def name(self) -> str:
        return self.target.name if self.target else VALIDATION

    @property
    def sites(self) -> tuple[SiteSpec, ...]:
        return (self.target.images,) if self.target else self.model.source

    @property
    def key_inputs(self) -> object:
        if self.target is None:
            return VALIDATION
        return (*self.target.images.key_inputs, *filter(None, [self.target.drop_key]))

    def get_features_key(self, view: str) -> str:
        target_key = self.target.images.key if self.target else None
        return hash_json("features", (versions.FEATURES_VERSION, self.model.key, target_key, view))

    def get_features_path(self, output_directory: OutputDirectory, view: str) -> Path:
        return self.model.get_features_directory(output_directory) / f"{self.get_features_key(view)}.npy"


@dataclass(frozen=True, eq=False)
class ExperimentSpec:
    """The models that share one source, and the targets that they are scored on.

    Attributes:
        checkpoint_images: The images that the imported checkpoints were trained on.
        overlap: What happens to a target's images that other data has too.
        patient_ids: Whether equal patient ids in two sites are one patient.
    """

    dataset: str
    synthetic: bool
    models: tuple[SourceModelSpec, ...]
    targets: tuple[TargetSpec, ...]
    checkpoint_images: tuple[ImageSet, ...]
    overlap: validation.OverlapPolicy
    patient_ids: PatientIdScope

    @property
    def source(self) -> tuple[SiteSpec, ...]:
        return self.models[0].source

    @property
    def base_sites(self) -> list[SiteSpec]:
        """The targets' distinct `base` sites."""
        return list(dict.fromkeys(target.base for target in self.targets))


@dataclass(frozen=True, eq=False)
class VerificationSpec:
    """Everything that a sweep checks before its first training.

    Attributes:
        patient_ids: The sweep file's `dataset.patient_ids`, if it overrides the dataset's.
    """

    experiments: tuple[ExperimentSpec, ...]
    algorithm_grids: tuple[AlgorithmGrid, ...]
    streams: tuple[StreamSpec, ...]
    patient_ids: PatientIdScope | None = None

    @cached_property
    def key(self) -> str:
        inputs: list[object] = [
            [model.key for experiment in self.experiments for model in experiment.models],
            [
                DomainSpec(experiment.models[0], target).key_inputs
                for experiment in self.experiments
                for target in experiment.targets
            ],
            [(grid.algorithm, grid.version) for grid in self.algorithm_grids],
            [stream.title for stream in self.streams],
            self.experiments[0].overlap == "drop",
        ]
        if self.patient_ids or validation.VERSION != 1:
            inputs += [self.patient_ids, validation.VERSION]
        return hash_json("verify", inputs)

    def get_result_path(self, output_directory: OutputDirectory) -> Path:
        return output_directory.checks_directory / f"{self.key}.npz"
