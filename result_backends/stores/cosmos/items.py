"""Records as Cosmos DB's items. docs/cosmos.md describes them."""

from __future__ import annotations

import math
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from result_backends._migrations.cosmos import with_old_fields
from result_backends._model import DELETED, Record, digest, unreadable
from result_backends._runtime import clock
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores._shared.packing import pack, unpack_all

Item = Mapping[str, Any]

#: Items hold 2 MiB of JSON, and base64 adds a third.
LARGEST_PAYLOAD = 3 * 2**19 - 16 * 1024
# An id travels in a URL's path, and as a partition key only its first 101 bytes may count.
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}").fullmatch


def item_id(task_id: str) -> str:
    """Return the ``id`` of a task's item."""
    return task_id if _PLAIN_ID(task_id) else "_" + digest(task_id)


def milliseconds() -> int:
    """Return the time in the unit of ``evict_at``."""
    return clock.now() // 1000


def to_item(record: Record, ttl: float | None) -> dict[str, Any]:
    """Return the item for a record that is to live for ``ttl`` seconds."""
    # The server's own expiry counts whole seconds from a time that it rounds down.
    seconds = math.inf if ttl is None else math.ceil(ttl) + 1
    item = {
        "id": item_id(record.task_id),
        "task_id": escape(record.task_id),
        "state": escape(record.state),
        "name": record.name and escape(record.name),
        "created_at": record.created_at,
        "ttl": seconds if seconds < 2**31 else -1,
        # It is packed, because the server's numbers are doubles, which would round the tokens.
        "record": b64encode(pack(record)).decode(),
    }
    if record.root_id:
        item["root_id"] = escape(record.root_id)
    if ttl is not None and record.state != DELETED:  # that ends by the server's clock alone
        item["evict_at"] = milliseconds() + math.ceil(ttl * 1000)
    return item


def to_record(item: Item, task_id: str) -> Record:
    """Return the item's record. It never raises, and a damaged one gives ``task_id`` UNREADABLE."""
    return _unpack(item, task_id)[0]


def _unpack(item: Item, task_id: str) -> tuple[Record, bool]:
    """Return the item's record, and whether that is of an older format."""
    try:
        (record,), older = unpack_all([unescape(item["task_id"])], [b64decode(item["record"])])
    except (LookupError, TypeError, ValueError):
        return unreadable(task_id), False
    return (with_old_fields(record, item), True) if older else (record, False)


def converted(item: Item) -> dict[str, Any] | None:
    """Return an item of an older format in the present one, with the same end, or else None."""
    record, is_older = _unpack(item, item["id"])
    if not is_older:
        return None
    if (end := item.get("evict_at")) is None:
        return to_item(record, None)
    return to_item(record, max(end - milliseconds(), 0) / 1000) | {"evict_at": end}


def is_live(item: Item) -> bool:
    """Return whether the item has yet to expire."""
    end = item.get("evict_at")
    return not isinstance(end, int | float) or end > milliseconds()
