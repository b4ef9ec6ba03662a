"""A store's identity: a random value that tells it from any other store, whatever its address.

It is an internal record that never expires, and is made when something first needs it.
"""

from __future__ import annotations

import secrets

from result_backends._engine import changes
from result_backends._engine.store import Store
from result_backends._model import internal_id

_RECORD_ID = internal_id("identity", "")
_STATE = " identity"


def stored_identity(store: Store) -> str | None:
    """Return the store's identity, or None if it has none yet. This is one attempt."""
    records = store.read([_RECORD_ID], True)
    return next((record.payload.decode() for record in records if record.state == _STATE), None)


def identity_of(store: Store) -> str:
    """Return the store's identity, 32 hex digits, and make one if need be. This is one attempt."""
    if identity := stored_identity(store):
        return identity
    ours = secrets.token_hex(16)
    change = changes.internal(_RECORD_ID, _STATE, ours.encode(), None, only=frozenset())
    (accepted,) = store.write([change])
    return ours if accepted else stored_identity(store) or ours
