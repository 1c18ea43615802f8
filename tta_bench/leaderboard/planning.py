"""Plans a study as one sweep for each task and backbone, because not every algorithm applies to every backbone."""

import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.trainable import has_batch_norm
from tta_bench.core.errors import InputError, format_unknown_name
from tta_bench.core.plugins import load_plugins
from tta_bench.data.readers.file_index import MissingSiteError
from tta_bench.leaderboard.tasks import RANKING, STUDIES, TASKS, Study, Task
from tta_bench.models.backbone_spec import resolve_backbone
from tta_bench.models.backbones import build_network
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import BackboneConfig, SweepConfig, read_sweep
from tta_bench.sweep.plan import SweepPlan, build_plan
from tta_bench.sweep.search_config import AlgorithmConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LeaderboardRequest:
    """The options of `tta-bench leaderboard` that decide what runs.

    Attributes:
        studies: The studies to run.
        tasks: The tasks to run them on.
        overrides: Assignments such as `seeds=[0]`. `pacs:seeds=[0]` applies to one task or study only.
        excluded_algorithms: Registered names that are not run.
        plugins: Python files or modules. A relative path starts from the working directory.
    """

    studies: Sequence[Study] = (RANKING,)
    tasks: Sequence[Task] = tuple(TASKS.values())
    overrides: Sequence[str] = ()
    excluded_algorithms: Sequence[str] = ()
    plugins: Sequence[str] = ()


def plan_leaderboard(
    request: LeaderboardRequest, data_directory: Path, output_directory: OutputDirectory
) -> list[SweepPlan]:
    """Return the plans of every task whose source and at least one target are in `data_directory`.

    Raises:
        InputError: No task has data, or an option or a dataset is invalid.
    """
    batch_norm_flags: dict[str, bool] = {}

    def uses_batch_norm(sweep: SweepConfig, backbone: BackboneConfig) -> bool:
        if backbone.name not in batch_norm_flags:
            spec = resolve_backbone(backbone, data_directory, sweep.seeds[0], 2, sweep.image_size)
            network = build_network(spec.name, 2, sweep.image_size, False, spec.arguments)
            batch_norm_flags[backbone.name] = has_batch_norm(network.module)
        return batch_norm_flags[backbone.name]

    plans = []
    for task in request.tasks:
        studies = [study for study in request.studies if task.is_medical or study is RANKING]
        sweeps = [*_expand_study(request, study, task, uses_batch_norm) for study in studies]
        arguments = ["--data", str(data_directory), *(f"--set={override}" for override in task.overrides)]
        hint = f"This command says where to get it: tta-bench check {RANKING.sweep_name} {shlex.join(arguments)}"
        try:
            task_plans = [build_plan(sweep, data_directory, output_directory, task.is_medical) for sweep in sweeps]
        except MissingSiteError as error:
            logger.warning("Leaving out the task %s: %s. %s", task.name, error, hint)
            continue
        if task_plans and (absent_sites := task_plans[0].indexes[0].absent):
            logger.warning("The task %s runs without %s. %s", task.name, ", ".join(absent_sites), hint)
        plans += task_plans
    if not plans:
        task_names = ", ".join(task.name for task in request.tasks)
        raise InputError(f"nothing to run: {data_directory} has no data for these studies and the tasks {task_names}")
    return plans


def _select_overrides(overrides: Sequence[str], study: Study, task: Task) -> list[str]:
    """Return the assignments for every sweep, then those for `study` or `task`, which therefore take precedence."""
    general, specific = [], []
    for override in overrides:
        scope, separator, _ = override.partition("=")[0].partition(":")
        if not separator:
            general.append(override)
        elif scope not in TASKS | STUDIES:
            raise InputError(f"--set {override}: {format_unknown_name('task or study', scope, [*TASKS, *STUDIES])}")
        elif scope in {study.name, task.name}:
            specific.append(override.partition(":")[2])
    return general + specific


def _read_study_sweep(request: LeaderboardRequest, study: Study, task: Task) -> SweepConfig:
    """Return the study's sweep on `task`, with all its backbones and algorithms, and load its plugins."""
    overrides = _select_overrides(request.overrides, study, task)
    keys = [override.partition("=")[0].strip() for override in overrides]
    for key, override in zip(keys, overrides, strict=True):
        if key in {"name", "dataset", "dataset.name", "dataset.scheme", "plugins"}:
            option = "--plugin" if key == "plugins" else "--task"
            raise InputError(f"--set {override}: the leaderboard sets {key} itself; see {option}")
    sweep = read_sweep(study.sweep_path, [*task.overrides, *overrides])
    plugins = [str(Path(name).resolve()) if name.endswith(".py") else name for name in request.plugins]
    load_plugins(plugins)
    configs = list(sweep.algorithms)
    if study is RANKING and "algorithms" not in keys:
        configs = [AlgorithmConfig(name=name) for name in dict.fromkeys(["source", *algorithms])]
    excluded_algorithms = [algorithms[name] for name in request.excluded_algorithms]
    configs = [config for config in configs if algorithms[config.name] not in excluded_algorithms]
    # A bare name or label of the protocol's backbones keeps that backbone's training.
    protocol_backbones = {
        name: backbone
        for backbone in read_sweep(RANKING.sweep_path).backbones
        for name in (backbone.name, backbone.label)
    }
    backbones = [
        protocol_backbones.get(backbone.name, backbone) if backbone.model_fields_set == {"name"} else backbone
        for backbone in sweep.backbones
    ]
    labels = [backbone.row_label for backbone in backbones]
    if len(set(labels)) < len(labels):
        raise InputError(f"backbones has the labels {', '.join(labels)}; give each a `label` of its own")
    return sweep.model_copy(update={"plugins": plugins, "algorithms": configs, "backbones": backbones})


def _expand_study(
    request: LeaderboardRequest,
    study: Study,
    task: Task,
    uses_batch_norm: Callable[[SweepConfig, BackboneConfig], bool],
) -> Iterator[SweepConfig]:
    """Yield a sweep for each backbone and batch size. Only the first batch size runs on more than the first stream."""
    sweep = _read_study_sweep(request, study, task)
    for backbone, batch_size in product(sweep.backbones, sweep.batch_sizes):
        configs = [
            config
            for config in sweep.algorithms
            if not algorithms[config.name].needs_batch_norm or uses_batch_norm(sweep, backbone)
        ]
        if not configs:
            raise InputError(f"no selected algorithm applies to the backbone {backbone.row_label}")
        is_first_size = batch_size == sweep.batch_sizes[0]
        name = study.get_sweep_prefix(task) + backbone.row_label + ("" if is_first_size else f"-batch-{batch_size}")
        streams = sweep.streams if is_first_size else sweep.streams[:1]
        values = {"backbones": [backbone], "algorithms": configs, "batch_sizes": [batch_size], "streams": streams}
        yield sweep.model_copy(update={"name": name, **values})
