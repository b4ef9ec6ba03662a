"""Building changes. Every ``Change`` that the library sends to a store is made here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from result_backends._engine import entries, lifetimes
from result_backends._engine.engine import Engine
from result_backends._model import (
    DELETED,
    FAILURE,
    FIRST_OPTIONAL,
    FORGOTTEN,
    LAST_ATTEMPT,
    LONGEST_FIELD,
    LONGEST_ID,
    MOST_TAGS,
    NO_OPTIONAL_FIELDS,
    OPTIONAL_FIELDS,
    PENDING,
    READY_STATES,
    REVOKED,
    STARTED,
    UNREADABLE,
    Change,
    Record,
    RunInfo,
    TaskId,
    check_id,
    check_state,
    check_states,
    check_tags,
    check_text,
    internal_record,
    last_write_time,
    new_record,
    new_token,
    time_to_live,
)
from result_backends._model.lifetimes import for_name, lasting, longest
from result_backends._model.past import delete_mark, joined, run_marks, token_mark, with_own_mark
from result_backends._model.unsent import LAST_UNSENT_SEQ, run_of_step, workflow_time_of
from result_backends._runtime import clock
from result_backends.codec.fields import (
    EXTRA_KEYS,
    error_type_of,
    fields_in,
    with_payload_fields,
)
from result_backends.codec.masking import masked_failure
from result_backends.codec.payload import Codec
from result_backends.errors import DecodeError, lacks_journal, lacks_tags
from result_backends.meta import DEFAULT

#: The shortest lifetime that every store takes, in seconds.
AT_ONCE = 0.001
#: Seconds that a deleted task's tombstone lasts. That outlasts a call's retries, and the time for
#: which Linux goes on sending what a closed socket held.
TOMBSTONE_LIFETIME = 120.0
#: The result of the REVOKED that stays when an operator deletes a task which may still run.
WAS_DELETED = "deleted by an operator"
_NO_STATES: frozenset[str] = frozenset()
#: The payload of a result of None, with no traceback and no extra.
_NOTHING = b"rb1 json - value 4\nnull"


class Terms(NamedTuple):
    """Holds what a run or an adapter says of a write, beyond the arguments of ``store_result``."""

    #: Optional fields of the record, by name. They win over those that ``extra`` shows. With
    #: ``created_at`` and ``run_started_at`` a first write says when its task was sent and began.
    fields: Mapping[str, Any] = {}
    #: Whether this write starts a run, or None to tell that from its state and result.
    starts: bool | None = None
    #: The states that it must not replace, or None for the setting ``final_states``.
    never: frozenset[str] | None = None
    if_run: int | None = None
    #: Whether it gets an entry in the journal, or None for the setting ``history``.
    history: bool | None = None
    #: Whether a state such as "success" is a custom one, as it is to Celery.
    exact_state: bool = False
    #: More items for ``extra``, which unlike the rest stay out of the journal.
    message: Mapping[str, Any] | None = None


_NO_TERMS = Terms()


# A task's writes.


def state(
    engine: Engine,
    task_id: TaskId,
    result: Any,
    state: str,
    traceback: str | None = None,
    name: str | None = None,
    extra: Mapping[str, Any] | None = None,
    expires: lifetimes.Wanted = DEFAULT,
    if_absent: bool = False,
    if_state: str | Iterable[str] | None = None,
    tags: str | Iterable[str] | None = None,
    terms: Terms = _NO_TERMS,
) -> Change:
    """Check and encode the arguments of one ``store_result``, and return its change."""
    task_id, checked, settings = check_id(task_id), check_state(state), engine.settings
    fields, starts, never, if_run, history, exact_state, message = terms
    state = state.strip() if exact_state else checked
    if name is not None:
        name = None if name == "" else check_text("a name", name, LONGEST_ID)
    if not (traceback is None or isinstance(traceback, str)):
        raise TypeError(f"a traceback is a string, not {type(traceback).__name__}")
    if not (extra is None or isinstance(extra, Mapping)):
        raise TypeError(f"extra is a dict, not {type(extra).__name__}")
    if if_absent and if_state is not None:
        raise ValueError("pass if_absent or if_state, not both")
    if tags is not None:
        fields = {**fields, "tags": _storable_tags(engine, tags)}
    ttl, by_name = settings.expires, None
    if settings.retention or not (expires is DEFAULT or expires is ttl):
        ttl, by_name = lifetimes.chosen(settings, expires, state, name)

    if state == FAILURE and not isinstance(result, BaseException):
        result, traceback = masked_failure(task_id, result, traceback, settings.pass_through)
    payload = engine.codec.encode(task_id, result, traceback, dict(extra) if extra else None)
    record = new_record(task_id, state, payload, ttl, name)
    if starts is None:  # where a failure is final, a task has only one run, from started_at
        starts = state == STARTED and result is None and FAILURE not in settings.final_states
    if fields or extra or starts or state == FAILURE:
        record = _with_fields(record, result, extra, fields, starts, engine.codec)

    never = settings.final_states if never is None else never
    only = _NO_STATES if if_absent else None if if_state is None else check_states(if_state)
    # An unknown id reads as PENDING, so it meets that condition too.
    create = if_run is None and (if_state is None or PENDING in (only or ()))
    # A later write makes up for lost progress, but not for a start that was meant as a lock.
    durable = state in READY_STATES or state in never or (if_absent and state == STARTED)
    terms_of_guard = never, only, create, None, False, None, if_run, None, durable, False
    change = tuple.__new__(Change, (record, ttl, *terms_of_guard, by_name))  # the quickest way
    if settings.history if history is None else history:
        change = with_entry(engine, change)
    if message:
        payload = engine.codec.encode(task_id, result, traceback, {**(extra or {}), **message})
        change = change._replace(record=record._replace(payload=payload))
    return change


def _storable_tags(engine: Engine, tags: str | Iterable[str]) -> tuple[str, ...]:
    checked, traits = check_tags(tags), engine.store.traits
    if checked and not traits.whole_records:
        raise lacks_tags(traits.name)
    return checked


def _with_fields(
    record: Record,
    result: object,
    extra: Mapping[str, Any] | None,
    fields: Mapping[str, Any],
    starts: bool,
    codec: Codec,
) -> Record:
    """Return the record with these optional fields, and those that its result and extra show."""
    given = {key: extra[key] for key in EXTRA_KEYS.intersection(extra)} if extra else {}
    given.update(fields)
    if codec.redacts:
        given |= _redacted(given, codec)
    given |= fields_in(given)
    if record.state == FAILURE:
        given["error_type"] = error_type_of(result)
    if starts:
        given["run_started_at"] = record.updated_at
    if began := fields.get("run_started_at"):
        record = record._replace(started_at=began)
    if sent_at := given.get("created_at"):
        given["first_made_at"] = record.created_at
        record = record._replace(created_at=min(sent_at, record.started_at or record.created_at))
    optional = map(given.get, OPTIONAL_FIELDS, NO_OPTIONAL_FIELDS)
    return tuple.__new__(Record, (*record[:FIRST_OPTIONAL], *optional))


def _redacted(fields: Mapping[str, Any], codec: Codec) -> dict[str, Any]:
    """Return the fields that hold users' text, as the setting ``redact`` leaves them."""
    clean = {key: codec.redacted(key, fields[key]) for key in EXTRA_KEYS if fields.get(key)}
    if fields.get("tags"):
        tags = codec.redacted("tags", list(fields["tags"]))
        texts = (str(tag)[:LONGEST_FIELD] for tag in (tags if isinstance(tags, list) else [tags]))
        clean["tags"] = tuple(dict.fromkeys(filter(None, texts)))[:MOST_TAGS]
    return clean


