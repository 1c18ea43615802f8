"""`tta-bench sweep` and `tta-bench paper`."""

import shutil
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
    OverridesOption,
    SweepFileArgument,
)
from tta_bench.core.garbage_collection import pause_collection
from tta_bench.storage.output_directory import OutputDirectory
lazy from tta_bench.cli.console import stop_progress_bars
lazy from tta_bench.collect.report import ReportOptions, render_report
lazy from tta_bench.collect.report.summary import render_summary
lazy from tta_bench.collect.results import SweepResults
lazy from tta_bench.collect.stored_reports import hash_report_inputs, read_or_render
lazy from tta_bench.data.images.decode import raise_pillow_pixel_limit
lazy from tta_bench.paper.reference import FUNOTTA_PAPER
lazy from tta_bench.paper.reproduce import plan_paper_sweeps, reproduce_paper
lazy from tta_bench.sweep.config import read_sweep
lazy from tta_bench.sweep.orchestrator import describe_plan, run_plans
lazy from tta_bench.sweep.plan import build_plan


def run_sweep_command(
    sweep_file: SweepFileArgument,
    data_directory: DataDirectoryOption = Path("data"),
    output_directory: OutputDirectoryOption = Path("out"),
    launcher: LauncherOption = DEFAULT_LAUNCHER,
    dry_run: DryRunOption = False,
    overrides: OverridesOption = None,
    skip_missing: Annotated[bool, Option("--skip-missing", help="Skip targets whose files are missing.")] = False,
    workers: Annotated[int | None, Option(help="Concurrent jobs on the CPU.")] = None,
    workers_per_gpu: Annotated[int | None, Option(help="Concurrent jobs on each GPU.")] = None,
    partition: Annotated[str | None, Option(help="Slurm: the partition.")] = None,
    account: Annotated[str | None, Option(help="Slurm: the account.")] = None,
    gpus: Annotated[int | None, Option(help="Slurm: GPUs for a job that can use one, 0 or 1.")] = None,
    memory_gb: Annotated[float | None, Option(help="Slurm: memory for each job.")] = None,
    minutes: Annotated[int | None, Option(help="Slurm: the time limit of each job.")] = None,
    wait: Annotated[bool, Option(help="Slurm: wait until the jobs end.")] = True,
    details: Annotated[
        bool, Option("--details", help="Print every target's scores and the statistical tests, as `collect` does.")
    ] = False,
    html: Annotated[bool, Option(envvar="TTA_BENCH_HTML", help="Write an HTML report to OUT/reports.")] = True,
) -> None:
    """Run or resume a sweep, print its table, and write its HTML report."""
    option_values = {
        "resources.workers": workers,
        "resources.workers_per_gpu": workers_per_gpu,
        "slurm.partition": partition,
        "slurm.account": account,
        "slurm.gpus": gpus,
        "slurm.memory_gb": memory_gb,
        "slurm.minutes": minutes,
    }
    option_overrides = [f"{key}={value}" for key, value in option_values.items() if value is not None]
    with pause_collection():
        raise_pillow_pixel_limit()
        sweep = read_sweep(sweep_file, [*(overrides or ()), *option_overrides])
        output = OutputDirectory(output_directory.absolute())
        if not dry_run:
            sweep.dataset.download_files(data_directory, output.generated_data_directory)
        plan = build_plan(sweep, data_directory, output, skip_missing)
    if dry_run:
        print("\n".join(describe_plan(plan)))
        return
    succeeded = run_plans([plan], launcher, wait)
    stop_progress_bars()
    if wait or launcher != "slurm":
        with pause_collection():
            _report_results(SweepResults(plan.output_directory, *plan.indexes), details, html)
    if not succeeded:
        raise typer.Exit(EXIT_FAILURE)


def _report_results(results: SweepResults, details: bool, html: bool) -> None:
    output_directory, inputs_hash = results.output_directory, hash_report_inputs(results)

    def render_as(output_format: str) -> str:
        return render_report([results], output_format, ReportOptions(), reference=FUNOTTA_PAPER)

    if details:
        print(render_as("text"), end="", flush=True)
    else:
        path, width = output_directory.get_summary_path(results.index.key), shutil.get_terminal_size().columns
        summary = read_or_render(path, f"{inputs_hash} {width}", lambda: render_summary(results, width, FUNOTTA_PAPER))
        print(f"{summary}Add --details for every target's scores and the statistical tests.", flush=True)
    if html and results.records:
        path = output_directory.get_report_path(results.index.name)
        read_or_render(path, inputs_hash, lambda: render_as("html"))
        print(f"\nReport: {path}")


def run_paper_command(
    data_directory: DataDirectoryOption = Path("data"),
    output_directory: OutputDirectoryOption = Path("out"),
    launcher: LauncherOption = DEFAULT_LAUNCHER,
    dry_run: DryRunOption = False,
    overrides: OverridesOption = None,
    default_only: Annotated[
        list[str] | None, Option(metavar="ALGORITHM", help="Run its default settings, and not its grid. Repeatable.")
    ] = None,
) -> None:
    """Run the FunOTTA paper's experiments, and write its tables and figures to OUT/paper."""
    raise_pillow_pixel_limit()
    output = OutputDirectory(output_directory.absolute())
    plans = plan_paper_sweeps(data_directory, output, overrides or (), default_only or ())
    if dry_run:
        print("\n".join(*describe_plan(plan) for plan in plans))
        return
    succeeded, tables = reproduce_paper(plans, launcher)
    stop_progress_bars()
    print(tables, end="")
    if not succeeded:
        raise typer.Exit(EXIT_FAILURE)
