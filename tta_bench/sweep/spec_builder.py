"""Builds the specifications of sites and source models from a sweep configuration and its loaded data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import hash_bytes, hash_json
from tta_bench.data import validation
from tta_bench.data.loading import LoadedDataset
from tta_bench.data.protocols import PROTOCOLS
from tta_bench.models.backbone_spec import BackboneSpec
from tta_bench.models.training_config import TrainingConfig
from tta_bench.sweep.config import SweepConfig
from tta_bench.sweep.imported_models import ImportedModels, resolve_backbone_seeds
from tta_bench.sweep.jobs.specs import ExperimentSpec, SiteSpec, SourceModelSpec, TargetSpec


def resolve_training(sweep: SweepConfig, loaded: LoadedDataset) -> TrainingConfig:
    """Return the sweep's `train` key, with the dataset's defaults for the fields that it leaves unset."""
    return TrainingConfig().model_copy(update=dict(loaded.dataset.training)).merge(sweep.train)


def build_experiment_spec(
    sweep: SweepConfig, loaded: LoadedDataset, imported: ImportedModels, data_directory: Path
) -> ExperimentSpec:
    """Return the sites of one source and its targets, with a model for each backbone and seed."""
    preprocessing = imported.dataset.create_preprocessing(
        loaded.dataset, sweep.protocol, sweep.image_size, sweep.full_decode
    )
    source = tuple(
        SiteSpec(site.subsample(sweep.source_images, stratified=True), preprocessing) for site in loaded.source
    )
    target_sites = [
        SiteSpec(site.subsample(sweep.target_images, stratified=False), preprocessing) for site in loaded.targets
    ]
    return ExperimentSpec(
        dataset=sweep.dataset.title,
        synthetic=loaded.dataset.synthetic,
        models=tuple(_build_model_specs(sweep, loaded, imported, source, data_directory)),
        targets=tuple(_build_target_specs(loaded, imported, source, target_sites)),
        checkpoint_images=imported.training_images,
        overlap=sweep.dataset.overlap,
        patient_ids=loaded.dataset.patient_ids,
    )


def _build_target_specs(
    loaded: LoadedDataset, imported: ImportedModels, source: Sequence[SiteSpec], target_sites: Sequence[SiteSpec]
) -> Iterator[TargetSpec]:
    site_indices = {spec.site.name: index for index, spec in enumerate(target_sites)}
    checkpoint_hashes = sorted(hash_bytes(images.file_hashes.tobytes()) for images in imported.training_images)
    for target in loaded.scored_targets:
        site_index = site_indices[target.site.name]
        base, drop_key = target_sites[site_index], ""
        if imported.dataset.overlap == "drop":  # a target is compared with the targets that precede it
            compared_sites = [spec.key_inputs for spec in (*source, *target_sites[: site_index + 1])]
            drop_key = hash_json(validation.VERSION, compared_sites, checkpoint_hashes, loaded.dataset.patient_ids)
        images = base
        if target.is_generated:
            images = SiteSpec(replace(base.site, name=target.name), target.get_preprocessing(base.preprocessing))
        yield TargetSpec(images, base, drop_key)


def _build_model_specs(
    sweep: SweepConfig,
    loaded: LoadedDataset,
    imported: ImportedModels,
    source: tuple[SiteSpec, ...],
    data_directory: Path,
) -> Iterator[SourceModelSpec]:
    augment = sweep.augment or PROTOCOLS[sweep.protocol].augment
    for config in sweep.backbones:
        backbones = {seed: spec for (label, seed), spec in imported.backbones.items() if label == config.row_label}
        backbones = backbones or resolve_backbone_seeds(sweep, config, data_directory, len(loaded.classes))
        for seed, backbone in backbones.items():
            yield SourceModelSpec(
                label=config.row_label,
                source=source,
                classes=tuple(loaded.classes),
                output_classes=_get_output_classes(backbone, loaded),
                protocol=sweep.protocol,
                backbone=backbone,
                training=resolve_training(sweep, loaded).merge(config.train),
                seed=seed,
                precision=sweep.precision,
                augments_first=loaded.dataset.preprocess != "plain" and augment == "before-preprocessing",
            )


def _get_output_classes(backbone: BackboneSpec, loaded: LoadedDataset) -> tuple[str, ...]:
    """Return the order of the outputs in the file of another program's model, and otherwise the sweep's order."""
    if not backbone.is_imported or backbone.is_native:
        return tuple(loaded.classes)
    if not (loaded.output_classes or loaded.dataset.classes or loaded.classes == sorted(loaded.classes)):
        raise InputError(
            f"{backbone.weights_path} does not say in which order it has the classes {', '.join(loaded.classes)}; "
            "list them in the order of its outputs under dataset.classes"
        )
    return tuple(loaded.output_classes or loaded.classes)
