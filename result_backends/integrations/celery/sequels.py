"""Making sure that what follows a task runs once, though a retry may send it a second time.

A run that counts as failed may have sent its next step or a link, or may yet do so. Each such
sequel has a key, which its messages carry. The first to write the key's mark decides: the worker
that begins one of those messages, or the retry that makes them void. While tasks succeed, marks
are seldom read and more seldom written.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import SUCCESS, internal_id
from result_backends._runs import messages

_BEGUN, _VOID = " begun", " void"
#: The places of a task's chord and chain among its sequels. Its links come after these.
CHORD, CHAIN = range(2)


def of(request: Any) -> dict[int, Any]:
    """Return by its place each signature that Celery sends once a task has returned."""
    found = dict(enumerate(request.callbacks or (), CHAIN + 1))
    return found | {CHAIN: request.chain[-1]} if request.chain else found


def places_in(request: Any) -> set[int]:
    """Return the place of each of a task's sequels. Nothing begins its chord, which has rounds."""
    return {*of(request), *[CHORD] * bool(request.chord)}


def leave_out(request: Any, places: Collection[int]) -> None:
    """Keep Celery from sending the sequels in these places."""
    if places:
        left = {place: each for place, each in of(request).items() if place not in places}
        request.chain = request.chain if left.pop(CHAIN, None) else []
        request.callbacks = list(left.values())


def key(series: int, place: int) -> int:
    """Return the key of a sequel, given the series of the message that it follows."""
    return series + place


def _mark_id(sequel: int) -> str:
    return internal_id("sequel", str(sequel))


def _settle(engine: Engine, sequel: int, mark: str) -> bool:
    """Give a sequel this mark, unless it has the other. Return whether it now has this one."""
    ttl = messages.lifetime(engine, 0)
    change = changes.internal(_mark_id(sequel), mark, b"", ttl, only=frozenset({mark}))
    return bool(engine.write(change, "retry"))


def note_gone_on(engine: Engine, series: int) -> None:
    """Mark a chain as begun, where that is known from elsewhere."""
    _settle(engine, key(series, CHAIN), _BEGUN)


def void_among(engine: Engine, series: int, places: Iterable[int]) -> set[int]:
    """Return those of these places whose sequels a retry has taken over."""
    by_id = {_mark_id(key(series, place)): place for place in places}
    marks = engine.read_many(list(by_id), "retry", heads=True, fresh=True) if by_id else {}
    return {by_id[mark_id] for mark_id, mark in marks.items() if mark.state == _VOID}


def take_over(engine: Engine, series: int, places: Iterable[int]) -> set[int]:
    """Make a failed run's sequels void. Return the places of those that have begun instead."""
    return {place for place in places if not _settle(engine, key(series, place), _VOID)}


def may_begin(engine: Engine, sequel: int, sender_id: str | None) -> bool:
    """Return whether a worker is to run a sequel's message. If so, no retry will send it again."""
    task_ids = [_mark_id(sequel), *filter(None, [sender_id])]
    heads = engine.read_many(task_ids, "retry", heads=True, fresh=True)
    if mark := heads.get(_mark_id(sequel)):
        return mark.state == _BEGUN
    has_succeeded = any(sender.state == SUCCESS for sender in heads.values())
    return has_succeeded or _settle(engine, sequel, _BEGUN)
