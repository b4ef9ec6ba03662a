"""Sending changes, and waiting until replicas have them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from redis import exceptions
from redis.exceptions import (
    AskError,
    NoPermissionError,
    OutOfMemoryError,
    RedisError,
    ResponseError,
)

from result_backends._runtime import deadline
from result_backends.stores.redis.connections import Command, Node, exchange_on
from result_backends.stores.redis.replication import INFO, NotReplicated, Replication
from result_backends.stores.redis.scripts import TOUCH

_DENIED_IN_SCRIPT = re.compile("The user executing the script|ACL failure in script")


class Send(NamedTuple):
    """Makes round trips, always on the same connection, since WAIT goes by the connection."""

    connection: Any
    exchange: Callable[[Any, Sequence[Command]], list[Any]]

    def __call__(self, commands: Sequence[Command]) -> list[Any]:
        return self.exchange(self.connection, commands)

    def longest_wait(self) -> float:
        """Return the seconds that WAIT may take, so that its reply comes before any timeout."""
        return min(deadline.left(), self.connection.socket_timeout or inf) / 2


def _all_rejected(replies: Sequence[Any]) -> bool:
    return all(isinstance(reply, ResponseError) for reply in replies)


def _is_denied(reply: object) -> bool:
    """Return whether this user may not run a script, or one of the commands in it."""
    return isinstance(reply, NoPermissionError) or (
        isinstance(reply, ResponseError) and bool(_DENIED_IN_SCRIPT.search(str(reply)))
    )


class Replicas(ABC):
    """Says how many replicas must have a change before it is acknowledged."""

    #: Whether STARTED, progress and other writes that may be lost wait too.
    for_every_write: bool
    _runs_scripts = True

    def may_skip(self, node: Node) -> bool:
        """Return whether changes can go to this master just as they are."""
        return False

    @abstractmethod
    def send(
        self, node: Node, send: Send, keys: Sequence[bytes], commands: Sequence[Command]
    ) -> list[Any]:
        """Return each command's reply or rejection, once the replicas have what they changed."""

    def _touch(self, key: bytes) -> Command:
        """Return a command that gives replicas something to confirm. touch.lua says why."""
        if self._runs_scripts:
            return b"EVAL", TOUCH.source, b"1", key
        return b"SET", key + b"\xff", b"", b"PX", b"1"  # no id's key, since it is not UTF-8

    def _send_and_wait(
        self,
        send: Send,
        keys: Sequence[bytes],
        commands: Sequence[Command],
        wanted: int,
        seconds: float,
        then: Sequence[Command] = (),
    ) -> tuple[list[Any], int | ResponseError, list[Any]]:
        """Return the commands' replies, the reply to WAIT, and the replies to ``then``."""

        def waiting(key: bytes) -> list[Command]:
            timeout = max(1, int(1000 * min(seconds, send.longest_wait())))  # 0 is for ever
            return [self._touch(key), (b"WAIT", wanted, timeout), *then]

        answers = send([*commands, *waiting(keys[0])])
        replies, (touched, count, *rest) = answers[: len(commands)], answers[len(commands) :]
        if commands and _all_rejected(replies):
            return replies, 0, rest
        if _is_denied(touched) and self._runs_scripts:
            self._runs_scripts = False
            touched, count, *rest = send(waiting(keys[0]))
        elif isinstance(touched, AskError) and commands:
            # That key's slot is moving, and its change is confirmed where it lands.
            key = next(k for k, r in zip(keys, replies, strict=True) if not _all_rejected([r]))
            touched, count, *rest = send(waiting(key))
        # A full server still deletes. Any other error means that it has stepped down.
        failed = _all_rejected([touched]) and not isinstance(touched, (AskError, OutOfMemoryError))
        return replies, touched if failed else count, rest


class Quorum(Replicas):
    """Makes every change wait for as many replicas as ``wait_for_replicas`` says."""

    for_every_write = True

    def __init__(self, wanted: int) -> None:
        self._wanted = wanted

    def send(
        self, node: Node, send: Send, keys: Sequence[bytes], commands: Sequence[Command]
    ) -> list[Any]:
        replies, count, _ = self._send_and_wait(send, keys, commands, self._wanted, deadline.left())
        if _all_rejected(replies):
            return replies
        if isinstance(count, NoPermissionError):
            raise RedisError(f"wrote, but may not wait for replicas: {count}")
        if isinstance(count, ResponseError):
            raise NotReplicated(f"no replica confirmed the write: {count}")
        if count < self._wanted:
            raise NotReplicated(f"{count} of {self._wanted} replicas have the write")
        return replies


class AnyReplica(Replicas):
    """Makes an outcome wait for one replica, where one is connected. This is the default."""

    for_every_write = False

    def __init__(self, under_sentinel: bool) -> None:
        self._under_sentinel = under_sentinel
        self._masters = WeakKeyDictionary[Node, Replication]()

    def may_skip(self, node: Node) -> bool:
        master = self._masters.get(node)
        return master is not None and not master.awaited and monotonic() < master.trusted_until

    def send(
        self, node: Node, send: Send, keys: Sequence[bytes], commands: Sequence[Command]
    ) -> list[Any]:
        if self.may_skip(node):
            return send(commands)
        master = self._masters.setdefault(node, Replication(self._under_sentinel))
        if master.awaited:
            replies = self._confirmed(master, send, keys, commands)
        else:
            answers = _send_and_ask(master, send, commands)
            if _all_rejected(replies := answers[: len(commands)]):
                return replies
            master.learn(*answers[len(commands) :])
            if master.awaited or master.start_probe():
                landed = [k for k, r in zip(keys, replies, strict=True) if not _all_rejected([r])]
                self._confirmed(master, send, landed, [])
        if not _all_rejected(replies):
            master.check_still_master()
        return replies

    def _confirmed(
        self, master: Replication, send: Send, keys: Sequence[bytes], commands: Sequence[Command]
    ) -> list[Any]:
        started, look = monotonic(), [INFO] * master.answers_info
        replies, count, info = self._send_and_wait(send, keys, commands, 1, master.patience(), look)
        if not (commands and _all_rejected(replies)):
            if isinstance(count, int):
                master.learn(*info)
            master.judge(count, started)
        return replies


def _send_and_ask(master: Replication, send: Send, commands: Sequence[Command]) -> list[Any]:
    """Return the commands' replies, and then any reply to INFO.

    A proxy such as twemproxy closes the connection at INFO. Where that may be so, INFO goes after
    the commands have been answered, which tells such a proxy from an outage.
    """
    if not master.answers_info:
        return send(commands)
    replies = send(commands) if master.hang_ups else []
    try:
        return replies + send([INFO] if replies else [*commands, INFO])
    except exceptions.ConnectionError:
        if not master.count_hang_up(at_info_alone=bool(replies)):
            raise
    return replies


def send_on(
    connection: Any,
    node: Node,
    keys: Sequence[bytes],
    commands: Sequence[Command],
    replicas: Replicas | None,
    exchange: Callable[[Any, Sequence[Command]], list[Any]] = exchange_on,
) -> list[Any]:
    """Send commands on one of ``node``'s connections, and wait as ``replicas`` says."""
    if replicas is None:
        return exchange(connection, commands)
    return replicas.send(node, Send(connection, exchange), keys, commands)


def replica_rule(wanted: int | None, under_sentinel: bool) -> Replicas | None:
    """Return the rule for this value of ``wait_for_replicas``, or None if nothing waits."""
    if wanted is None:
        return AnyReplica(under_sentinel)
    return Quorum(wanted) if wanted else None
