"""The rows that Celery's own backends stored, as each store's ``celery_history`` reads it."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, tzinfo
from typing import Any, NamedTuple


class Where(NamedTuple):
    """Celery's settings that say where its records are. None is its default."""

    key_prefix: str | None = None
    table: str | None = None
    group_table: str | None = None
    #: The PostgreSQL schema of a tenant's tables.
    schema: str | None = None
    #: Of django-celery-results' times, where the database keeps no zone.
    zone: tzinfo = UTC


class Row(NamedTuple):
    id: str
    is_group: bool
    #: All of it in Celery's serializer, or columns of which ``encoded`` are in that.
    data: bytes | Mapping[str, Any]
    encoded: tuple[str, ...] = ()
    #: The seconds that it has left, where the store knows.
    ttl: float | None = None
    #: The content type and encoding of ``encoded``, where the row has columns for them.
    format: tuple[str | None, str | None] | None = None
