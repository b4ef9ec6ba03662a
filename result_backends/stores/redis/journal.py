"""Journals, each in a hash beside its record. note.lua lays it out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from result_backends._engine.store import Stored, Tip, takes_items
from result_backends._model import Change, Note, Record, fence_of, note_of
from result_backends.stores._shared.packing import HEAD_BYTES, unpack, utf8
from result_backends.stores.redis import transactions
from result_backends.stores.redis.connections import Command
from result_backends.stores.redis.keys import journal_key
from result_backends.stores.redis.replicas import Replicas, awaited_for
from result_backends.stores.redis.scripts import APPEND
from result_backends.stores.redis.sending import Scripting, unless_foreign
from result_backends.stores.redis.topology import Servers


def _fence(stamp: int | None) -> bytes:
    return b"" if stamp is None else stamp.to_bytes(5)


def more_terms(change: Change) -> tuple[Any, ...]:
    """A change's fence and entry, as write.lua takes them."""
    note = note_of(change)
    entry = (note.token.to_bytes(8), note.data, note.limit) if note else (b"", b"", b"")
    return _fence(fence_of(change)), *entry


class RedisJournal:
    """``begin`` starts an attempt, and ``prefix`` is that of the records' keys."""

    def __init__(
        self,
        begin: Callable[[], Servers],
        scripting: Scripting,
        replicas: Replicas | None,
        prefix: bytes,
    ) -> None:
        self._replicas = replicas
        self._begin = begin
        self._scripting = scripting
        self._prefix = prefix

    def append(self, task_id: str, note: Note, fence: int | None, repeat: bool) -> bool:
        entry = Stored(0, note.token, note.data)
        terms = note.limit, _fence(fence), b""
        accepts = partial(takes_items, fence=fence)
        return self._add(task_id, [entry], terms, accepts, must_last=False)

    def restore(self, record: Record, entries: Sequence[Stored], limit: int) -> None:
        terms = limit, b"", record.first_token.to_bytes(8)

        def accepts(old: Record) -> bool:
            return old.first_token == record.first_token

        self._add(record.task_id, entries, terms, accepts, must_last=True)

    def _add(
        self,
        task_id: str,
        entries: Sequence[Stored],
        terms: tuple[int, bytes, bytes],
        accepts: Callable[[Record], bool],
        must_last: bool,
    ) -> bool:
        servers, key = self._begin(), self._prefix + utf8(task_id)
        keys, channel = (key, journal_key(key)), servers.channels
        each = [(entry.seq or b"", entry.token.to_bytes(8), entry.data) for entry in entries]
        return bool(
            self._scripting.run(
                servers,
                APPEND,
                (2, *keys, channel, *terms, *chain.from_iterable(each)),
                lambda link: transactions.append(link, *keys, channel, entries, terms[0], accepts),
                awaited_for(self._replicas, must_last),
            )
        )

    def tips(self, task_ids: Sequence[str]) -> list[Tip]:
        keys = [self._prefix + utf8(task_id) for task_id in task_ids]
        commands: list[Command] = []
        for key in keys:  # the record first, so that its journal is no older than it
            commands.append((b"GETRANGE", key, 0, HEAD_BYTES))
            commands.append((b"HMGET", journal_key(key), b"stamp", b"first", b"last"))
        replies = unless_foreign(self._begin().send([c[1] for c in commands], commands))
        tips = []
        for task_id, head, known in zip(task_ids, replies[::2], replies[1::2], strict=True):
            if head:
                record = unpack(task_id, head)
                own = known and known[0] == record.first_token.to_bytes(8)
                tips.append(Tip(record, int(known[1]), int(known[2])) if own else Tip(record))
        return tips

    def entries(self, record: Record, after: int, last: int) -> list[Stored]:
        key, numbers = journal_key(self._prefix + utf8(record.task_id)), range(after + 1, last + 1)
        (reply,) = unless_foreign(self._begin().send([key], [(b"HMGET", key, b"stamp", *numbers)]))
        if not reply or reply[0] != record.first_token.to_bytes(8):
            return []
        found = zip(numbers, reply[1:], strict=True)
        return [Stored(seq, int.from_bytes(each[:8]), each[8:]) for seq, each in found if each]
