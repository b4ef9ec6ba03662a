"""Waiting until replicas have a change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from redis.exceptions import AskError, NoPermissionError, RedisError, ResponseError

from result_backends._runtime import deadline
from result_backends.stores.redis.connections import Command
from result_backends.stores.redis.scripts import TOUCH


class NotReplicated(RedisError):
    """Fewer replicas than ``wait_for_replicas`` confirmed a write in time."""


class Replicas:
    def __init__(self, wanted: int) -> None:
        self._wanted = wanted

    def commands(self, keys: Sequence[bytes]) -> list[Command]:
        """What follows changes to these keys, on the same connection."""
        touches = [(b"EVAL", TOUCH.source, 1, key) for key in keys]
        # Half, so that the server's answer comes before our own timeout. 0 would mean for ever.
        return [*touches, (b"WAIT", self._wanted, max(1, int(deadline.left() * 500)))]

    def confirm(self, changes: Sequence[Any], replies: Sequence[Any]) -> None:
        """Judge the replies to ``commands``, given those to the changes before them."""
        if all(isinstance(reply, ResponseError) for reply in changes):
            return
        for reply in replies:
            if isinstance(reply, NoPermissionError):
                raise RedisError(f"wrote, but may not wait for replicas: {reply}")
            # A redirected change is confirmed where it lands. Any other error means that the
            # server has stepped down since the change.
            if isinstance(reply, ResponseError) and not isinstance(reply, AskError):
                raise NotReplicated(f"no replica confirmed the write: {reply}")
        if (count := replies[-1]) < self._wanted:
            raise NotReplicated(f"{count} of {self._wanted} replicas have the write")