def with_entry(engine: Engine, change: Change) -> Change:
    """Return the change with an entry for the journal, which is added if it is accepted."""
    if engine.store.journal is None:
        raise lacks_journal(engine.store.traits.name)
    return change._replace(entry=entries.for_write(change.record, engine.settings.journal_limit))


def also_over(change: Change, old_state: str, before: int | None = None) -> Change:
    """Return the change, widened to records in that state, or to those from before a time."""
    only = None if change.only is None else change.only | {old_state}
    return change._replace(only=only, before=before)


def sparing(change: Change, old_state: str) -> Change:
    """Return the change, so that a record in that state refuses it."""
    return change._replace(never=change.never | {old_state})


def at_most(change: Change, ttl: float) -> Change:
    """Return the change with a lifetime of no more than so many seconds."""
    if change.ttl is not None and change.ttl <= ttl:
        return change
    return change._replace(record=with_lifetime(change.record, ttl), ttl=ttl)


def outlasting(change: Change, delay: float) -> Change:
    """Return the change with a lifetime that outlasts its task's delay, as a cancellation will."""
    ttl = lifetimes.past(change.ttl, delay)
    return change._replace(record=lasting(change.record, ttl), ttl=ttl)


def named(change: Change, head: Record | None) -> Change:
    """Return the change with the lifetime for this head's name, if that is to decide."""
    if change.by_name is None:
        return change
    ttl = for_name(change.by_name, head)
    return change._replace(record=lasting(change.record, ttl), ttl=ttl, by_name=None)


