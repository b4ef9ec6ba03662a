"""Steps, as fields of their task's journal, so that they end with its record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from result_backends._model import NewStep, Record
from result_backends.stores._shared.packing import utf8
from result_backends.stores.redis import transactions
from result_backends.stores.redis.connections import Command, checked
from result_backends.stores.redis.keys import journal_key
from result_backends.stores.redis.keyspace import Keyspace, script_call, send, unless_foreign
from result_backends.stores.redis.scripts import ADD_STEP

#: The first and the last byte of the token in a record's value.
_TOKEN_BYTES = 41, 48


def _field(key: int) -> bytes:
    return b"s%016x" % key


class RedisSteps:
    """Keeps each task's steps, as ``Journal`` describes."""

    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace

    def add_step(self, record: Record, step: NewStep) -> bytes | None:
        keyspace, field = self._keyspace, _field(step.key)
        task = keyspace.key(record.task_id)
        run = b"" if step.if_run is None else step.if_run.to_bytes(8, signed=True)
        arguments = [
            record.first_token.to_bytes(8),
            run,
            field,
            step.data,
            utf8(step.if_state or ""),
        ]
        keyspace.begin()
        added = transactions.run_either(
            keyspace,
            ADD_STEP,
            script_call(ADD_STEP, [task, journal_key(task)], arguments),
            lambda link: transactions.add_step(link, task, record.first_token, field, step),
            keyspace.replicas_for(True),
        )
        stored: bytes | None = step.data if added else self._ask(record, b"HGET", field)
        return stored

    def find_step(self, record: Record, key: int) -> tuple[bool, bytes | None]:
        task = self._keyspace.key(record.task_id)
        commands: list[Command] = [(b"GETRANGE", task, *_TOKEN_BYTES)]
        commands.append((b"HMGET", journal_key(task), b"stamp", _field(key)))
        token, found = unless_foreign(send(self._keyspace.begin(), commands))
        is_own = found and found[0] == record.first_token.to_bytes(8)
        return token == record.token.to_bytes(8), found[1] if is_own else None

    def steps(self, record: Record, cursor: Any, most: int) -> tuple[dict[int, bytes], Any]:
        self._keyspace.begin()
        scan = cursor or 0, b"MATCH", b"s" + b"?" * 16, b"COUNT", most
        place, flat = self._ask(record, b"HSCAN", *scan) or (0, [])
        keys = (int(field[1:], 16) for field in flat[::2])
        return dict(zip(keys, flat[1::2], strict=True)), int(place) or None

    def remove_steps(self, record: Record, keys: Sequence[int]) -> None:
        keyspace, servers = self._keyspace, self._keyspace.begin()
        if self._ask(record, b"HLEN"):
            removal = b"HDEL", journal_key(keyspace.key(record.task_id)), *map(_field, keys)
            checked(send(servers, [removal], keyspace.replicas))

    def _ask(self, record: Record, command: bytes, *arguments: Any) -> Any:
        """Return the reply to a command that reads the journal, or None if that is another's."""
        journal = journal_key(self._keyspace.key(record.task_id))
        commands: list[Command] = [(command, journal, *arguments), (b"HGET", journal, b"stamp")]
        reply, owner = unless_foreign(send(self._keyspace.servers.get(), commands))
        return reply if owner == record.first_token.to_bytes(8) else None
