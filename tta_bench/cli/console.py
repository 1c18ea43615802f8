"""Shows log records on standard error, with progress bars if it is a terminal."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import override

from rich.console import Console
from rich.logging import RichHandler
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from tta_bench.core import progress
from tta_bench.core.logs import PACKAGE_LOGGER, set_log_level

logger = logging.getLogger(__name__)

_MIN_PROGRESS_INTERVAL_SECONDS = 60
_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
_STYLES = {logging.DEBUG: "dim", logging.WARNING: "yellow", logging.ERROR: "red"}


class ConsoleHandler(RichHandler):
    """Prints each record as unwrapped text, so that paths can be copied and searched for."""

    def __init__(self, level: int, allow_progress_bars: bool) -> None:
        console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
        super().__init__(console=console)
        self._minimum_level = level
        self.has_progress_bars = allow_progress_bars and console.is_interactive and level <= logging.INFO
        self._bars: Progress | None = None
        self._task_ids: dict[str, TaskID] = {}
        self._last_print_time = time.monotonic()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        update = getattr(record, "progress", None)
        if self.has_progress_bars and update:
            self._update_bar(update)
        elif record.levelno >= self._minimum_level and (update is None or self._is_progress_line_due(update)):
            self._last_print_time = time.monotonic()
            self.console.print(
                _PREFIXES.get(record.levelno, "") + self.format(record), style=_STYLES.get(record.levelno)
            )

    def _is_progress_line_due(self, update: progress.ProgressUpdate) -> bool:
        """Without bars, a stage gets a line when it ends, and before that only after a long silence."""
        is_silent = time.monotonic() - self._last_print_time >= _MIN_PROGRESS_INTERVAL_SECONDS
        return update.completed_count == update.total_count or is_silent or self._minimum_level <= logging.DEBUG

    def _update_bar(self, update: progress.ProgressUpdate) -> None:
        if self._bars is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
            self._bars = Progress(
                *columns,
                TimeElapsedColumn(),
                console=self.console,
                refresh_per_second=2,
                redirect_stdout=sys.stdout.isatty(),  # a redirected table must reach its file
            )
            self._bars.start()
        if update.stage not in self._task_ids:
            self._task_ids[update.stage] = self._bars.add_task(update.stage)
        self._bars.update(self._task_ids[update.stage], completed=update.completed_count, total=update.total_count)
        if self._bars.finished:
            self.stop_progress_bars()

    def stop_progress_bars(self) -> None:
        if self._bars is not None:
            self._bars.stop()
        self._bars, self._task_ids = None, {}


def stop_progress_bars() -> None:
    """End the live display, which stays open while a failed stage is incomplete, before a result is printed."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, ConsoleHandler):
            handler.stop_progress_bars()


@contextmanager
def log_to_console(level: int, allow_progress_bars: bool = True) -> Iterator[None]:
    """Show the package's log records from `level` upwards, and other libraries' warnings, within the context."""
    handler = ConsoleHandler(level, allow_progress_bars)
    logging.getLogger().addHandler(handler)
    log_once = cache(logger.warning)
    try:
        with (
            warnings.catch_warnings(),
            set_log_level(PACKAGE_LOGGER, level),
            set_log_level(progress.logger, logging.DEBUG if handler.has_progress_bars else level),
        ):
            warnings.showwarning = lambda message, *_: log_once("%s", str(message))
            yield
    finally:
        handler.stop_progress_bars()
        logging.getLogger().removeHandler(handler)
