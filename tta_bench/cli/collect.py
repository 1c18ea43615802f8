"""`tta-bench collect`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from tta_bench.cli.options import OutputDirectoryArgument
from tta_bench.core.garbage_collection import pause_collection
from tta_bench.storage.output_directory import OutputDirectory
lazy from tta_bench.collect.report import ReportOptions, render_report
lazy from tta_bench.collect.results import load_results
lazy from tta_bench.data.images.decode import raise_pillow_pixel_limit
lazy from tta_bench.paper.reference import FUNOTTA_PAPER

OutputFormat = StrEnum("OutputFormat", ["text", "markdown", "latex", "latex-tabular", "csv", "json", "html"])
ReportName = StrEnum("ReportName", ["scores", "cost", "classes", "ranks", "recalibration"])
AveragedAxis = StrEnum("AveragedAxis", ["corruptions", "severities"])
Criterion = StrEnum("Criterion", ["auc", "f1", "each"])


def run_collect_command(
    output_directory: OutputDirectoryArgument = Path("out"),
    selection: Annotated[
        list[str] | None,
        Option(metavar="RULE", help="default, source-val, leave-one-out, oracle or all. Repeatable."),
    ] = None,
    output_format: Annotated[OutputFormat, Option("--format")] = OutputFormat.text,
    report: Annotated[
        ReportName,
        Option(help="Scores; passes, memory and time; per-class results; ranks across datasets; or recalibration."),
    ] = ReportName.scores,
    criterion: Annotated[Criterion, Option(help="What a rule maximises; `each` metric may choose.")] = Criterion.auc,
    metric: Annotated[list[str] | None, Option(help="In place of auc and f1, or `all`. Repeatable.")] = None,
    bootstrap: Annotated[int, Option(min=0, max=100_000, help="Resamples for 95% intervals, such as 1000.")] = 0,
    sweep: Annotated[list[str] | None, Option(help="Only the sweep of this name. Repeatable.")] = None,
    algorithm: Annotated[list[str] | None, Option(help="Only these rows, in this order. Repeatable.")] = None,
    target: Annotated[list[str] | None, Option(help="Only these targets, in this order. Repeatable.")] = None,
    baseline: Annotated[
        str | None, Option(metavar="NAME", help="The row to test against. With two classes, adds DeLong's test.")
    ] = None,
    group_by: Annotated[
        str | None, Option(metavar="COLUMN", help="Score each value of this metadata column separately.")
    ] = None,
    average_over: Annotated[AveragedAxis | None, Option(help="Merge the columns of corrupted targets.")] = None,
    published: Annotated[bool, Option("--published", help="Print the paper's scores beside these.")] = False,
    figures: Annotated[Path | None, Option(help="Write figures to this directory, as PDF and PNG.")] = None,
    show_images: Annotated[bool, Option("--show-images", help="Let figures show patients' images.")] = False,
) -> None:
    """Print the tables of an output directory."""
    if show_images:
        raise_pillow_pixel_limit()
    options = ReportOptions(
        rules=selection or (),
        criterion=criterion,
        metrics=metric or (),
        resample_count=bootstrap,
        published=published,
        show_images=show_images,
        algorithms=algorithm or (),
        targets=target or (),
        baseline=baseline,
        group_by=group_by,
        average_over=average_over,
        report=report,
    )
    with pause_collection():
        sweeps = load_results(OutputDirectory(output_directory), sweep or ())
    print(render_report(sweeps, output_format, options, figures, FUNOTTA_PAPER), end="")
