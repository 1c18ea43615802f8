"""The sweep file: its schema, reading it with overrides, and writing it back."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt

from tta_bench.core.config import NameList, StrictModel, UniqueList, validate_config
from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.core.file_io import read_text
from tta_bench.core.yaml_loader import parse_yaml
from tta_bench.data.config import DatasetConfig
from tta_bench.data.protocols import Protocol
from tta_bench.data.streams import StreamSpec
from tta_bench.models.backbone_spec import BackboneOptions
from tta_bench.models.names import Precision
from tta_bench.models.training_config import TrainingConfig
from tta_bench.resources import list_shipped_sweeps
from tta_bench.storage.documents import FORMAT_VERSION, check_format_version
from tta_bench.sweep.launchers.config import ResourceConfig, SlurmConfig
from tta_bench.sweep.search_config import AlgorithmConfig

MAX_FILE_SIZE_MB = 1


def _refuse_seed_count(value: object) -> object:
    """A single number other than 0 could be a seed or a number of seeds."""
    if isinstance(value, str | int) and str(value).strip().isdecimal() and (number := int(value)) > 0:
        seed_range = list(range(number)) if number <= 5 else f"[0, 1, ..., {number - 1}] in full"
        raise InputError(f"{value} is ambiguous; write [{number}] for that one seed, or {seed_range} for a count")
    return value


def _parse_boolean_or_mapping(value: object) -> object:
    return {"true": {}, "yes": {}, "on": {}, "false": None, "no": None, "off": None}.get(str(value).lower(), value)


SeedList = Annotated[UniqueList[NonNegativeInt], BeforeValidator(_refuse_seed_count)]


class BackboneConfig(BackboneOptions):
    """An entry of `backbones`. `label` replaces its name in tables."""

    label: str | None = None

    @property
    def row_label(self) -> str:
        return self.label or self.name

    @property
    def has_file_per_seed(self) -> bool:
        return "{seed}" in str(self.checkpoint or self.pretrained)


class UpperBoundConfig(StrictModel):
    """The `upper_bound` key. An empty list means all targets, or all seeds."""

    targets: NameList = []
    seeds: SeedList = []
    epochs: int = Field(10, ge=1, le=1000)


class SweepConfig(StrictModel):
    """A sweep file. docs/sweep-keys.md describes each field."""

    version: PositiveInt = FORMAT_VERSION
    name: str
    plugins: NameList = []
    dataset: DatasetConfig
    protocol: Protocol = "default"
    backbones: Annotated[UniqueList[BackboneConfig], Field(min_length=1)] = [BackboneConfig(name="resnet18")]
    algorithms: Annotated[UniqueList[AlgorithmConfig], Field(min_length=1)]
    seeds: Annotated[SeedList, Field(min_length=1)] = [0, 1, 2, 3, 4]
    image_size: int = Field(224, ge=16, le=4096)
    train: TrainingConfig = TrainingConfig()
    augment: Literal["before-preprocessing", "after-preprocessing"] | None = Field(
        None, description="When a fundus is cropped at random; by default before under `protocol: paper`, else after."
    )
    streams: Annotated[UniqueList[StreamSpec], Field(min_length=1)] = [StreamSpec(name="shuffled")]
    batch_sizes: Annotated[UniqueList[PositiveInt], Field(min_length=1)] = [32]
    search: bool = Field(True, description="False runs each algorithm at its default alone.")
    source_val: bool = Field(True, description="Run each grid on the source's validation images too.")
    upper_bound: Annotated[UpperBoundConfig | None, BeforeValidator(_parse_boolean_or_mapping)] = None
    source_images: int | None = Field(None, ge=10)
    target_images: PositiveInt | None = None
    precision: Precision = "auto"
    full_decode: bool = False
    resources: ResourceConfig = ResourceConfig()
    slurm: SlurmConfig = SlurmConfig()


def find_sweep_file(name: str | os.PathLike[str]) -> Path:
    """Return the file `name` or, if there is none, the shipped sweep of that name."""
    path, shipped_sweeps = Path(name), list_shipped_sweeps()
    if path.is_file():
        return path
    if str(path) in shipped_sweeps:
        return shipped_sweeps[str(path)]
    raise InputError(f"there is no file {path}, and " + format_unknown_name("shipped sweep", path.stem, shipped_sweeps))


def read_sweep(name: str | os.PathLike[str], overrides: Sequence[str] = ()) -> SweepConfig:
    """Read and validate a sweep file.

    Args:
        name: A path, or the name of a shipped sweep.
        overrides: Assignments such as `train.steps=100`, whose values are YAML.
    """
    path = find_sweep_file(name)
    content = parse_yaml(read_text(path, MAX_FILE_SIZE_MB), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a sweep file: it should have keys such as `dataset` and `algorithms`")
    return parse_sweep(content, overrides, path, path.stem, path.parent)


def parse_sweep(
    content: Mapping[str, Any], overrides: Sequence[str], location: object, default_name: str, plugin_directory: Path
) -> SweepConfig:
    """Validate the content of a sweep file.

    Args:
        content: The keys of the file. It is not modified.
        overrides: Assignments such as `train.steps=100`, whose values are YAML.
        location: What an error message names as the origin of `content`.
        default_name: The name of the sweep, if `content` has none.
        plugin_directory: The directory that the paths of plugins are relative to.
    """
    content = dict(content)
    if str(content.get("version")).isdecimal():  # before the keys, which a later version may have changed
        check_format_version(int(content["version"]), location)
    for override in overrides:
        _apply_override(override, content)
    # A key without a value, such as `train:` with its lines commented out, takes its default.
    content = {key: value for key, value in content.items() if value is not None or key not in SweepConfig.model_fields}
    sweep = validate_config(SweepConfig, {"name": default_name, **content}, location)
    plugins = [str((plugin_directory / name).resolve()) if name.endswith(".py") else name for name in sweep.plugins]
    return sweep.model_copy(update={"plugins": plugins})


def format_sweep(sweep: SweepConfig) -> str:
    """Return a sweep file that `read_sweep` reads as `sweep`, with every top-level default written out."""
    content = {name: _dump_set_fields(value) for name, value in sweep}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _dump_set_fields(value: object) -> object:
    """Nested keys are written if they were set, even to their default, which can override another value."""
    match value:
        case BaseModel():
            return {name: _dump_set_fields(item) for name, item in value if name in value.model_fields_set}
        case dict():
            return {key: _dump_set_fields(item) for key, item in value.items()}
        case list() | tuple():
            return [_dump_set_fields(item) for item in value]
        case re.Pattern():
            return value.pattern
    return value


def _apply_override(override: str, content: dict[str, Any]) -> None:
    key, separator, value = override.partition("=")
    if not separator:
        raise InputError(f"--set {override}: write it as key=value, such as train.steps=100")
    *parent_keys, last_key = key.strip().split(".")
    for parent_key in parent_keys:
        parent = content.get(parent_key)
        if isinstance(parent, list):
            raise InputError(f"--set {override}: {parent_key} is a list, so give it whole")
        if not isinstance(parent, dict):
            parent = {"name": parent} if parent and parent_key == "dataset" else {}
        content[parent_key] = dict(parent)  # a copy, because a YAML alias can share the mapping
        content = content[parent_key]
    content[last_key] = parse_yaml(value, f"--set {key}")
