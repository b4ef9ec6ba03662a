"""The messages of running tasks, which a sweep needs if their worker dies.

Each is a record apart, under its run's id. In the task's own record it would be sent again with
every progress, and copied into the journal.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from result_backends._engine import changes
from result_backends._engine.batches import read_batches
from result_backends._engine.engine import Engine
from result_backends._engine.lifetimes import Wanted
from result_backends._model import FAILURE, Change, internal_id
from result_backends._retention import Fallback
from result_backends.errors import DecodeError, EncodeError

_KEPT, _ENDED, _TAKEN = " message", " ended", " taken"
#: The most bytes of a message. Every store takes that much.
_LARGEST = 2**19
#: Seconds for which a message is kept if some results do not expire.
_LONGEST_LIFE = 30 * 86400.0
#: Seconds for which a message is left to whoever has taken it.
_TAKEN_FOR = 60.0


class Message(NamedTuple):
    """Holds what is needed to fail a task in its worker's place."""

    #: What the failure's ``extra`` gains, such as the arguments. It has been through ``redact``.
    extra: dict[str, Any]
    #: What the task system does after a failure, in a form of its own.
    then: dict[str, Any]
    #: The failure's lifetime in seconds, as a list of one, or empty to leave it to the sweep.
    expires: Sequence[float | None] = ()


def lifetime(engine: Engine, lease: float) -> float:
    """Return the seconds for which a dead worker's messages, and its list of them, are kept."""
    settings = engine.settings
    return max(settings.longest_lifetime() or _LONGEST_LIFE, settings.expires or 0, 10 * lease)


def failure_lifetime(engine: Engine, name: str | None, wanted: Wanted) -> list[float | None]:
    """Return a message's ``expires``, so that a sweep without this worker's settings obeys them."""
    settings = engine.settings
    if rule := settings.retention.rule_for(FAILURE, name, settings.expires):
        return [rule.expires]
    return [wanted.seconds] if isinstance(wanted, Fallback) else []


def _id(run_id: int) -> str:
    return internal_id("message", str(run_id))


def keeping(
    engine: Engine, run_id: int, message: Message, lease: float, room: float = math.inf
) -> Change | None:
    """Return the change that stores a message, or None if that is too large.

    A message that takes more bytes than ``room`` goes without its ``extra``.
    """
    for each, most in (message, min(room, _LARGEST)), (message._replace(extra={}), _LARGEST):
        with suppress(EncodeError):
            payload = engine.codec.unredacted().encode("a message", list(each), None, None)
            if len(payload) <= most:
                ttl = lifetime(engine, lease)
                return changes.internal(_id(run_id), _KEPT, payload, ttl, durable=False)
    return None


def keep_unless_known(engine: Engine, payloads: Mapping[int, bytes], lease: float) -> None:
    """Store each payload of ``keeping`` under its run id, unless that has a message or a mark."""
    ttl = lifetime(engine, lease)
    new = [changes.internal(_id(k), _KEPT, v, ttl, only=frozenset()) for k, v in payloads.items()]
    engine.write_many(new, "store_result")


def kept(engine: Engine, run_ids: Sequence[int]) -> set[int]:
    """Return those of these runs that have a message."""
    by_id = {_id(run_id): run_id for run_id in run_ids}
    found = engine.read_many(list(by_id), "fail_stuck", heads=True, fresh=True) if by_id else {}
    return {by_id[key] for key, head in found.items() if head.state == _KEPT}


def read(engine: Engine, run_id: int) -> Message | None:
    """Return a run's message, if it has one that this process can decode."""
    if (stored := engine.read(_id(run_id), "fail_stuck")) and stored.state == _KEPT:
        with suppress(DecodeError):
            return Message(*engine.codec.result("a message", stored.payload))
    return None


def take(engine: Engine, run_id: int) -> bool:
    """Return whether the caller is the only one to act on a message, for the next minute."""
    lock = internal_id("taken", str(run_id))
    change = changes.internal(lock, _TAKEN, b"", _TAKEN_FOR, only=frozenset())
    return bool(engine.write(change, "fail_stuck"))


def drop(engine: Engine, run_ids: Sequence[int]) -> None:
    for batch in read_batches(engine.store, list(map(_id, run_ids))):
        engine.delete_stored(batch, "store_result")


def end(engine: Engine, run_ids: Sequence[int], lease: float) -> None:
    """Replace these runs' messages with a mark, so that a copy which is on its way is refused."""
    ttl = lifetime(engine, lease)
    engine.write_many([changes.internal(_id(k), _ENDED, b"", ttl) for k in run_ids], "store_result")
