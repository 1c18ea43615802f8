"""Temporary changes to the logging configuration."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO, override

PACKAGE_LOGGER = logging.getLogger("tta_bench")


@contextmanager
def set_log_level(logger: logging.Logger, level: int) -> Iterator[None]:
    """Set the level of `logger` within the context."""
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


class _ForwardingHandler(logging.Handler):
    def __init__(self, handlers: list[logging.Handler], level: int) -> None:
        super().__init__(level)
        self._handlers = handlers

    @override
    def emit(self, record: logging.LogRecord) -> None:
        for handler in self._handlers:
            if record.levelno >= handler.level:
                handler.handle(record)


@contextmanager
def capture_log_records(stream: TextIO) -> Iterator[None]:
    """Write every logger's records from INFO upwards to `stream` within the context.

    The root logger's previous handlers receive only warnings and errors, unless the package logs at DEBUG.
    """
    root_logger = logging.getLogger()
    is_verbose = PACKAGE_LOGGER.isEnabledFor(logging.DEBUG)
    stream_handler = logging.StreamHandler(stream)
    stream_handler.setLevel(logging.INFO)
    stream_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    previous_handlers = root_logger.handlers
    forwarding_handler = _ForwardingHandler(previous_handlers, logging.DEBUG if is_verbose else logging.WARNING)
    root_logger.handlers = [stream_handler, forwarding_handler]
    try:
        with (
            set_log_level(root_logger, logging.INFO),
            set_log_level(PACKAGE_LOGGER, logging.DEBUG if is_verbose else logging.INFO),
        ):
            yield
    finally:
        root_logger.handlers = previous_handlers
