"""Records from rows, and guarded writes of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from result_backends._model import (
    FAILURE,
    OMITTED,
    STATES,
    Change,
    Described,
    Facts,
    Latest,
    Record,
    facts_of,
    fence_of,
    tokens_of,
    with_stored_facts,
)
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores.sql.compiling import (
    ALL_FACT_COLUMNS,
    FACTS,
    FIELDS,
    LATEST_FACTS,
    NO_FACT_COLUMNS,
)
from result_backends.stores.sql.statements import Statements

_new = tuple.__new__
_START = slice(len(FIELDS) + 1)
_NEW_FACTS = [f"new_{field}" for field in FACTS]


def text_of(value: str | bytes) -> str:
    return unescape(value if isinstance(value, str) else value.decode())


def _payload_of(value: Any) -> bytes:
    return OMITTED if value is None else bytes(value)


class FactsLeftOut(Exception):
    """A row has facts, and the statement asked only whether it has."""


def records_of(rows: Sequence[Sequence[Any]]) -> list[Record]:
    """Rows of ``FIELDS`` and then one or all of ``READ_FACTS``."""
    records: list[Record] = []
    # With as few calls as can be, which matters in a bulk read.
    for row in rows:
        start = row[_START]
        key, state, name, payload, created, started, updated, expires, first, token, facts = start
        fields = (
            key if type(key) is str and key.isascii() and "\x01" not in key else text_of(key),
            state if type(state) is str and state in STATES else text_of(state),
            name and text_of(name),
            payload if type(payload) is bytes else _payload_of(payload),
            created,
            started,
            updated,
            expires,
            first,
            token,
            None,
        )
        if facts is None:
            records.append(_new(Record, fields))
        elif len(row) > _START.stop:
            records.append(with_stored_facts(fields, row[len(FIELDS) :], _own_facts))
        else:
            raise FactsLeftOut
    return records


def _own_facts(record: Record, facts: Sequence[Any]) -> Facts:
    first_token, tags, run_started_at, token, worker, queue, attempt, error = facts
    latest = None
    if token == record.token:
        texts = [text_of(text) if text else None for text in (worker, queue, error)]
        latest = Latest(texts[0], texts[1], attempt, texts[2])
    if first_token != record.first_token:
        return Facts(latest=latest)
    return Facts(tags and tuple(json.loads(tags)), run_started_at, latest)


def _fact_values(record: Record) -> tuple[Any, ...]:
    """In the order of ``FACTS``."""
    tags, run_started_at, latest = facts_of(record)
    kept = None if tags is None else json.dumps(tags), run_started_at, record.first_token
    if latest is None:
        return *kept, *[None] * len(LATEST_FACTS)
    worker, queue, attempt, error_type = latest
    error_type = (error_type or "") if record.state == FAILURE else None
    texts = worker and escape(worker), queue and escape(queue)
    return *kept, record.token, *texts, attempt, error_type


@lru_cache(256)
def _guard(never: frozenset[str], only: frozenset[str] | None) -> dict[str, str]:
    states = never if only is None else only - never
    return {f"s{index}": escape(state) for index, state in enumerate(states)}


def microseconds(ttl: float | None) -> int | None:
    return None if ttl is None else round(ttl * 1e6)


def write_one(
    sql: Statements, cursor: Any, change: Change, returning: str | None = None, mark: int = 0
) -> Any:
    """One statement, in which the database applies the guard. Returns the cursor."""
    record, ttl, never, only, create, before, verbatim = change
    task_id, state, name, payload, created, started, updated, expires, first, token, _ = record
    states = _guard(never, only)
    values = {
        "new_task_id": escape(task_id),
        "new_state": escape(state),
        "new_name": name and escape(name),
        "new_payload": payload,
        "new_created_at": created,
        "new_started_at": started,
        "new_updated_at": updated,
        "new_expires_at": expires,
        "new_first_token": first,
        "new_token": token,
        "ttl": microseconds(ttl),
        "before": before,
        "mark": mark,
        **states,
    }
    fence = None if type(change) is Change else fence_of(change)
    if fence is not None:
        values |= fence_values(fence)
    if facts := type(record) is Described and sql.has_facts:
        values.update(zip(_NEW_FACTS, _fact_values(record), strict=True))
    shape = create, only is not None, len(states), before is not None, verbatim
    return sql.write(returning, *shape, fence is not None, facts).run(cursor, values)


def fence_values(stamp: int | None) -> dict[str, int]:
    """The tokens that pass."""
    tokens = range(2**63) if stamp is None else tokens_of(stamp)
    return {"least_token": tokens.start, "most_token": tokens.stop - 1}


def _placeholder(key: str, record: Record) -> tuple[Any, ...]:
    """A row that has expired. With the state and time to come, MySQL indexes those only once."""
    return key, escape(record.state), None, b"-", record.created_at, None, 0, None, 0, 0, 0


def write_batch(sql: Statements, cursor: Any, changes: Sequence[Change]) -> list[bool]:
    """Three statements in the caller's transaction: lock the rows, read them, and write them.

    A row that is not there cannot be locked, so each new id first gets one that has expired.
    All go in the order of their ids, so that two batches do not deadlock.
    """
    by_id = dict(sorted((escape(change.record.task_id), change) for change in changes))
    if placeholders := [_placeholder(key, c.record) for key, c in by_id.items() if c.create]:
        sql.put_rows(cursor, placeholders, replace=False)
    length, keys = sql.keys([change.record.task_id for change in changes])
    facts = sql.has_facts and any(type(change.record) is Described for change in changes)
    heads = sql.lock(length, ALL_FACT_COLUMNS if facts else NO_FACT_COLUMNS).rows(cursor, keys)
    rows, accepted = [], set()
    for key, state, name, _, *others, evict_at, now in heads:
        (stored,) = records_of([(key, state, name, b"", *others)])
        change = by_id[escape(stored.task_id)]
        record = change.apply(stored if evict_at is None or evict_at > now else None)
        if record is not None:
            texts = [text and escape(text) for text in record[:3]]
            life = microseconds(change.ttl)
            row = *texts, *record[3:10], None if life is None else now + life
            rows.append(row + _fact_values(record) if facts else row)
            accepted.add(record.task_id)
    if rows:
        sql.put_rows(cursor, rows, replace=True)
    return [change.record.task_id in accepted for change in changes]
