"""The tables. Times are microseconds since 1970 UTC."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from result_backends.records import LONGEST_ID, LONGEST_STATE
from result_backends.stores._shared.naming import ESCAPED_BYTES, table_name

# MySQL's plain BLOB ends at 64 kB.
_BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")


def _text(most_bytes: int) -> Any:
    """Text that compares exactly. Every MySQL collation ignores trailing spaces, or more."""
    return (
        sa.Text()
        .with_variant(sa.Text(collation="C"), "postgresql")
        .with_variant(mysql.VARBINARY(most_bytes), "mysql", "mariadb")
    )


def tables(namespace: str, schema: str | None = None) -> tuple[sa.Table, sa.Table]:
    """The tasks and the members of groups."""
    metadata = sa.MetaData(schema=schema)
    name = table_name(namespace, "tasks")
    named = sa.text("name IS NOT NULL")
    tasks = sa.Table(
        name,
        metadata,
        sa.Column("task_id", _text(LONGEST_ID * ESCAPED_BYTES), primary_key=True),
        sa.Column("state", _text(LONGEST_STATE * ESCAPED_BYTES), nullable=False),
        sa.Column("name", _text(LONGEST_ID * ESCAPED_BYTES)),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("started_at", sa.BigInteger),
        sa.Column("updated_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("evict_at", sa.BigInteger),
        sa.Column("first_token", sa.BigInteger, nullable=False),
        sa.Column("token", sa.BigInteger, nullable=False),
        sa.Column("payload", _BYTES, nullable=False),
        sa.Index(f"ix_created_{name}", "created_at"),
        sa.Index(f"ix_state_{name}", "state", "created_at"),
        sa.Index(
            f"ix_name_{name}", "name", "created_at", postgresql_where=named, sqlite_where=named
        ),
        sa.Index(f"ix_evict_{name}", "evict_at"),
    )
    name = table_name(namespace, "members")
    members = sa.Table(
        name,
        metadata,
        # Both are digests. The row whose member_id is empty holds the group's tally.
        sa.Column("group_id", _text(64), primary_key=True),
        sa.Column("member_id", _text(64), primary_key=True),
        sa.Column("reports", sa.BigInteger, nullable=False),
        sa.Column("evict_at", sa.BigInteger),
        sa.Column("payload", _BYTES, nullable=False),
        sa.Index(f"ix_evict_{name}", "evict_at"),
    )
    return tasks, members
