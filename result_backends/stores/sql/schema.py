"""The tables. Times are microseconds since 1970 UTC."""

from __future__ import annotations

from functools import partial
from typing import Any

import sqlalchemy as sa

from result_backends._model import LONGEST_FIELD, LONGEST_ID, LONGEST_STATE
from result_backends.stores._shared.naming import ESCAPED_BYTES, table_name

#: A space stands for "not known", since PostgreSQL keeps an index's order for "=" alone.
ERROR_KEY = "coalesce(error_type, ' ')"


def _text(family: str, most_bytes: int) -> Any:
    """Text that compares exactly. Every MySQL collation ignores trailing spaces, or more."""
    if family == "mysql":
        return sa.VARBINARY(most_bytes)
    return sa.Text(collation="C" if family == "postgresql" else None)


def _owner(tasks: sa.Table, family: str) -> sa.Column[Any]:
    """Its rows go with their task's, whoever deletes that. On SQLite a trigger sees to it."""
    key = [] if family == "sqlite" else [sa.ForeignKey(tasks.c.task_id, ondelete="CASCADE")]
    return sa.Column("task_id", tasks.c.task_id.type, *key, primary_key=True)


def tags_table(tasks: sa.Table, namespace: str, family: str) -> sa.Table:
    name = table_name(namespace, "tags")
    return sa.Table(
        name,
        tasks.metadata,
        _owner(tasks, family),
        sa.Column("tag", tasks.c.worker.type, primary_key=True),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Index(f"ix_tag_{name}", "tag", "created_at", "task_id"),
    )


def journal_table(tasks: sa.Table, namespace: str, family: str) -> sa.Table:
    return sa.Table(
        table_name(namespace, "journal"),
        tasks.metadata,
        _owner(tasks, family),
        sa.Column("first_token", sa.BigInteger, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("token", sa.BigInteger, nullable=False),
        # How many entries the journal holds, up to this one. Older rows are removed in batches.
        sa.Column("kept", sa.BigInteger, nullable=False),
        sa.Column("data", tasks.c.payload.type, nullable=False),
        sa.UniqueConstraint("task_id", "first_token", "token"),
    )


def tables(namespace: str, family: str, schema: str | None) -> tuple[sa.Table, sa.Table]:
    """The tasks and the members of groups. Only the dialect of ``family`` is imported."""
    text = partial(_text, family)
    blob: Any = sa.LargeBinary()
    named: dict[str, Any] = {f"{family}_where": sa.text("name IS NOT NULL")}
    if family == "mysql":
        from sqlalchemy.dialects.mysql import LONGBLOB

        # Its plain BLOB ends at 64 kB, and it has no partial indexes.
        blob, named = LONGBLOB(), {}
    metadata = sa.MetaData(schema=schema)
    name = table_name(namespace, "tasks")
    tasks = sa.Table(
        name,
        metadata,
        sa.Column("task_id", text(LONGEST_ID * ESCAPED_BYTES), primary_key=True),
        sa.Column("state", text(LONGEST_STATE * ESCAPED_BYTES), nullable=False),
        sa.Column("name", text(LONGEST_ID * ESCAPED_BYTES)),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("started_at", sa.BigInteger),
        sa.Column("updated_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("evict_at", sa.BigInteger),
        sa.Column("first_token", sa.BigInteger, nullable=False),
        sa.Column("token", sa.BigInteger, nullable=False),
        # Each of these is the token that the columns after it belong to.
        sa.Column("facts_first_token", sa.BigInteger),
        sa.Column("tags", sa.Text),
        sa.Column("run_started_at", sa.BigInteger),
        sa.Column("facts_token", sa.BigInteger),
        sa.Column("worker", text(LONGEST_FIELD * ESCAPED_BYTES)),
        sa.Column("queue", text(LONGEST_FIELD * ESCAPED_BYTES)),
        sa.Column("attempt", sa.Integer),
        sa.Column("error_type", text(LONGEST_FIELD * 4)),  # which needs no escapes
        sa.Column("payload", blob, nullable=False),
        sa.Index(f"ix_created_{name}", "created_at"),
        sa.Index(f"ix_state_{name}", "state", "created_at"),
        sa.Index(f"ix_name_{name}", "name", "created_at", **named),
        sa.Index(f"ix_evict_{name}", "evict_at"),
    )
    name = table_name(namespace, "members")
    members = sa.Table(
        name,
        metadata,
        # Both are digests. The row whose member_id is empty holds the group's tally.
        sa.Column("group_id", text(64), primary_key=True),
        sa.Column("member_id", text(64), primary_key=True),
        sa.Column("reports", sa.BigInteger, nullable=False),
        sa.Column("evict_at", sa.BigInteger),
        sa.Column("payload", blob, nullable=False),
        sa.Index(f"ix_evict_{name}", "evict_at"),
    )
    return tasks, members


def search_indexes(tasks: str, family: str) -> dict[str, tuple[str, str]]:
    """By name: the keys, and the rows that it holds. Only ``migrate`` adds them to an old table."""
    indexes = {
        f"ix_{column}_{tasks}": (f"{column}, created_at", f"{column} IS NOT NULL")
        for column in ("worker", "queue")
    }
    keys = "state, error_type" if family == "mysql" else f"({ERROR_KEY})"
    return indexes | {f"ix_error_{tasks}": (f"{keys}, created_at", "state = 'FAILURE'")}
