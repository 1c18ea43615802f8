"""`tta_bench.run_sweep`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tta_bench.storage.output_directory import OutputDirectory
from tta_bench.sweep.config import parse_sweep, read_sweep
from tta_bench.sweep.orchestrator import run_plans
from tta_bench.sweep.plan import build_plan


def run_sweep(
    sweep: str | os.PathLike[str] | Mapping[str, Any],
    data_directory: str | os.PathLike[str] = "data",
    output_directory: str | os.PathLike[str] = "out",
    launcher: str = "local",
    *,
    overrides: str | Sequence[str] = (),
    skip_missing: bool = False,
) -> None:
    """Run or resume a sweep, as `tta-bench sweep` does. `load_scores` then returns its results.

    Args:
        sweep: A sweep file, the name of a shipped sweep, or the keys of a sweep file as a mapping.
        data_directory: The directory that the sweep's data paths are relative to.
        output_directory: The directory for caches, checkpoints and records.
        launcher: `local`, `slurm`, or `inline`, which runs the jobs in this process and raises their exceptions.
        overrides: Assignments as `--set` takes them, such as `train.steps=100`.
        skip_missing: Whether to leave out targets that are not found.

    Raises:
        InputError: The sweep was refused before any training.
        RuntimeError: A job failed in another process. The other jobs' results are stored.
    """
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if isinstance(sweep, Mapping):
        config = parse_sweep(sweep, overrides, "the sweep", "sweep", Path.cwd())
    else:
        config = read_sweep(sweep, overrides)
    output = OutputDirectory(Path(output_directory).expanduser().absolute())
    plan = build_plan(config, Path(data_directory).expanduser(), output, skip_missing)
    if not run_plans([plan], launcher):
        raise RuntimeError(
            f"a job of the sweep {config.name} failed; `tta-bench status {output.root}` shows its log, "
            'and launcher="inline" raises its exception here'
        )
