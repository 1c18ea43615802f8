"""`tta-bench leaderboard`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tta_bench.cli.application import EXIT_FAILURE
from tta_bench.cli.options import (
    DEFAULT_LAUNCHER,
    DataDirectoryOption,
    DryRunOption,
    LauncherOption,
    OutputDirectoryOption,
    PluginsOption,
)
from tta_bench.core.errors import InputError
from tta_bench.core.garbage_collection import pause_collection
from tta_bench.leaderboard.tasks import RANKING, STUDIES, TASKS
from tta_bench.storage.output_directory import OutputDirectory
lazy from tta_bench.cli.console import stop_progress_bars
lazy from tta_bench.collect.options import parse_names
lazy from tta_bench.data.images.decode import raise_pillow_pixel_limit
lazy from tta_bench.leaderboard.export import export_leaderboard
lazy from tta_bench.leaderboard.planning import LeaderboardRequest, plan_leaderboard
lazy from tta_bench.sweep.orchestrator import describe_plan, run_plans


def run_leaderboard_command(
    data_directory: DataDirectoryOption = Path("data"),
    output_directory: OutputDirectoryOption = Path("out"),
    task: Annotated[list[str] | None, Option(help=f"Only these tasks: {', '.join(TASKS)}. Repeatable.")] = None,
    study: Annotated[
        list[str] | None, Option(help="What to run: ranking (the default) or streams. Repeatable.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", help="Override a key, as in seeds=[0], or for one task or study, as in pacs:seeds=[0]."),
    ] = None,
    exclude: Annotated[list[str] | None, Option(metavar="ALGORITHM", help="Do not run it. Repeatable.")] = None,
    plugins: PluginsOption = None,
    launcher: LauncherOption = DEFAULT_LAUNCHER,
    dry_run: DryRunOption = False,
    report_only: Annotated[bool, Option("--report-only", help="Run nothing, and report the records in OUT.")] = False,
    report_seed: Annotated[list[int] | None, Option(min=0, help="Report only this seed. Repeatable.")] = None,
) -> None:
    """Run every method on the medical tasks and PACS, and write the ranking to OUT/leaderboard."""
    task_names = parse_names("task", task or list(TASKS), TASKS)
    tasks = [TASKS[name] for name in TASKS if name in task_names]
    output, succeeded = OutputDirectory(output_directory.absolute()), True
    if report_only and (study or overrides or exclude or plugins or dry_run):
        raise InputError("--report-only runs nothing, so it takes no --study, --set, --exclude, --plugin or --dry-run")
    if not report_only:
        raise_pillow_pixel_limit()
        studies = [STUDIES[name] for name in parse_names("study", study or [RANKING.name], STUDIES)]
        excluded_names = [name.strip() for names in exclude or () for name in names.split(",")]
        request = LeaderboardRequest(studies, tasks, overrides or (), excluded_names, plugins or ())
        with pause_collection():
            plans = plan_leaderboard(request, data_directory, output)
        if dry_run:
            print("\n".join(*describe_plan(plan) for plan in plans))
            return
        succeeded = run_plans(plans, launcher)
        stop_progress_bars()
    try:
        print(export_leaderboard(output, tasks, sorted(set(report_seed or ()))), end="")
    except InputError:
        if succeeded:  # otherwise the failed jobs, which have been logged, are the cause
            raise
    if not succeeded:
        raise typer.Exit(EXIT_FAILURE)
