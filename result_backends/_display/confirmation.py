"""The field in which a confirmation page carries the tasks that it showed.

It holds all that the action needs, so any web process can take the form. It is not signed, because
it allows nothing that its sender could not confirm anyway.
"""

from __future__ import annotations

import base64
import time
import zlib
from collections.abc import Sequence
from itertools import islice

import msgpack

from result_backends._actions import reruns
from result_backends._actions.targets import Action, RunIdentity, Target
from result_backends._engine.engine import Engine
from result_backends._model import check_id, check_text, digest
from result_backends._search.walking import batched

MOST_TASKS = 10_000
#: The most characters. With the rest of its form it stays under 1 MiB, nginx's default limit.
LONGEST_FIELD = 1_000_000
_LONGEST_UNPACKED = 1500 * MOST_TASKS
_NO_RUN: tuple[int | None, ...] = (None,) * len(RunIdentity._fields)
_VALUES_OF_A_TASK = 4 + len(_NO_RUN)


def _store_of(engine: Engine) -> str:
    store = engine.store
    return digest(f"{store.address() or store.uri()} {engine.settings.namespace}")[:16]


def pack(engine: Engine, action: Action, targets: Sequence[Target]) -> str:
    """Return the field. Its values are not nested, so that ``unpack`` can bound their number."""
    values: list[object] = [action, _store_of(engine), time.time(), len(targets)]
    for each in targets:
        values += each.task_id, each.state, each.token, each.updated_at, *(each.run or _NO_RUN)
    data = b"".join(map(msgpack.Packer(unicode_errors="surrogatepass").pack, values))
    return base64.urlsafe_b64encode(zlib.compress(data)).decode()


def unpack(engine: Engine, action: Action, field: str) -> list[Target]:
    """Return the tasks that were confirmed for this action and store, or raise ``ValueError``."""
    values = msgpack.Unpacker(unicode_errors="surrogatepass", max_array_len=0, max_map_len=0)
    try:
        packed = base64.urlsafe_b64decode(field)
        values.feed(zlib.decompressobj().decompress(packed, _LONGEST_UNPACKED))
        confirmed, store, made_at, count = islice(values, 4)
        age = time.time() - made_at
        rows = islice(batched(values, _VALUES_OF_A_TASK), MOST_TASKS)
        targets = {row[0]: _target(*row) for row in rows}
        is_whole = confirmed == action and len(targets) == count
    except (OverflowError, TypeError, ValueError, zlib.error):
        is_whole = False
    if not is_whole:
        raise ValueError("the action has not been confirmed. Choose its tasks again")
    if store != _store_of(engine):
        raise ValueError("this confirmation was made for another store. Choose the tasks again")
    if age > reruns.LIFETIME:
        raise ValueError("this confirmation is over an hour old. Choose the tasks again")
    return list(targets.values())


def _target(task_id: str, state: str, token: int, updated_at: int, *of_run: int) -> Target:
    run = None if of_run == _NO_RUN else RunIdentity(*of_run)
    if not all(type(each) is int for each in (token, updated_at, *(run or ()))):
        raise TypeError("expected whole numbers")
    state = check_text("a state", state, _LONGEST_UNPACKED)
    return Target(check_id(task_id), state, token, updated_at, run)
