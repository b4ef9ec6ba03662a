"""A subscription to the channels on which write.lua announces each key."""

from __future__ import annotations

from collections.abc import Sequence

from result_backends._runtime import deadline
from result_backends.stores._shared.packing import from_utf8, utf8
from result_backends.stores.redis.connections import Node

_MOST_AT_ONCE = 1000


class RedisSubscription:
    def __init__(self, node: Node, prefix: bytes, timeout: float) -> None:
        self._timeout = timeout
        self._node = node
        self._prefix = prefix
        self._connection = node.take()

    def add(self, task_ids: Sequence[str]) -> None:
        self._send("SUBSCRIBE", task_ids)

    def remove(self, task_ids: Sequence[str]) -> None:
        self._send("UNSUBSCRIBE", task_ids)

    def _send(self, command: str, task_ids: Sequence[str]) -> None:
        deadline.start(self._timeout)
        for start in range(0, len(task_ids), _MOST_AT_ONCE):
            channels = [self._prefix + utf8(i) for i in task_ids[start : start + _MOST_AT_ONCE]]
            self._connection.send_command(command, *channels, check_health=False)

    def poll(self, timeout: float) -> list[str]:
        deadline.start(timeout + self._timeout)
        task_ids: list[str] = []
        while len(task_ids) < _MOST_AT_ONCE and self._connection.can_read(timeout):
            reply = self._connection.read_response(disable_decoding=True, push_request=True)
            # Nothing is replayed, so a write before the subscription took effect is looked for
            # when the server confirms it.
            if reply and reply[0] in (b"message", b"subscribe"):
                task_ids.append(from_utf8(reply[1][len(self._prefix) :]))
            timeout = 0
        return task_ids

    def close(self) -> None:
        self._node.discard(self._connection)
