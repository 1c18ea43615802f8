"""Progress as log records, which the command line draws as bars on a terminal."""

import logging
from collections.abc import Iterable, Iterator, Sized
from typing import NamedTuple, cast

logger = logging.getLogger(__name__)

INFO_RECORDS_PER_STAGE = 4


class ProgressUpdate(NamedTuple):
    """The `progress` attribute of a log record."""

    stage: str
    completed_count: int
    total_count: int


def log_progress(stage: str, completed_count: int, total_count: int) -> None:
    """Log the progress of a stage: at INFO when it completes a quarter of its items, and otherwise at DEBUG.

    Args:
        stage: The name that is displayed.
        completed_count: The number of completed items. Call with 0 at the start, and then after every item.
        total_count: The number of items in the stage.
    """
    previous_quarter, quarter = (
        count * INFO_RECORDS_PER_STAGE // max(total_count, 1) for count in (completed_count - 1, completed_count)
    )
    level = logging.INFO if completed_count > 0 and quarter > previous_quarter else logging.DEBUG
    update = ProgressUpdate(stage, completed_count, total_count)
    logger.log(level, "%s: %d/%d", *update, extra={"progress": update})


def track_progress[Item](items: Iterable[Item], stage: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, and log the progress after each. `total` is required if `items` has no length."""
    total_count = len(cast(Sized, items)) if total is None else total
    log_progress(stage, 0, total_count)
    for completed_count, item in enumerate(items, start=1):
        yield item
        log_progress(stage, completed_count, total_count)
