"""The tables, and how a record's fields go in their columns. Times are microseconds since 1970."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from result_backends._migrations.sql import format_columns
from result_backends._model import LONGEST_FIELD, LONGEST_ID, LONGEST_STATE, RunInfo
from result_backends._model.past import LONGEST_PAST
from result_backends.stores._shared.naming import ESCAPED_BYTES, escape, table_name, unescape

#: The first key of the index of failures, except on MySQL.
ERROR_KEY = "coalesce(error_type, ' ')"


def text_of(value: str | bytes) -> str:
    """Return the text that a column holds."""
    return unescape(value if isinstance(value, str) else value.decode())


def _text_type(family: str, most_bytes: int) -> Any:
    """Return a type that compares exactly. Every MySQL collation ignores trailing spaces."""
    if family == "mysql":
        return sa.VARBINARY(most_bytes)
    return sa.Text(collation="C" if family == "postgresql" else None)


class Kind(NamedTuple):
    """Says how an optional field is stored. A field that has its default is NULL."""

    #: Returns the column's type for a family of databases.
    column_type: Callable[[str], Any]
    #: Returns the column's value, which is an integer or escaped text.
    encode: Callable[[Any], int | str]
    #: Returns the field's value, from the column's as text.
    decode: Callable[[str], Any]


#: Many rows have the same worker, queue or tags, so a bulk read decodes each only once.
_repeated = lru_cache(256)


def _text(most_bytes: int) -> Kind:
    return Kind(partial(_text_type, most_bytes=most_bytes), escape, _repeated(unescape))


_FIELD_TEXT = _text(LONGEST_FIELD * ESCAPED_BYTES)
_ID_TEXT = _text(LONGEST_ID * ESCAPED_BYTES)
_TIME = Kind(lambda _: sa.BigInteger(), int, int)
_NUMBER = Kind(lambda _: sa.Integer(), int, int)
_FLAG = Kind(lambda _: sa.SmallInteger(), int, lambda text: text == "1")
_TEXTS = Kind(lambda _: sa.Text(), json.dumps, _repeated(lambda text: tuple(json.loads(text))))
_RUN = Kind(
    partial(_text_type, most_bytes=255),
    lambda run: run.to_bytes().hex(),
    lambda text: RunInfo.from_bytes(bytes.fromhex(text)),
)

#: Each optional field of a record has a line here. First use adds a new one to existing tables.
KINDS = {
    "tags": _TEXTS,
    "worker": _FIELD_TEXT,
    "queue": _FIELD_TEXT,
    "attempt": _NUMBER,
    "error_type": _text(LONGEST_FIELD * 4),  # it is printable, and so needs no escapes
    "run_started_at": _TIME,
    "root_id": _ID_TEXT,
    "parent_id": _ID_TEXT,
    "run": _RUN,
    "provisional": _FLAG,
    "past": Kind(partial(_text_type, most_bytes=LONGEST_PAST), str, str),
    "first_made_at": _TIME,
    "made_at": _TIME,
}


def _blob_type(family: str) -> Any:
    if family != "mysql":
        return sa.LargeBinary()
    from sqlalchemy.dialects.mysql import LONGBLOB

    return LONGBLOB()  # a plain BLOB ends at 64 kB


def tasks_table(namespace: str, family: str, schema: str | None) -> sa.Table:
    name = table_name(namespace, "tasks")
    # MySQL has no partial indexes. Naming another family would import its dialect.
    named: dict[str, Any] = {f"{family}_where": sa.text("name IS NOT NULL")}
    return sa.Table(
        name,
        sa.MetaData(schema=schema),
        sa.Column("task_id", _ID_TEXT.column_type(family), primary_key=True),
        sa.Column("state", _text_type(family, LONGEST_STATE * ESCAPED_BYTES), nullable=False),
        sa.Column("name", _ID_TEXT.column_type(family)),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("started_at", sa.BigInteger),
        sa.Column("updated_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("evict_at", sa.BigInteger),
        sa.Column("first_token", sa.BigInteger, nullable=False),
        sa.Column("token", sa.BigInteger, nullable=False),
        *format_columns(),
        *(sa.Column(field, kind.column_type(family)) for field, kind in KINDS.items()),
        sa.Column("payload", _blob_type(family), nullable=False),
        sa.Index(f"ix_created_{name}", "created_at"),
        sa.Index(f"ix_state_{name}", "state", "created_at"),
        sa.Index(f"ix_name_{name}", "name", "created_at", **({} if family == "mysql" else named)),
        sa.Index(f"ix_evict_{name}", "evict_at"),
    )


def members_table(tasks: sa.Table, namespace: str, family: str) -> sa.Table:
    name = table_name(namespace, "members")
    return sa.Table(
        name,
        tasks.metadata,
        # Both are digests. The row whose member_id is empty counts the group's reports.
        sa.Column("group_id", _text_type(family, 64), primary_key=True),
        sa.Column("member_id", _text_type(family, 64), primary_key=True),
        sa.Column("reports", sa.BigInteger, nullable=False),
        sa.Column("evict_at", sa.BigInteger),
        sa.Column("payload", tasks.c.payload.type, nullable=False),
        sa.Index(f"ix_evict_{name}", "evict_at"),
    )


def _task_key(tasks: sa.Table, family: str) -> sa.Column[Any]:
    """Return the column of a row that is deleted with its task. On SQLite a trigger does that."""
    key = [] if family == "sqlite" else [sa.ForeignKey(tasks.c.task_id, ondelete="CASCADE")]
    return sa.Column("task_id", tasks.c.task_id.type, *key, primary_key=True)


def tags_table(tasks: sa.Table, namespace: str, family: str) -> sa.Table:
    name = table_name(namespace, "tags")
    return sa.Table(
        name,
        tasks.metadata,
        _task_key(tasks, family),
        sa.Column("tag", _FIELD_TEXT.column_type(family), primary_key=True),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Index(f"ix_tag_{name}", "tag", "created_at", "task_id"),
    )


def journal_table(tasks: sa.Table, namespace: str, family: str) -> sa.Table:
    return sa.Table(
        table_name(namespace, "journal"),
        tasks.metadata,
        _task_key(tasks, family),
        sa.Column("first_token", sa.BigInteger, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("token", sa.BigInteger, nullable=False),
        # How many entries the journal holds, up to this one. Older rows are removed in batches.
        sa.Column("kept", sa.BigInteger, nullable=False),
        sa.Column("data", tasks.c.payload.type, nullable=False),
        sa.UniqueConstraint("task_id", "first_token", "token"),
    )


def search_indexes(tasks: str, family: str) -> dict[str, tuple[str, str]]:
    """Return the keys and the condition of each index that only speeds up searches, by its name.

    Building one takes long, so only ``migrate`` adds them to an existing table.
    """
    indexes = {
        f"ix_{column}_{tasks}": (f"{column}, created_at", f"{column} IS NOT NULL")
        for column in ("worker", "queue")
    }
    root = "root_id(64)" if family == "mysql" else "root_id"  # where the whole is too long
    indexes[f"ix_root_{tasks}"] = root, "root_id IS NOT NULL"
    keys = "state, error_type" if family == "mysql" else f"({ERROR_KEY})"
    return indexes | {f"ix_error_{tasks}": (f"{keys}, created_at", "state = 'FAILURE'")}
