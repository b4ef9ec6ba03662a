"""The records that the library keeps for itself, beside the tasks'.

No task can be mistaken for one. Their ids are longer than a task's may be, and their states start
with a space, which a task's cannot. They have none of a record's optional fields.
"""

from __future__ import annotations

import hashlib

from result_backends._model.checks import LONGEST_ID
from result_backends._model.record import Record, new_record

#: This ``created_at`` puts them after every task in an index, where no listing goes.
INTERNAL_CREATED_AT = 0
#: The state of a saved group, which is of use by itself and so worth copying.
SAVED_GROUP = " saved"
#: The state of the record that says how many members a chord has.
GROUP_SIZE = " size"
#: The state of a hot tier's tombstone, which refuses copies of a task that was forgotten.
FORGOTTEN = " forgotten"
#: The state of the tombstone that a delete leaves, which refuses the task's late writes. It has
#: the task's own id, and unlike the others it has optional fields.
DELETED = " deleted"


def digest(key: str) -> str:
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()


def internal_id(kind: str, key: str) -> str:
    """Return the id of the internal record of that kind for ``key``."""
    return _padded_id(kind, digest(key))


def sibling_id(kind: str, record_id: str) -> str:
    """Return the internal id of that kind for the same key as ``record_id``."""
    return _padded_id(kind, record_id.split("-")[1])


def _padded_id(kind: str, key_digest: str) -> str:
    return f"{kind}-{key_digest}".ljust(LONGEST_ID + 1, "-")


def internal_record(record_id: str, state: str, payload: bytes, ttl: float | None) -> Record:
    return new_record(record_id, state, payload, ttl)._replace(created_at=INTERNAL_CREATED_AT)


def is_internal(state: str) -> bool:
    return state.startswith(" ")


def is_internal_id(record_id: str) -> bool:
    return len(record_id) > LONGEST_ID


def is_chord_id(record_id: str) -> bool:
    """Return whether this is a workflow's record that nothing which scans a store wants."""
    kinds = "claim-", "note-", "callback-", "owner-", "wait-"
    return is_internal_id(record_id) and record_id.startswith(kinds)


def is_size_id(record_id: str) -> bool:
    return is_internal_id(record_id) and record_id.startswith("size-")
