"""Exit codes, and errors as one line."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import click

from result_backends.cli.output import note
from result_backends.errors import BackendError, ConfigurationError, SchemaError, WaitTimeout


class Exit(enum.IntEnum):
    STORE_FAILED = 1
    USAGE = 2
    UNKNOWN_TASK = 3
    TASK_FAILED = 4
    TIMED_OUT = 5
    DEGRADED = 6
    INTERRUPTED = 130


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc]

    def show(self, file: IO[Any] | None = None) -> None:
        # A message may quote an argument, and that may be a URL in the wrong place.
        note("Error: " + re.sub(r"(://[^\s:/@]*:)((?!://)\S)*@", r"\1***@", self.message))


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except click.UsageError as exc:
        message = " ".join(exc.format_message().split())
        if "://" in message:  # it may not parse, so no part of it is safe to show
            message = "a URL is in the wrong place."
        command = exc.ctx.command_path if exc.ctx else "result-backends"
        raise Failure(f"{message} See '{command} --help'.", Exit.USAGE) from None
    except ConfigurationError as exc:
        # If a server's answer caused it, such as a missing table, it is not a usage error.
        is_the_stores = exc.__cause__ or isinstance(exc, SchemaError)
        raise Failure(str(exc), Exit.STORE_FAILED if is_the_stores else Exit.USAGE) from None
    except WaitTimeout as exc:
        raise Failure(str(exc), Exit.TIMED_OUT) from None
    except BackendError as exc:
        raise Failure(str(exc), Exit.STORE_FAILED) from None
    except KeyboardInterrupt:
        raise Failure("interrupted", Exit.INTERRUPTED) from None
    except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
        raise
    except Exception as exc:
        raise Failure(f"{type(exc).__name__}: {exc}", Exit.STORE_FAILED) from None