def late(engine: Engine, record: Record, ttl: float | None, never: frozenset[str]) -> Change:
    """Return the change that stores a record which was made earlier, such as a spooled one."""
    change = Change(with_own_mark(record._replace(source=None)), ttl, never)
    return with_entry(engine, change) if engine.settings.history else change


def timed(change: Change, behind: int) -> Change:
    """Return the change with its times by the store's clock, given how far ours is behind that."""
    record = change.record
    made_at = record.made_at or record.updated_at + behind
    past = record.past and record.past.replace(delete_mark(record.updated_at), delete_mark(made_at))
    record = record._replace(first_made_at=made_at, made_at=made_at, past=past)
    return change._replace(record=record)


def timed_as_known(engine: Engine, change: Change) -> Change:
    """Return the change as ``timed`` does, by what is known without asking the store."""
    skew = engine.store.skew(change.record.task_id, may_ask=False)
    return timed(change, skew.behind) if skew else change


# Writes over a record that has been read.


def if_unchanged(change: Change, record: Record | None) -> Change:
    """Return the change, guarded so that a store takes it only over exactly that record.

    With None, or a damaged record, it is taken only where there is no record.
    """
    if record is None or record.state == UNREADABLE:
        return change._replace(if_token=None, only=_NO_STATES, create=True, durable=True)
    return change._replace(if_token=record.token, create=False, durable=True)


def while_unchanged(change: Change, head: Record | None) -> Change:
    """Return the change, so that any record but this one refuses it, whatever else does."""
    return change._replace(if_token=head.token) if head else change._replace(only=_NO_STATES)


def late_over(change: Change, head: Record | None) -> Change:
    """Return the change as ``if_unchanged`` does, for a caller that has looked for a tombstone."""
    guarded = if_unchanged(change, head)
    if head is None:
        return sparing(guarded, DELETED)
    return guarded._replace(create=True) if head.state == DELETED else guarded  # it may expire


def if_still_running(change: Change, record: Record) -> Change:
    """Return the change, guarded so that a store takes it over that record or its run's progress.

    Where the record names no run, any write in the same state passes for progress.
    """
    only, if_run = frozenset({record.state}), record.run.id if record.run else None
    return change._replace(only=only, create=False, before=None, if_token=None, if_run=if_run)


def ending(
    engine: Engine,
    record: Record,
    new_state: str,
    result: object,
    provisional: bool = False,
    *,
    message: Mapping[str, Any] | None = None,
    expires: lifetimes.Wanted = DEFAULT,
) -> Change:
    """Return the change that ends another writer's task, if it is unchanged.

    The task keeps its extra, so ``record`` must have its payload, and by default its lifetime.
    Raises ``DecodeError`` if the extra would be lost.
    """
    if (extra := engine.meta(record.task_id, record).extra) and not engine.codec.storable([extra]):
        raise DecodeError(
            f"cannot keep the extra of {record.task_id!r}. "
            "Set serializer and max_result_bytes as its writer did"
        )
    last = with_payload_fields(record, engine.codec)
    fields = {"worker": last.worker, "queue": last.queue, "attempt": last.attempt}
    # A provisional failure is no news of the task, so it counts as old as the write before it.
    made_at = last_write_time(record) if provisional else None
    terms = Terms({**fields, "provisional": provisional, "made_at": made_at}, message=message)
    life = lifetimes.at_ending(engine.settings, record, new_state, expires)
    change = state(
        engine, record.task_id, result, new_state, extra=extra, expires=life, terms=terms
    )
    return if_unchanged(change, record)


def requeuing(engine: Engine, failure: Record) -> Change:
    """Return the change that turns a failure into PENDING, with no worker and no attempts yet."""
    old_extra = engine.meta(failure.task_id, failure).extra
    extra = {key: item for key, item in old_extra.items() if key not in EXTRA_KEYS - {"queue"}}
    terms = Terms({"queue": with_payload_fields(failure, engine.codec).queue})
    change = state(engine, failure.task_id, None, PENDING, extra=extra, terms=terms)
    return if_unchanged(change, failure)


def rewriting(old: Record, new: Record, ttl: float | None, durable: bool = True) -> Change:
    """Return the change that stores ``new`` exactly as it is, if the record is still ``old``.

    ``new`` must have its payload, and so cannot be made from a head.
    """
    change = Change(new._replace(source=None), ttl, verbatim=True)
    return if_unchanged(change, old)._replace(durable=durable)


def with_lifetime(record: Record, ttl: float | None) -> Record:
    """Return the record with an ``expires_at`` that is ``ttl`` seconds from now."""
    return record._replace(expires_at=None if ttl is None else clock.now() + round(ttl * 1e6))


