"""Cosmos DB's items of formats 1 and 2, whose ``record`` has no block of optional fields.

Format 2 kept those beside it, in ``facts``. Every write replaces the whole item, and so drops that.
"""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from result_backends._migrations.facts import with_packed_facts
from result_backends._model import Record


def with_old_fields(record: Record, item: Mapping[str, Any]) -> Record:
    """Return an old item's record with its optional fields. Damaged ones are ignored."""
    try:
        return with_packed_facts(record, b64decode(item["facts"]))
    except (KeyError, TypeError, ValueError):
        return record
