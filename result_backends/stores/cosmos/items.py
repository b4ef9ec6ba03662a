"""A record as a JSON item. docs/cosmos.md describes the format, which must not change."""

from __future__ import annotations

import math
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from result_backends._model import Described, Record, digest
from result_backends._runtime import clock
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores._shared.packing import (
    pack,
    stamped_facts,
    unpack,
    unreadable,
)

Item = Mapping[str, Any]

#: Items hold 2 MiB of JSON, and base64 adds a third.
LARGEST_PAYLOAD = 3 * 2**19 - 16 * 1024
# An id travels in a URL's path, and as a partition key only its first 101 bytes may count.
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}").fullmatch


def item_id(task_id: str) -> str:
    return task_id if _PLAIN_ID(task_id) else "_" + digest(task_id)


def milliseconds() -> int:
    return clock.now() // 1000


def to_item(record: Record, ttl: float | None) -> dict[str, Any]:
    # The server's own expiry counts whole seconds from a time that it rounds down.
    seconds = math.inf if ttl is None else math.ceil(ttl) + 1
    item = {
        "id": item_id(record.task_id),
        "task_id": escape(record.task_id),
        "state": escape(record.state),
        "name": record.name and escape(record.name),
        "created_at": record.created_at,
        "ttl": seconds if seconds < 2**31 else -1,
        # Packed, because the server's numbers are doubles, which would round the tokens.
        "record": b64encode(pack(record)).decode(),
    }
    if isinstance(record, Described):
        item["facts"] = b64encode(stamped_facts(record)).decode()
    if ttl is not None:
        item["evict_at"] = milliseconds() + math.ceil(ttl * 1000)
    return item


def to_record(item: Item, task_id: str) -> Record:
    """Never raises. ``task_id`` serves for an item that is not ours."""
    try:
        value, facts = b64decode(item["record"]), b64decode(item.get("facts", ""))
        return unpack(unescape(item["task_id"]), value, facts) if value else unreadable(task_id)
    except (LookupError, TypeError, ValueError):
        return unreadable(task_id)


def alive(item: Item) -> bool:
    end = item.get("evict_at")
    return not isinstance(end, int | float) or end > milliseconds()