def deleting(task_id: str, record: Record | None, *, lasts: bool, token: int = 0) -> Change:
    """Return the change that puts a tombstone in the place of a record, if that is unchanged.

    Unless it ``lasts``, the tombstone expires at once. ``token`` names the ``forget`` in its past.
    """
    ttl = TOMBSTONE_LIFETIME if lasts else AT_ONCE
    tombstone = internal_record(task_id, DELETED, _NOTHING, ttl)
    marks = [delete_mark(tombstone.updated_at), token_mark(token) if token else ""]
    if record:
        run = record.run
        if run and run.attempt == LAST_ATTEMPT:  # a message that is delivered again may still run
            run = run._replace(attempt=record.attempt or 0)
        elif run and run.seq == LAST_UNSENT_SEQ:  # and a step may still be ended unsent
            run = run._replace(seq=0)
        marks += map(token_mark, dict.fromkeys([record.token, record.first_token]))
        marks += run_marks(run), record.past or ""
    tombstone = tombstone._replace(past=joined(*marks), root_id=record and record.root_id)
    # With no record it is merged as any write is, and so keeps the past of an earlier tombstone.
    return if_unchanged(Change(tombstone, ttl, verbatim=record is not None, deletes=True), record)


def deleting_after(run: RunInfo, task_id: str, record: Record | None, *, lasts: bool) -> Change:
    """Return the change as ``deleting`` does, with a tombstone that refuses what precedes a run."""
    change = deleting(task_id, record, lasts=lasts)
    past = joined(run_marks(run), change.record.past)
    return change._replace(record=change.record._replace(past=past))


def bare_cancellation(engine: Engine, deleted: Record) -> Change:
    """Return the change that keeps a task from running, once its record has been deleted."""
    run = deleted.run and RunInfo(new_token(), deleted.run.series, LAST_ATTEMPT, 0)
    if workflow_at := workflow_time_of(deleted):  # whose series is that of every later sending too
        run = run_of_step(workflow_at, LAST_UNSENT_SEQ)
    terms = Terms({"run": run}, history=False)
    life = engine.settings.lifetime(REVOKED, deleted.name)
    if lifetimes.outlasts_its_state(engine.settings, deleted):
        life = longest([life, time_to_live(deleted)])  # it may be due after a long delay
    return state(
        engine, deleted.task_id, WAS_DELETED, REVOKED, expires=life, if_absent=True, terms=terms
    )


def over_any(deletion: Change) -> Change:
    """Return the deletion with no guard, so that it replaces whatever record it finds."""
    return deletion._replace(if_token=None, only=None, create=True, verbatim=True)


def refusing(deletion: Change, tokens: Iterable[int]) -> Change:
    """Return the deletion with a tombstone whose newest marks refuse these writes."""
    past = deletion.record.past or ""
    for mark in reversed(list(map(token_mark, tokens))):
        past = mark + past.replace(mark, "")
    return deletion._replace(record=deletion.record._replace(past=joined(past)))


# Copies, and the library's own records.


def copying(
    record: Record,
    ttl: float | None,
    never: frozenset[str] = _NO_STATES,
    *,
    before: int | None = None,
    in_place: bool = False,
) -> Change:
    """Return the change that stores another store's record as it is, over an older one only.

    ``before`` says what counts as older, in place of the record's own time. With ``in_place`` the
    record is merged as any write is, so that the stored one keeps its journal.
    """
    before = record.updated_at if before is None else before
    return Change(record, ttl, never, before=before, verbatim=not in_place)


def caching(record: Record, ttl: float | None) -> Change:
    """Return the change that puts a copy in a hot tier, unless the task has been forgotten."""
    # It also replaces a copy of the same age, since ``rewriting`` keeps a record's times.
    change = copying(record, ttl, frozenset({FORGOTTEN}), before=record.updated_at + 1)
    return change._replace(durable=False)


def tombstone(record_id: str, ttl: float) -> Change:
    """Return the change that makes a hot tier refuse copies of a task for a while."""
    return Change(new_record(record_id, FORGOTTEN, b"", ttl), ttl, verbatim=True)


def internal(
    record_id: str,
    record_state: str,
    payload: bytes,
    ttl: float | None,
    *,
    only: frozenset[str] | None = None,
    durable: bool = True,
) -> Change:
    """Return the change that stores one of the library's own records.

    With ``only`` it replaces no state but those. It always creates a record that is absent.
    """
    record = internal_record(record_id, record_state, payload, ttl)
    return Change(record, ttl, only=only, durable=durable)
