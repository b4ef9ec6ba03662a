"""Finding a workflow's tasks without a scan.

Each workflow has a sorted set of its tasks' ids, but for the root's. A task's score is when its
record ends. It is entered before that record is written, so the set may name a task that is not
there, and never lacks one that is. A user with no right to such keys goes without.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from redis.exceptions import NoPermissionError

from result_backends._model import digest
from result_backends._runtime import clock
from result_backends.stores._shared.packing import from_utf8, utf8
from result_backends.stores.redis import transactions
from result_backends.stores.redis.connections import checked
from result_backends.stores.redis.keyspace import Keyspace, script_call, send
from result_backends.stores.redis.scripts import ENLIST, milliseconds

#: A task's id, its root's, and its record's lifetime.
Step = tuple[str, str, float | None]

#: Seconds for which a member outlasts its score, since writers' clocks may differ.
_GRACE = 86_400


def _key(keyspace: Keyspace, root_id: str) -> bytes:
    return keyspace.group_prefix + b"w" + digest(root_id)[:32].encode()


def enter(keyspace: Keyspace, steps: Iterable[Step]) -> None:
    """Put tasks in their workflows' sets, and remove the members that have long expired."""
    by_root = defaultdict[str, list[tuple[str, float]]](list)
    for task_id, root_id, ttl in steps:
        by_root[root_id].append((task_id, float("inf") if ttl is None else ttl))
    now = clock.now() / 1e6
    for root_id, tasks in by_root.items():
        key, oldest = _key(keyspace, root_id), b"%d" % (now - _GRACE)
        members = [
            part for task_id, ttl in tasks for part in (b"%.0f" % (now + ttl), utf8(task_id))
        ]
        longest = max(ttl for _, ttl in tasks)
        lifetime = None if longest == float("inf") else longest + 1
        call = script_call(ENLIST, [key], [oldest, milliseconds(lifetime), *members])
        instead = partial(
            transactions.enlist, key=key, members=members, oldest=oldest, ttl=lifetime
        )
        with suppress(NoPermissionError):
            transactions.run_either(keyspace, ENLIST, call, instead, None)


def remove(keyspace: Keyspace, steps: Iterable[Step]) -> None:
    """Take deleted tasks out of their sets. One that stays is only passed over."""
    commands = [(b"ZREM", _key(keyspace, root_id), utf8(task_id)) for task_id, root_id, _ in steps]
    send(keyspace.servers.get(), commands)


def task_ids(keyspace: Keyspace, root_id: str) -> list[str] | None:
    """Return the ids in a workflow's set, or None if this user may not read it."""
    with suppress(NoPermissionError):
        (found,) = checked(send(keyspace.begin(), [(b"ZRANGE", _key(keyspace, root_id), 0, -1)]))
        return list(map(from_utf8, found))
    return None
