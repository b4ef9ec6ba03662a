"""Journals, each in a hash beside its record. journal.lua lays it out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from result_backends._engine.store import JournalRange, StoredEntry
from result_backends._model import NewEntry, Record, takes_items
from result_backends.stores._shared.packing import HEAD_BYTES, unpack_all
from result_backends.stores.redis import transactions
from result_backends.stores.redis.connections import Command, checked
from result_backends.stores.redis.keys import journal_key
from result_backends.stores.redis.keyspace import script_call, send, unless_foreign
from result_backends.stores.redis.reading import older_records
from result_backends.stores.redis.scripts import APPEND
from result_backends.stores.redis.steps import RedisSteps


class RedisJournal(RedisSteps):
    """Keeps each task's entries, as ``Journal`` describes."""

    def append(self, task_id: str, entry: NewEntry, if_run: int | None, is_retry: bool) -> bool:
        guard = b"" if if_run is None else if_run.to_bytes(8, signed=True), b""
        accepts = partial(takes_items, if_run=if_run)
        entries = [StoredEntry(0, entry.token, entry.data)]
        return self._add(task_id, entries, entry.limit, guard, accepts, durable=False)

    def restore(self, record: Record, entries: Sequence[StoredEntry], limit: int) -> None:
        def accepts(stored: Record) -> bool:
            return stored.first_token == record.first_token

        guard = b"", record.first_token.to_bytes(8)
        self._add(record.task_id, entries, limit, guard, accepts, durable=True)

    def _add(
        self,
        task_id: str,
        entries: Sequence[StoredEntry],
        limit: int,
        guard: tuple[bytes, bytes],
        accepts: Callable[[Record], bool],
        durable: bool,
    ) -> bool:
        """Add entries if the record passes ``guard``, which ``accepts`` is in Python."""
        keyspace = self._keyspace
        key, channels = keyspace.key(task_id), keyspace.begin().channels
        arguments = [channels, b"%d" % limit, *guard]
        for seq, token, data in entries:
            arguments += b"%d" % seq if seq else b"", token.to_bytes(8) + data
        added = transactions.run_either(
            keyspace,
            APPEND,
            script_call(APPEND, [key, journal_key(key)], arguments),
            lambda link: transactions.append(link, key, channels, entries, limit, accepts),
            keyspace.replicas_for(durable),
        )
        return bool(added)

    def ranges(self, task_ids: Sequence[str]) -> list[JournalRange]:
        commands: list[Command] = []
        for key in map(self._keyspace.key, task_ids):
            # The record goes first, so that its journal is no older than it.
            commands.append((b"GETRANGE", key, b"0", b"%d" % HEAD_BYTES))
            commands.append((b"HMGET", journal_key(key), b"stamp", b"first", b"last", b"has_steps"))
        replies = unless_foreign(send(self._keyspace.begin(), commands))
        journals = dict(zip(task_ids, replies[1::2], strict=True))
        records, unmarked = unpack_all(task_ids, replies[::2])
        if unmarked:
            places = {(records[i].task_id, records[i].token): i for i in unmarked}
            for stored in older_records(self._keyspace).read([i for i, _ in places], HEAD_BYTES):
                # A record that has been written since would be newer than its range.
                if (i := places.get((stored.record.task_id, stored.record.token))) is not None:
                    records[i] = stored.record
        return [_range_of(record, journals[record.task_id]) for record in records]

    def entries(self, record: Record, after: int, last: int) -> list[StoredEntry]:
        key, numbers = journal_key(self._keyspace.key(record.task_id)), range(after + 1, last + 1)
        command = b"HMGET", key, b"stamp", *numbers
        (reply,) = unless_foreign(send(self._keyspace.begin(), [command]))
        if not reply or reply[0] != record.first_token.to_bytes(8):
            return []
        found = zip(numbers, reply[1:], strict=True)
        return [StoredEntry(seq, int.from_bytes(each[:8]), each[8:]) for seq, each in found if each]

    def remove(self, record: Record, entries: Sequence[StoredEntry]) -> None:
        key, servers = journal_key(self._keyspace.key(record.task_id)), self._keyspace.begin()
        tokens = [b"t" + entry.token.to_bytes(8) for entry in entries]
        (stamp,) = unless_foreign(send(servers, [(b"HGET", key, b"stamp")]))
        if stamp == record.first_token.to_bytes(8):
            numbers = [entry.seq for entry in entries]
            # Redis shrinks a hash's table by one step for each field that is looked up.
            checked(send(servers, [(b"HDEL", key, *tokens, *numbers), (b"HMGET", key, *numbers)]))


def _range_of(record: Record, journal: list[bytes] | None) -> JournalRange:
    if journal and journal[0] == record.first_token.to_bytes(8):
        return JournalRange(record, int(journal[1]), int(journal[2]), bool(journal[3]))
    return JournalRange(record)
