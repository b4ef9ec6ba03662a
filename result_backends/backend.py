"""``Backend``: the calls that every store answers alike."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, TypedDict, TypeVar, Unpack
from uuid import UUID

from result_backends import urls
from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.health import start_check
from result_backends._engine.hook_store import HookStore, OwnRetries, implemented_capabilities
from result_backends._engine.hooks import Hooks
from result_backends._engine.layers import for_engine, with_order
from result_backends._engine.options import CallOptions
from result_backends._engine.proxy import pinned, unproxied
from result_backends._engine.requests import REFUSED
from result_backends._journal import journal, streaming
from result_backends._journal.thinning import Thinning
from result_backends._model import (
    FAILURE,
    RETRY,
    REVOKED,
    STARTED,
    SUCCESS,
    TaskId,
    check_id,
    check_ids,
)
from result_backends._opening.celery_names import from_celery_names
from result_backends._opening.opening import open_tiers, tiers_of
from result_backends._runs.keeper import Keeper
from result_backends._runs.queued import Queued
from result_backends._search import listing, statistics, timings
from result_backends._search.filters import Filters, MoreFilters, select
from result_backends._spool import attach_spool, with_backlog
from result_backends._upkeep import purging, sweeping
from result_backends._waiting import waiting
from result_backends._waiting.watcher import Watcher
from result_backends._workflows import reading
from result_backends.codec.tracebacks import format_traceback
from result_backends.errors import ConfigurationError
from result_backends.meta import (
    DEFAULT,
    Duration,
    Entry,
    Expires,
    FailureGroup,
    Health,
    Moment,
    Page,
    Stats,
    TaskMeta,
    Workflow,
    Write,
)
from result_backends.settings import (
    BackendOptions,
    OpenOptions,
    RetryOptions,
    overridden_by_query,
    read_settings,
    split_query,
)

if TYPE_CHECKING:
    from result_backends._runs.task import RunningTask

B = TypeVar("B", bound="Backend")
F = TypeVar("F", bound=Callable[..., Any])

#: The default of ``fail_stuck``, which it can tell from the same states given by a caller.
USUAL_STATES = (STARTED,)


class WriteOptions(TypedDict, total=False):
    """The keywords of ``store_result``."""

    name: str | None
    extra: Mapping[str, Any] | None
    expires: Expires
    if_absent: bool
    if_state: str | Iterable[str] | None
    tags: str | Iterable[str] | None


class Backend(Hooks):
    """Keeps the state and result of tasks. Safe for threads and fork.

    Open one with ``Backend.from_url``. To add a store, subclass this and implement ``_write``,
    ``_read`` and ``_delete``.

    Every call retries transient faults for up to ``call_timeout``, and then raises a
    ``BackendError``. A bad argument is a plain ``TypeError`` or ``ValueError``.
    """

    #: A view that ``using`` has returned keeps the backend behind it here, and its settings.
    rb_view_of: tuple[Backend, RetryOptions] | None = None

    def __init__(
        self, url: str | urls.URL | None = None, **settings: Unpack[BackendOptions]
    ) -> None:
        self._rb_url = None if url is None else urls.parse(url)
        self._rb_settings = settings
        from_query, rest = split_query(
            self._rb_url or urls.URL(self.store_name), self._store_settings
        )
        checked = read_settings({**from_query, **settings}, self._store_settings)
        self.url = replace(rest, password=checked.password or rest.password)
        store = with_order(HookStore(self, from_url=url is not None), lambda: self.settings)
        self.rb_engine = Engine(for_engine(store, checked), OwnRetries(self), checked)
        attach_spool(self.rb_engine)

    @classmethod
    def from_url(cls, url: urls.Location | None = None, **settings: Unpack[OpenOptions]) -> Backend:
        """Open the backend that ``url`` names. Does no I/O. Keywords win over the URL's query.

        It may also be the ``Path`` of a SQLite file, or SQLAlchemy's or Pydantic's URL object.
        With no URL it is ``$RESULT_BACKEND_URL``, or else ``sqlite:///results.db``. Called on a
        subclass of the URL's store, it returns an instance of that subclass.

        Raises ``ConfigurationError`` for a bad URL or setting, or a missing driver.
        """
        return _replaying(open_tiers(tiers_of(url), settings, cls))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **settings: Unpack[OpenOptions]) -> Backend:
        """Open the backend that a mapping names in Celery's words, such as ``result_backend``.

        The query of that URL wins over the mapping, and keywords over both.
        """
        if not isinstance(config, Mapping):
            raise ConfigurationError("from_config takes a mapping; for a URL use from_url")
        config = {str(key).lower().removeprefix("celery_"): item for key, item in config.items()}
        tiers = tiers_of(config.get("result_backend", config.get("result_backend_url")))
        given = overridden_by_query(from_celery_names(config, tiers), tiers[-1])
        return _replaying(open_tiers(tiers, {**given, **settings}, cls))

    @property
    def capabilities(self) -> frozenset[str]:
        """Any of the words listing, push, groups, leases, journal and tags."""
        return implemented_capabilities(self)

    def as_uri(self) -> str:
        """Return the URL, without its password."""
        return (self._rb_url or self.url).render()

    def using(self, **policy: Unpack[RetryOptions]) -> Self:
        """Return a view with other retry settings, on the same connections. It costs no I/O.

        ``backend.using(call_timeout=0.5)`` suits a web request that must not wait out an outage.
        Closing a view closes the backend. Raises ``ConfigurationError`` for any other setting.
        """
        limit = self.settings.overridden(policy).call_timeout if "call_timeout" in policy else None
        view = with_engine(self, self.rb_engine.using(CallOptions(policy, limit)))
        view.rb_view_of = self, policy
        return view

    def store_result(
        self,
        task_id: TaskId,
        result: Any,
        state: str,
        traceback: str | None = None,
        *,
        name: str | None = None,
        extra: Mapping[str, Any] | None = None,
        expires: Expires = DEFAULT,
        if_absent: bool = False,
        if_state: str | Iterable[str] | None = None,
        tags: str | Iterable[str] | None = None,
    ) -> bool:
        """Store a task's state and result in one atomic write. A final state is never replaced.

        Args:
            task_id: 1 to 255 characters, or a UUID.
            result: A value or an exception.
            state: A standard state in any letter case, or one of your own.
            traceback: Text to keep with a failure.
            name: What kind of task it is. It is kept until a write gives another.
            extra: Any further facts. They replace those of the write before.
            expires: How long the record lives, in place of the setting. None is for ever.
            if_absent: Write only if there is no record.
            if_state: Write only over this state, or one of these. No record counts as PENDING.
            tags: Up to 32 words to find the task by. They are kept until a write gives others.

        Returns:
            False if the write was refused. With the setting ``spool``, True may mean that the
            write waits on disk for a store that is down.

        Raises:
            EncodeError: The value cannot be stored. The old record is as it was.
            BackendStoreError: The store failed, and retries did not help.
        """
        engine = self.rb_engine
        change = changes.state(
            engine,
            task_id,
            result,
            state,
            traceback,
            name,
            extra,
            expires,
            if_absent,
            if_state,
            tags,
        )
        return engine.write(change, "store_result") is not REFUSED

    def mark_as_started(
        self, task_id: TaskId, result: Any = None, **options: Unpack[WriteOptions]
    ) -> bool:
        """Store STARTED, with any progress as ``result``. The rest is as in ``store_result``."""
        return self.store_result(task_id, result, STARTED, **options)

    def mark_as_done(
        self, task_id: TaskId, result: Any = None, **options: Unpack[WriteOptions]
    ) -> bool:
        """Store SUCCESS, with the task's value. The rest is as in ``store_result``."""
        return self.store_result(task_id, result, SUCCESS, **options)

    def mark_as_failure(
        self,
        task_id: TaskId,
        exc: Any,
        traceback: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> bool:
        """Store FAILURE, with the task's error. The rest is as in ``store_result``.

        The traceback defaults to the exception's own.
        """
        return self.store_result(task_id, exc, FAILURE, format_traceback(exc, traceback), **options)

    def mark_as_retry(
        self,
        task_id: TaskId,
        exc: Any = None,
        traceback: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> bool:
        """Store RETRY, with the error of the last try. The rest is as in ``mark_as_failure``."""
        return self.store_result(task_id, exc, RETRY, format_traceback(exc, traceback), **options)

    def mark_as_revoked(
        self, task_id: TaskId, reason: str | None = None, **options: Unpack[WriteOptions]
    ) -> bool:
        """Store REVOKED, with ``reason`` as its result. The rest is as in ``store_result``."""
        return self.store_result(task_id, reason, REVOKED, **options)

    def store_many(self, writes: Iterable[Write]) -> list[bool]:
        """Apply many writes, in batches. Each is atomic, and those to one id apply in order.

        Returns:
            For each write, False if it was refused.

        Raises:
            EncodeError: A value cannot be stored. All are encoded before any is sent.
            BackendStoreError: The store failed. The error's ``outcomes`` say how far it came.
        """
        engine = self.rb_engine
        batch = []
        for write in writes:
            if not isinstance(write, Write):
                raise TypeError(f"store_many takes Write objects, not {type(write).__name__}")
            batch.append(changes.state(engine, **vars(write)))
        return [result is not REFUSED for result in engine.write_many(batch, "store_many")]

    def get_task_meta(self, task_id: TaskId, *, payload: bool = True) -> TaskMeta:
        """Read a task's state. An unknown or expired id is PENDING, with ``exists`` False.

        With ``payload=False`` a large result stays on the server, and asking the meta for its
        result, traceback or extra raises ``DecodeError``.

        Raises ``BackendGetMetaError`` if the store fails.
        """
        engine, task_id = self.rb_engine, check_id(task_id)
        if not payload:
            return engine.states([task_id], "get_task_meta")[task_id]
        record = engine.read(task_id, "get_task_meta")
        return TaskMeta(task_id, record, engine.codec, engine.store.traits.name)

    def get_many(self, task_ids: Iterable[TaskId], *, payload: bool = True) -> dict[str, TaskMeta]:
        """Read many tasks, in batches. Returns a meta for every id, in the order given.

        Raises ``BackendGetMetaError`` if the store fails. Its ``outcomes`` hold what was read.
        """
        engine, ids = self.rb_engine, check_ids(task_ids)
        if not payload:
            return engine.states(ids, "get_many")
        return engine.metas(ids, engine.read_many(ids, "get_many"))

    def forget(self, task_id: TaskId) -> None:
        """Delete the record, final or not, so that the id can be used again.

        Writes of it that this process is still retrying, or has spooled, are dropped too.
        """
        self.rb_engine.delete([check_id(task_id)], "forget")

    def wait(self, task_id: TaskId, timeout: Duration | None = None) -> TaskMeta:
        """Block until the task is ready, and return its meta. An outage does not end the wait.

        Raises:
            WaitTimeout: ``timeout`` has passed. None means no limit.
            BackendGetMetaError: The store's fault is permanent, such as a wrong password.
        """
        (meta,) = self.as_completed([task_id], timeout)
        return meta

    def as_completed(
        self, task_ids: Iterable[TaskId], timeout: Duration | None = None
    ) -> Generator[TaskMeta, None, None]:
        """Yield each distinct task once it is ready. Raises as ``wait`` does.

        ``timeout`` is for all of them, and counts from this call.
        """
        wait = waiting.Wait(self.rb_engine, check_ids(task_ids), timeout, follow=False)
        return waiting.readings(wait)

    def watch(
        self, task_id: TaskId, timeout: Duration | None = None
    ) -> Generator[TaskMeta, None, None]:
        """Yield each change that is seen, up to the ready state. Raises as ``wait`` does.

        Of two changes in quick succession, the first may be missed.
        """
        wait = waiting.Wait(self.rb_engine, [check_id(task_id)], timeout, follow=True)
        return waiting.readings(wait)

    def claim(
        self, task_id: TaskId, *, lease: Duration = 30, name: str | None = None
    ) -> RunningTask | None:
        """Store STARTED and take the task, unless it is final or a live run holds it.

        Use the run in a ``with`` block, which renews its lease. Once anyone else has written or
        forgotten the task, the run's own writes are refused.

        Args:
            task_id: It need not have a record. One that it has keeps its ``extra``.
            lease: How long after this process dies another may take the task over.
            name: As in ``store_result``.

        Raises:
            BackendStoreError: The store failed, and retries did not help.
            UnsupportedOperation: The store has no leases.
        """
        from result_backends._runs.task import claim  # here, since it needs asyncio

        return claim(self.rb_engine, task_id, lease, name)

    def once(
        self,
        *,
        key: Callable[..., str | int | UUID],
        name: str | None = None,
        lease: Duration = 30,
        timeout: Duration | None = None,
        expires: Expires = DEFAULT,
        returns: Any = DEFAULT,
    ) -> Callable[[F], F]:
        """Decorate a function, so that it runs for one caller of a key and all get its value.

        An error reaches those who were waiting, and the next call runs it again. The same key with
        other arguments raises ``KeyConflict``. It takes coroutine functions too.

        Args:
            key: Takes the function's arguments, and returns the key.
            name: The task's id is ``<name>:<key>``. By default it is the function's dotted name.
            lease: How long after the runner's process dies a waiter takes over.
            timeout: How long a caller waits for another, before it raises ``WaitTimeout``.
            expires: How long the value is kept, in place of the setting. None is for ever.
            returns: The type to give the value back as, as in ``TaskMeta.unwrap``.
        """
        from result_backends._runs import once  # here, since it needs asyncio

        terms = once.read_terms(self.rb_engine, key, name, lease, timeout, expires, returns)
        return partial(once.decorate, lambda: self.rb_engine, terms)

    def emit(self, task_id: TaskId, value: Any) -> bool:
        """Add an item of up to 1 MiB to the task's journal. False if it is absent or ready.

        Raises as ``store_result`` does, or ``UnsupportedOperation`` if the store has no journal.
        """
        return journal.emit(self.rb_engine, task_id, value)

    def history(self, task_id: TaskId) -> list[Entry]:
        """Return the task's items, and with ``history=True`` its states, the oldest first."""
        with self.rb_engine.traced("history"):
            return journal.history(self.rb_engine, task_id)

    def stream(
        self, task_id: TaskId, after: int | None = None, timeout: Duration | None = None
    ) -> Generator[Entry, None, None]:
        """Yield every entry of the journal, in order, until the task is ready or gone.

        ``after`` is the ``seq`` of the last entry that the caller has. Without it, the stream
        waits for a task that has no record yet. Raises as ``wait`` does.
        """
        return streaming.entries(streaming.Stream(self.rb_engine, task_id, after, timeout))

    def list_tasks(
        self,
        *,
        state: str | Iterable[str] | None = None,
        name: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        limit: int = 100,
        cursor: str | None = None,
        payload: bool = True,
        **filters: Unpack[MoreFilters],
    ) -> Page:
        """Return a page of tasks, newest first.

        Args:
            state: Only this state, or these.
            name: Only tasks with exactly this name.
            since: Only tasks created at or after this time. A naive time is UTC. Also an age,
                such as ``"1h"`` or a timedelta, ISO 8601 text, or a Unix time.
            until: Only tasks created before this time.
            limit: The most on a page, up to 10,000.
            cursor: The ``next_cursor`` of the page before.
            payload: False leaves the results out, as in ``get_task_meta``.
            tag: Only tasks with this tag.
            name_like: Only names that match, where ``*`` stands for any text.
            error_type: Only failures with this class of error, such as ``"KeyError"``.
            worker: Only tasks whose last write named this worker.
            queue: The same, for a queue.
            root_id: Only the tasks of the workflow that has this root, which is among them.
            finished_since: Only tasks that became ready at or after this time.
            finished_until: Only tasks that became ready before this time.

        Raises:
            UnsupportedOperation: The store cannot list its records.
        """
        with self.rb_engine.traced("list_tasks"):
            wanted = select(
                {"state": state, "name": name, "since": since, "until": until, **filters}
            )
            payloads: Literal["all", "none"] = "all" if payload else "none"
            return listing.list_tasks(self.rb_engine, wanted, limit, cursor, payloads)

    def workflow(self, task_id: TaskId, *, payload: bool = True) -> Workflow:
        """Read the workflow that has this task: its first task, and all that descend from that.

        ``payload`` is as in ``get_task_meta``. Raises as ``list_tasks`` does.
        """
        with self.rb_engine.traced("workflow"):
            return reading.read(self.rb_engine, check_id(task_id), payload)

    def count_tasks(self, **filters: Unpack[Filters]) -> int:
        """Count the tasks that ``list_tasks`` would give with these filters."""
        with self.rb_engine.traced("count_tasks"):
            return sum(statistics.count_states(self.rb_engine, select(filters)).values())

    def stats(
        self,
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        every: Duration | None = None,
    ) -> list[Stats]:
        """Count each name's tasks by state, with the median and 95th percentile of their times.

        ``since`` and ``until`` go by the time of creation. With ``every``, such as ``"1h"``, each
        name has a row for each such step that holds a task. Counts are exact. For a name with over
        5,000 tasks the times come from a sample, and say so.
        """
        with self.rb_engine.traced("stats"):
            wanted = select({"since": since, "until": until})
            return timings.stats(self.rb_engine, wanted, timings.read_step(every))

    def failures(
        self, *, since: Moment | None = None, until: Moment | None = None
    ) -> list[FailureGroup]:
        """Group the tasks that failed in that time by name and class of error, the most first."""
        with self.rb_engine.traced("failures"):
            wanted = select({"finished_since": since, "finished_until": until})
            return statistics.failures(self.rb_engine, wanted)

    def count_by_state(self) -> dict[str, int]:
        """Count the tasks in each state. Raises ``UnsupportedOperation`` as ``list_tasks`` does."""
        with self.rb_engine.traced("count_by_state"):
            return listing.count_by_state(self.rb_engine)

    def fail_stuck(
        self, older_than: Duration | None = None, states: str | Iterable[str] = USUAL_STATES
    ) -> list[str]:
        """Fail the tasks whose worker has died, or that have had no update for ``older_than``.

        With no age it finds the lapsed leases, in any state unless ``states`` is given. If there
        are some, it waits half a lease, in case the store has just come back. With an age it
        looks in ``states``, and passes over live leases.

        Each gets a ``TaskStuck`` error, unless it changes meanwhile. Its own outcome may still
        replace that, unless it had a claim. Returns their ids. Raises ``UnsupportedOperation`` as
        ``list_tasks`` does.
        """
        with self.rb_engine.traced("fail_stuck"):
            wanted = None if states is USUAL_STATES else states
            return sweeping.fail_stuck(self.rb_engine, older_than, wanted)

    def purge_expired(self) -> int:
        """Remove expired records that the store still holds, in batches. Returns how many."""
        with self.rb_engine.traced("purge_expired"):
            return purging.purge_expired(self.rb_engine)

    def health(self, timeout: Duration = 2.0) -> Health:
        """Make one round trip, within ``timeout``. A fault is reported, and never raised."""
        with self.rb_engine.traced("health"):
            store = self.rb_engine.store
            return with_backlog(start_check(store, timeout, risks=store.risks)(), self.rb_engine)

    def close(self) -> None:
        """End any waits and close this process's connections. A later call reconnects.

        If results wait in the spool, it first tries for up to 5 s to deliver them.
        """
        if queued := self.rb_engine.service(Queued).pop():
            queued.close()
        if thinning := self.rb_engine.service(Thinning).pop():
            thinning.close()
        if spool := self.rb_engine.spool:
            spool.close()
        if watcher := self.rb_engine.service(Watcher).pop():
            watcher.close()
        if streams := self.rb_engine.service(streaming.Streams).pop():
            streams.close()
        if keeper := self.rb_engine.service(Keeper).peek():
            keeper.close()
        self.rb_engine.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self.rb_view_of is None:
            return super().__reduce_ex__(protocol)
        backend, policy = self.rb_view_of
        return partial(Backend.using, backend, **policy), ()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._rb_url is None or not self.rb_engine.store.traits.shareable:
            raise TypeError(
                f"{self!r} cannot be sent to another process. Open it from the URL of a server "
                "or a file."
            )
        if self.rb_engine.codec.serializer != self.settings.serializer:
            raise TypeError(
                f"{self!r} cannot be sent to another process, where it would write without its "
                "task system's encoder. Make the task system's backend there."
            )
        return partial(type(self), self._rb_url, **self._rb_settings), ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.as_uri()}>"


def _replaying(backend: Backend) -> Backend:
    if spool := unproxied(backend).rb_engine.spool:
        spool.start()
    return backend


def with_engine(backend: B, engine: Engine) -> B:
    """Return a view of the backend whose calls go through an engine that ``using`` has made."""
    backend = pinned(backend)
    view = object.__new__(type(backend))
    vars(view).update(vars(backend), rb_engine=engine)
    return view
