"""Records from rows, and guarded writes of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from result_backends.records import (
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
    with_facts,
)
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores.sql.compiling import FACTS, FIELDS, LATEST_FACTS
from result_backends.stores.sql.statements import Statements

_new = tuple.__new__
_FIELDS_OF = itemgetter(slice(len(FIELDS)))
_STAMPS_OF = itemgetter(
    *(len(FIELDS) + FACTS.index(f) for f in ("facts_first_token", "facts_token"))
)
_NEW_FACTS = [f"new_{field}" for field in FACTS]
#: All but the id of a row that has already expired.
_PLACEHOLDER = "-", None, b"-", 0, None, 0, None, 0, 0, 0


def text_of(value: str | bytes) -> str:
    return unescape(value if isinstance(value, str) else value.decode())


def _payload_of(value: Any) -> bytes:
    return OMITTED if value is None else bytes(value)


def records_of(rows: Sequence[Sequence[Any]]) -> list[Record]:
    """Rows of ``FIELDS``, and perhaps of ``FACTS``."""
    # With as few calls as can be, which matters in a bulk read.
    records = [
        _new(
            Record,
            (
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
            ),
        )
        for key, state, name, payload, created, started, updated, expires, first, token in map(
            _FIELDS_OF, rows
        )
    ]
    if rows and len(rows[0]) > len(FIELDS) and any(map(any, map(_STAMPS_OF, rows))):
        return list(map(_described, records, rows))
    return records


def _described(record: Record, row: Sequence[Any]) -> Record:
    tags, run_started_at, first_token, token, worker, queue, attempt, error = row[len(FIELDS) :]
    latest = None
    if token == record.token:
        texts = [text_of(text) if text else None for text in (worker, queue, error)]
        latest = Latest(texts[0], texts[1], attempt, texts[2])
    if first_token == record.first_token:
        return with_facts(record, Facts(tags and tuple(json.loads(tags)), run_started_at, latest))
    return with_facts(record, Facts(latest=latest)) if latest else record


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
    states = _guard(never, only)
    values = {
        "new_task_id": escape(record.task_id),
        "new_state": escape(record.state),
        "new_name": record.name and escape(record.name),
        "new_payload": record.payload,
        "new_created_at": record.created_at,
        "new_started_at": record.started_at,
        "new_updated_at": record.updated_at,
        "new_expires_at": record.expires_at,
        "new_first_token": record.first_token,
        "new_token": record.token,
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


def write_batch(sql: Statements, cursor: Any, changes: Sequence[Change]) -> list[bool]:
    """Three statements in the caller's transaction: lock the rows, read them, and write them.

    A row that is not there cannot be locked, so each new id first gets one that has expired.
    All go in the order of their ids, so that two batches do not deadlock.
    """
    by_id = dict(sorted((escape(change.record.task_id), change) for change in changes))
    if placeholders := [(key, *_PLACEHOLDER) for key, change in by_id.items() if change.create]:
        sql.put_rows(cursor, placeholders, replace=False)
    length, keys = sql.keys(list(by_id))
    facts = sql.has_facts and any(type(change.record) is Described for change in changes)
    heads = sql.lock(length, facts).run(cursor, keys).fetchall()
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
