"""Builds the Typer application, and adds logging and exit statuses to every command."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import typer

from tta_bench.cli.options import QuietOption, VerboseOption
from tta_bench.core.errors import InputError
lazy from tta_bench.cli.console import log_to_console

EXIT_FAILURE, EXIT_INVALID_INPUT, EXIT_INTERRUPTED = 1, 2, 130

type Command = Callable[..., None]


def create_app(commands: Mapping[str, Command], description: str | None = None) -> typer.Typer:
    """Return an application with `commands` by name. With a single command, it takes no command name."""
    app = typer.Typer(
        help=description,
        no_args_is_help=len(commands) > 1,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, command in commands.items():
        app.command(name)(_wrap_command(command))
    return app


def _wrap_command(command: Command) -> Command:
    """Add `--verbose` and `--quiet` to `command`, and convert its expected errors to a message and an exit status."""

    def run_command(*, verbose: VerboseOption = False, quiet: QuietOption = False, **arguments: Any) -> None:
        _set_openmp_spin_count()
        try:
            if verbose and quiet:
                raise InputError("--verbose and --quiet are mutually exclusive")
            level = logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO
            # A live progress bar would overwrite the prompt of a debugger in an inline job.
            with log_to_console(level, allow_progress_bars=arguments.get("launcher") != "inline"):
                command(**arguments)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            raise typer.Exit(EXIT_INVALID_INPUT if isinstance(error, InputError) else EXIT_FAILURE) from None
        except KeyboardInterrupt:
            print("Interrupted. Completed work is saved; run the same command to resume.", file=sys.stderr)
            raise typer.Exit(EXIT_INTERRUPTED) from None

    # Typer reads a command's options from its signature and annotations.
    logging_parameters = [inspect.signature(run_command).parameters[name] for name in ("verbose", "quiet")]
    parameters = [*inspect.signature(command).parameters.values(), *logging_parameters]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__doc__ = command.__doc__
    return run_command


def _set_openmp_spin_count() -> None:
    """Shorten OpenMP's spin wait, which by default starves sibling threads when another program uses their cores.

    OpenMP reads the variable when torch is imported. Workers and Slurm tasks inherit it.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
