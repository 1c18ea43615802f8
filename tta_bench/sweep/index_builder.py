"""Describes a planned experiment as the `SweepIndex` that `collect`, `status` and `clean` read."""

import time
from dataclasses import replace
from itertools import product

import numpy as np

from tta_bench.core.hashing import hash_json
from tta_bench.core.versions import get_output_versions
from tta_bench.data.corrupted_targets import Corruption
from tta_bench.data.loading import LoadedDataset
from tta_bench.data.sites import Site
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.sweep_index import (
    BackboneSummary,
    ImportedModel,
    SiteSummary,
    StreamSummary,
    SweepIndex,
    describe_training,
)
from tta_bench.sweep.algorithm_catalog import AlgorithmCatalog
from tta_bench.sweep.config import BackboneConfig, SweepConfig
from tta_bench.sweep.job_graph import JobGraph
from tta_bench.sweep.jobs.adapt import format_stream_title
from tta_bench.sweep.jobs.specs import ExperimentSpec, SiteSpec, SourceModelSpec

_ORIGIN_FIELDS = {"name", "folder", "manifest", "columns", "site", "classes", "patient_pattern", "options"}
_SAMPLED_HASH_COUNT = 4


def build_index(
    sweep: SweepConfig,
    catalog: AlgorithmCatalog,
    loaded: LoadedDataset,
    experiment: ExperimentSpec,
    graph: JobGraph,
    output_directory: OutputDirectory,
) -> SweepIndex:
    """Return the index of one source's jobs and records."""
    models = {model.label: model for model in experiment.models}
    preprocessing = experiment.models[0].preprocessing
    backbones = {
        config.row_label: _summarize_backbone(sweep, config, models[config.row_label]) for config in sweep.backbones
    }
    streams = {
        format_stream_title(stream, batch_size): StreamSummary(name=stream.name, batch_size=batch_size)
        for stream, batch_size in product(sweep.streams, sweep.batch_sizes)
    }
    source_keys = [spec.key_inputs for spec in experiment.source]
    return SweepIndex(
        name=sweep.name,
        planned_at=time.time(),
        dataset=experiment.dataset,
        origin=hash_json(sweep.protocol, sweep.dataset.model_dump(mode="json", include=_ORIGIN_FIELDS)),
        setup=hash_json(source_keys, loaded.classes, sweep.precision, experiment.overlap, experiment.patient_ids),
        protocol=sweep.protocol,
        scheme=sweep.dataset.scheme,
        synthetic=experiment.synthetic,
        graded=loaded.graded,
        classes=loaded.classes,
        source=[
            _summarize_site(spec, site, loaded) for spec, site in zip(experiment.source, loaded.source, strict=True)
        ],
        targets=[
            _summarize_site(spec.images, target.site, loaded, target.corruption, target.is_generated)
            for spec, target in zip(experiment.targets, loaded.scored_targets, strict=True)
        ],
        absent=loaded.missing_targets,
        backbones=list(backbones),
        backbone_summaries=backbones,
        streams=list(streams),
        stream_summaries=streams,
        seeds=sweep.seeds,
        methods=list(graph.algorithm_grids),
        image_size=sweep.image_size,
        crop=None if preprocessing.recipe == "plain" else preprocessing.crop,
        training=describe_training(backbones),
        one_model=[
            config.row_label
            for config in sweep.backbones
            if models[config.row_label].backbone.is_imported and not config.has_file_per_seed
        ],
        imported_models={
            label: _summarize_imported_model(model)
            for label, model in models.items()
            if model.backbone.is_imported and not model.backbone.is_native
        },
        overlap_dropped=experiment.overlap == "drop",
        versions=get_output_versions(),
        algorithm_versions={name: traits.version for name, traits in catalog.traits.items()},
        entries=list(graph.entries),
        jobs=[job.summarize(output_directory) for job in graph.jobs],
    )


def _summarize_site(
    spec: SiteSpec,
    whole_site: Site,
    loaded: LoadedDataset,
    corruption: Corruption | None = None,
    is_generated: bool = False,
) -> SiteSummary:
    identity = loaded.site_identities[whole_site.name]
    return SiteSummary(
        name=spec.site.name,
        key=spec.site.key,
        content=whole_site.key,
        class_counts=np.bincount(spec.site.labels, minlength=len(loaded.classes)).tolist(),
        whole_size=len(whole_site),
        patients_known=any(spec.site.patients),
        base_site=corruption.base_site if corruption else "",
        corruption=corruption.name if corruption else "",
        severity=corruption.severity if corruption else 0,
        is_generated=is_generated,
        locations=identity.locations,
        labels_hash=identity.content,
        sampled_hashes=np.unique(whole_site.file_hashes)[:_SAMPLED_HASH_COUNT].astype(str).tolist(),
        image_cache=spec.key,
    )


def _summarize_backbone(sweep: SweepConfig, config: BackboneConfig, model: SourceModelSpec) -> BackboneSummary:
    backbone = model.backbone
    if config.has_file_per_seed:
        backbone = replace(backbone, weights_hash=str(config.checkpoint or config.pretrained))
    recipe = replace(model, backbone=backbone, seed=0).key
    if backbone.is_imported:
        description = "a given checkpoint" if config.checkpoint else "a pretrained classifier as it is"
        return BackboneSummary(recipe=recipe, training=description)
    description = model.training.describe()
    if sweep.augment:
        description += f", augmented {sweep.augment.replace('-', ' ')}"
    if not backbone.pretrained:
        description += " from random weights"
    return BackboneSummary(recipe=recipe, training=description)


def _summarize_imported_model(model: SourceModelSpec) -> ImportedModel:
    metadata = model.backbone.import_checkpoint(model.output_classes, model.preprocessing).metadata
    return ImportedModel(preprocess=model.preprocessing.recipe, mean=list(metadata.mean), std=list(metadata.std))
