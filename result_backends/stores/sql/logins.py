"""Connecting with another program's login, such as Django's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import sqlalchemy as sa

from result_backends.settings import ENGINE_CALLBACK


class Login(NamedTuple):
    #: The keywords for the driver's ``connect``.
    keywords: Mapping[str, Any]
    #: What the session begins with: each statement's text, and its parameters if it has any.
    statements: Sequence[tuple[str, Sequence[str] | None]] = ()


def logging_in(options: Mapping[str, Any], ask: Callable[[], Login]) -> dict[str, Any]:
    """Return these ``driver_options``, set so that each new connection asks for its login."""

    def before(dialect: Any, record: Any, args: Any, keywords: dict[str, Any]) -> None:
        login = record.info["login"] = ask()
        keywords.update(login.keywords)

    def after(driver: Any, record: Any) -> None:
        login = record.info.pop("login")
        with closing(driver.cursor()) as cursor:
            for text, parameters in login.statements:
                cursor.execute(text, parameters)

    def listen(engine: sa.Engine) -> None:
        sa.event.listen(engine, "do_connect", before)
        sa.event.listen(engine, "connect", after)
        if callback := options.get(ENGINE_CALLBACK):
            callback(engine)

    return {**options, ENGINE_CALLBACK: listen}


def without_pool(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return these ``driver_options``, set so that no connection outlives its call."""
    kept = {k: v for k, v in options.items() if not k.startswith(("pool", "max_overflow"))}
    return {**kept, "poolclass": sa.NullPool}
