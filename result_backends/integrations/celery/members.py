"""A chord's members: their reports, what a round notes of them, and the values for the callback."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from celery import states
from celery.exceptions import ChordError
from celery.result import ResultSet, allow_join_result, result_from_tuple

from result_backends._engine.engine import Engine
from result_backends._runtime import clock
from result_backends.codec.payload import Codec
from result_backends.integrations.celery.translation import celery_result


class Member(NamedTuple):
    """Holds one member's report."""

    task_id: str
    #: Its place in the header, and the time, which orders the members that were added later.
    place: int | None
    at: int
    state: str
    value: Any
    #: Whether its result is ignored, so that only this report has the value.
    is_ignored: bool = False

    @property
    def has_failed(self) -> bool:
        return self.state in states.PROPAGATE_STATES


class Finished(NamedTuple):
    """Stands for a member that has succeeded in an earlier round."""

    task_id: str
    place: int | None
    at: int
    #: Its value, as a list of one, if that is None or its result is ignored.
    kept: Sequence[Any]


class Note(NamedTuple):
    """Holds what a round knows beside its own reports."""

    #: How the header is nested, as ``GroupResult.as_tuple`` says, unless it is flat.
    shape: Any = None
    finished: Sequence[Finished] = ()
    #: The id of a member that was cancelled, and so will never report again.
    cancelled: str | None = None

    def after(self, reported: Sequence[Member]) -> Note:
        """Return the note for the round that follows these reports."""
        done = [
            Finished(*each[:3], [each.value] * (each.value is None or each.is_ignored))
            for each in reported
            if not each.has_failed
        ]
        cancelled = (each.task_id for each in reported if each.state == states.REVOKED)
        return Note(self.shape, [*self.finished, *done], next(cancelled, self.cancelled))

    def to_data(self) -> list[Any]:
        return [self.shape, list(map(list, self.finished)), self.cancelled]

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> Note:
        return cls(data[0], [Finished(*each) for each in data[1]], data[2])


def report_of(codec: Codec, request: Any, state: str, result: Any, is_ignored: bool) -> bytes:
    """Return a member's report as a payload."""
    index = getattr(request, "group_index", None)
    about = {"id": request.id, "state": state, "index": index, "at": clock.now()}
    about |= {"ignored": True} if is_ignored else {}
    return codec.encode(request.id, result, None, None, own=about)


def in_reports(codec: Codec, group_id: str, payloads: Sequence[bytes]) -> list[Member]:
    """Return the members that have made these reports, in the header's order."""
    members = []
    for payload in payloads:
        _, about = codec.details(group_id, payload)
        value = celery_result(about["state"], codec.result(about["id"], payload))
        who = about["id"], about["index"], about["at"], about["state"]
        members.append(Member(*who, value, "ignored" in about))
    return sorted(members, key=_order)


def _order(member: Member) -> tuple[float, int]:
    return math.inf if member.place is None else member.place, member.at


def first_missing(engine: Engine, finished: Sequence[Finished]) -> str | None:
    """Return the id of a member whose value is needed and is no longer stored, if there is one."""
    task_ids = [each.task_id for each in finished if not each.kept]
    heads = engine.read_many(task_ids, "retry", heads=True, fresh=True) if task_ids else {}
    stored = {task_id for task_id, head in heads.items() if head.state == states.SUCCESS}
    return next((task_id for task_id in task_ids if task_id not in stored), None)


def values_for_callback(app: Any, engine: Engine, members: list[Member], note: Note) -> list[Any]:
    """Return this round's values and those of earlier ones, or raise ``ChordError``."""
    everyone = sorted([*members, *_from_records(engine, note.finished)], key=_order)
    values = {member.task_id: member.value for member in everyone}
    if len(values) < len(everyone):  # so it has taken the place of one that was awaited
        raise ChordError("a member that had succeeded was run again")
    nested = list(_nested(app, result_from_tuple(note.shape, app), values)) if note.shape else []
    return nested + list(values.values())  # beside a shape, these came from add_to_chord


def _from_records(engine: Engine, finished: Sequence[Finished]) -> Iterator[Member]:
    task_ids = [each.task_id for each in finished if not each.kept]
    records = engine.read_many(task_ids, "group", fresh=True) if task_ids else {}
    for task_id, place, at, kept in finished:
        meta = engine.meta(task_id, records.get(task_id))
        if not (kept or meta.status == states.SUCCESS):
            raise ChordError(f"the value of {task_id} is no longer stored")
        yield Member(task_id, place, at, states.SUCCESS, kept[0] if kept else meta.result)


def _nested(app: Any, header: Any, values: dict[str, Any]) -> Iterator[Any]:
    for node in header.results:
        if isinstance(node, ResultSet):
            yield list(_nested(app, node, values))
        elif node.id in values:
            yield values.pop(node.id)
        else:
            with allow_join_result():
                yield node.get(timeout=app.conf.result_chord_join_timeout)
