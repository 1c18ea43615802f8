"""Option and argument types that the commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tta_bench.sweep.launchers import LAUNCHER_NAMES

LauncherName = StrEnum("LauncherName", LAUNCHER_NAMES)  # type: ignore[misc]
DEFAULT_LAUNCHER = LauncherName("local")

SweepFileArgument = Annotated[str, Argument(metavar="FILE", help="A sweep file, or the name of a shipped sweep.")]
OutputDirectoryArgument = Annotated[Path, Argument(metavar="OUT", help="A sweep's output directory.")]
DataDirectoryOption = Annotated[Path, Option("--data", help="The directory of the datasets.", file_okay=False)]
OutputDirectoryOption = Annotated[
    Path, Option("--out", help="The directory for caches, checkpoints and records.", file_okay=False)
]
OverridesOption = Annotated[
    list[str] | None, Option("--set", help="Override a key, as in train.steps=100. Repeatable.")
]
LauncherOption = Annotated[
    LauncherName, Option(help="Where the jobs run: in worker processes, in this process (for debugging), or on Slurm.")
]
DryRunOption = Annotated[bool, Option("--dry-run", help="List the jobs and count the runs.")]
PluginsOption = Annotated[
    list[str] | None, Option("--plugin", help="A Python file or module to load first. Repeatable.")
]
VerboseOption = Annotated[bool, Option("--verbose", "-v", help="Also log each job and debugging details.")]
QuietOption = Annotated[bool, Option("--quiet", "-q", help="Log only warnings and errors.")]
