"""Writes output directories with generated predictions, so that the collector is tested without training."""

from itertools import product

import numpy as np
from scipy.special import softmax

from tta_bench.collect.results import load_results
from tta_bench.core.hashing import derive_seed, hash_json
from tta_bench.metrics import compute_metric
from tta_bench.records import RECORDED_METRICS, Predictions, Provenance, Record, RunResult, write_record
from tta_bench.storage.documents import write_document
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.storage.site_files import SiteFile, write_site_file
from tta_bench.storage.sweep_index import AlgorithmGrid, IndexEntry, SiteSummary, SweepIndex


def make_grid(algorithm, settings=({},), label=None, **fields):
    fields = {"title": label or algorithm, "version": "1", "default": 0, "searched": len(settings)} | fields
    return AlgorithmGrid(label=label or algorithm, algorithm=algorithm, settings=list(settings), **fields)


def make_site(name, class_counts=(8, 7, 6), **fields):
    key = hash_json(name, class_counts)
    fields = {"whole_size": sum(class_counts), "patients_known": False} | fields
    return SiteSummary(name=name, key=key, content=key, class_counts=list(class_counts), **fields)


GRIDS = (
    make_grid("source"),
    make_grid("tent", [{"lr": lr} for lr in (0.1, 0.01, 0.001)], default=1),
    make_grid("t3a"),
)
SOURCE = (make_site("Home"),)
TARGETS = (make_site("A"), make_site("B"), make_site("C"))


def make_site_file(site):
    """Return a site whose image i has the path `<site>/<i>.png`, and the sex F if i is even."""
    labels = np.repeat(np.arange(len(site.class_counts)), site.class_counts)
    names = [f"{site.base_site or site.name}/{index}.png" for index in range(len(labels))]
    metadata = {"sex": np.resize(["F", "M"], len(labels))}
    return SiteFile(np.array([hash_json(name) for name in names], dtype="S24"), labels, np.array(names), metadata)


def make_probabilities(labels, class_count, *seed_parts):
    noise = np.random.default_rng(derive_seed(*seed_parts)).normal(size=(len(labels), class_count))
    return softmax(noise + np.eye(class_count)[labels], axis=1).astype(np.float32)


def write_fake_sweep(
    directory,
    grids=GRIDS,
    targets=TARGETS,
    source=SOURCE,
    seeds=(0, 1),
    backbone=("tiny", "tiny"),
    edit=lambda record, predictions: None,
    **index_fields,
):
    """Write one index with its records and site files.

    Args:
        backbone: Its label and its registered name.
        edit: Called with each record and its predictions before they are written, to change them in place.
        index_fields: Overrides of the `SweepIndex`.
    """
    output_directory, entries = OutputDirectory(directory), []
    index_fields = {
        "name": "fake",
        "planned_at": 0,
        "dataset": "sites",
        "origin": "",
        "protocol": "default",
        "synthetic": False,
        "graded": True,
        "classes": list(map(str, range(len(targets[0].class_counts)))),
        "absent": [],
        "streams": ["shuffled"],
        "image_size": 32,
        "training": "none",
        "one_model": [],
        "overlap_dropped": False,
        "jobs": [],
    } | index_fields
    index = SweepIndex(
        source=source, targets=targets, backbones=backbone[:1], seeds=seeds, methods=grids, entries=[], **index_fields
    )
    validation = make_site("source validation", source[0].class_counts)
    for site in (*source, *targets):
        write_site_file(output_directory, site.key, make_site_file(site))
    for grid, site, seed in product(grids, (*targets, validation), seeds):
        if site is validation and grid.searched == 1:
            continue
        record, predictions = _make_record(index, grid, site, seed, backbone[1])
        edit(record, predictions)
        write_record(output_directory.get_record_path(record.key), record, predictions)
        role = "validation" if site is validation else "target"
        names = {"backbone": backbone[0], "stream": "shuffled", "method": grid.label, "target": site.name}
        entries.append(IndexEntry(key=record.key, job=record.key, role=role, seed=seed, **names))
    index_path = output_directory.sweeps_directory / f"{index.key}.json"
    write_document(index_path, index.model_copy(update={"entries": entries}))
    return directory


def _make_record(index, grid, site, seed, backbone):
    site_file, class_count = make_site_file(site), len(index.classes)
    order = np.random.default_rng(seed).permutation(len(site_file.labels))
    labels, model = site_file.labels[order], (index.dataset, index.source_name, site.name, seed)
    unadapted = make_probabilities(labels, class_count, *model)
    probabilities = np.array(
        [
            unadapted
            if grid.algorithm == "source"
            else make_probabilities(labels, class_count, *model, grid.label, each)
            for each in grid.settings
        ]
    )
    predictions = Predictions(
        probabilities, unadapted, labels, site_file.file_hashes[order], order.copy(), np.zeros_like(order), order
    )
    runs = [
        RunResult(settings=settings, metrics=_compute_recorded_metrics(scores, labels), seconds=1)
        for settings, scores in zip(grid.settings, probabilities, strict=True)
    ]
    provenance = Provenance(
        **dict.fromkeys(["algorithm_version", "checkpoint", "trained_hash", "weights_tag", "weights_hash"], ""),
        versions={},
        device="cpu",
        precision="float32",
        threads=1,
    )
    record = Record(
        key=hash_json(index.name, *model, grid.label),
        dataset=index.dataset,
        protocol=index.protocol,
        synthetic=False,
        source=[each.name for each in index.source],
        backbone=backbone,
        seed=seed,
        target=site.name,
        stream="shuffled",
        algorithm=grid.algorithm,
        classes=index.classes,
        class_counts=site.class_counts,
        unadapted=_compute_recorded_metrics(unadapted, labels),
        runs=runs,
        provenance=provenance,
    )
    return record, predictions


def _compute_recorded_metrics(probabilities, labels):
    return {name: compute_metric(name, probabilities, labels) for name in RECORDED_METRICS}


def write_scheme(directory, scheme, sites=TARGETS, **options):
    """Write an index for each fold of `leave-one-domain-out` or `all-pairs`."""
    for site in sites:
        others = [other for other in sites if other is not site]
        source, targets = ([site], others) if scheme == "all-pairs" else (others, [site])
        write_fake_sweep(directory, source=source, targets=targets, scheme=scheme, **options)
    return directory


def load_sweep(directory):
    (results,) = load_results(OutputDirectory(directory))
    return results
