"""Connections to an app's broker that give up in time, unlike the app's own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from result_backends._engine.describing import describe
from result_backends._runtime import clock
from result_backends.events import logger

#: Seconds for which a broker that is down may hold up a call.
PATIENCE = 4
#: Each driver's transport options that end the wait for a broker that has gone silent.
_TIMEOUTS = {
    "redis": ("socket_timeout", "socket_connect_timeout"),
    "amqp": ("read_timeout", "write_timeout"),
}
#: Seconds before the same failure of the broker is logged again.
_REPEAT_AFTER = 60.0
_logged_at: dict[str, float] = {}


def driver_of(connection: Any) -> str:
    """Return the kind of a connection's broker, such as "redis" or "amqp"."""
    return str(connection.get_transport_cls().driver_type)


def new_connection(app: Any, **more: Any) -> Any:
    """Return a connection that has yet to be opened. ``more`` are transport options."""
    usual = app.connection_for_write()
    driver = driver_of(usual)
    # Each of several URLs gets one try.
    options = {"max_retries": max(0, len(usual.alt) - 1), "interval_start": 0, "interval_step": 0}
    options |= dict.fromkeys(_TIMEOUTS.get(driver, ()), PATIENCE)
    if driver == "amqp":
        options["confirm_publish"] = True  # or a silent broker would seem to take every message
    return app.connection_for_write(connect_timeout=PATIENCE, transport_options=options | more)


def close(connection: Any, has_failed: bool) -> None:
    with suppress(Exception):  # each call has had its own answer
        if has_failed:
            connection.collect()  # a polite close would wait for the broker again
        connection.release()


@contextmanager
def connected(app: Any) -> Iterator[Any]:
    """Give a block a connection of its own."""
    connection, has_failed = new_connection(app), True
    try:
        yield connection
        has_failed = False
    finally:
        close(connection, has_failed)


def cause_of(app: Any, error: Exception) -> str:
    """Return a broker's error as one line without its password."""
    password = app.connection_for_write().password
    return describe(error, [password] if password else []) if str(error) else "no answer"


def warn(app: Any, what: str, error: Exception) -> None:
    """Log that the broker has kept a worker from doing something, but not again for a while."""
    if clock.monotonic() > _logged_at.get(what, -_REPEAT_AFTER) + _REPEAT_AFTER:
        _logged_at[what] = clock.monotonic()
        logger.warning("could not %s: %s", what, cause_of(app, error))
