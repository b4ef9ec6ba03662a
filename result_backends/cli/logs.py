"""Showing the log's warnings while a command runs."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from result_backends.cli import output
from result_backends.events import logger

#: The modules that log retries. A command that gives up names the cause in its own error.
_RETRYING = ("outage", "policy")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.module not in _RETRYING:
            output.note(f"Warning: {record.getMessage()}")


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Show the library's warnings and no driver's, unless an application has set up logging."""
    with ExitStack() as stack:
        if not logger.hasHandlers():
            logger.addHandler(ours := _Warnings(logging.WARNING))
            stack.callback(logger.removeHandler, ours)
        # Python prints any record that finds no handler.
        logging.root.addHandler(silence := logging.NullHandler())
        stack.callback(logging.root.removeHandler, silence)
        yield
