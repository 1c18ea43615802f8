"""Plans and runs those of the FunOTTA paper's sweeps that a data directory allows."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tta_bench.collect.options import parse_names
from tta_bench.collect.results import SweepResults
from tta_bench.core.errors import InputError
from tta_bench.data.readers.file_index import MissingSiteError
from tta_bench.paper.export import export_paper_results
from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import SweepConfig, read_sweep
from tta_bench.sweep.orchestrator import run_plans
from tta_bench.sweep.plan import SweepPlan, build_plan

logger = logging.getLogger(__name__)

PAPER_SWEEP_NAMES = (
    *(f"table-{number}" for number in range(3, 8)),
    *(f"figure-{number}-{disease}" for number in (3, 4, 5) for disease in ("dr", "glaucoma")),
)


def _remove_built_in_grids(sweep: SweepConfig, algorithm_names: Sequence[str]) -> SweepConfig:
    configs = [
        config.model_copy(update={"grid": {}})
        if config.name in algorithm_names and config.grid is None and not config.trials
        else config
        for config in sweep.algorithms
    ]
    return sweep.model_copy(update={"algorithms": configs})


def plan_paper_sweeps(
    data_directory: Path, output_directory: OutputDirectory, overrides: Sequence[str], default_only: Sequence[str] = ()
) -> list[SweepPlan]:
    """Return a plan for each sweep whose source and at least one target are in `data_directory`.

    Args:
        data_directory: The directory of the datasets.
        output_directory: The directory of the caches, checkpoints and records.
        overrides: Assignments such as `train.steps=100`, for every sweep.
        default_only: The algorithms whose built-in grid is not searched. A grid that a sweep file lists still is.
    """
    sweeps = {name: read_sweep(name, overrides) for name in PAPER_SWEEP_NAMES}
    known_names = dict.fromkeys(config.name for sweep in sweeps.values() for config in sweep.algorithms)
    unsearched_names = parse_names("--default-only", default_only, known_names)
    plans = []
    for name, sweep in sweeps.items():
        sweep = _remove_built_in_grids(sweep, unsearched_names)
        if read_sweep(name).upper_bound is None:  # `--set upper_bound.seeds=[0]` must not add the row to an ablation
            sweep = sweep.model_copy(update={"upper_bound": None})
        try:
            plans.append(build_plan(sweep, data_directory, output_directory, skip_missing=True))
        except MissingSiteError as error:
            logger.info("Leaving out %s: %s", name, error)
    if not plans:
        raise InputError(
            f"{data_directory} has none of the paper's datasets; see: tta-bench check table-3 --data {data_directory}"
        )
    return plans


def reproduce_paper(plans: Sequence[SweepPlan], launcher: str) -> tuple[bool, str]:
    """Run `plans`, and write the tables and figures to `paper/` in their output directory.

    Returns:
        Whether every job succeeded, and the main tables as text.
    """
    succeeded = run_plans(plans, launcher)
    sweeps = {plan.sweep.name: SweepResults(plan.output_directory, *plan.indexes) for plan in plans}
    directory = plans[0].output_directory.root / "paper"
    tables = export_paper_results(sweeps, directory)
    logger.info("Tables and figures are in %s.", directory)
    return succeeded, tables
