"""Waiting for Celery's results, on the watcher."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from time import monotonic
from typing import Any

from celery import states
from celery.exceptions import BackendGetMetaError
from celery.result import ResultSet
from kombu.utils.compat import detect_environment
from vine import barrier

from result_backends._engine.engine import Engine
from result_backends._model import Record, check_ids
from result_backends._runtime.threads import spawn
from result_backends._waiting import waiting
from result_backends._waiting.watcher import Watcher
from result_backends.errors import WaitTimeout
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.internals import cache_meta, cached_meta
from result_backends.integrations.celery.migration import FIRST_LOOK, OldBackend
from result_backends.integrations.celery.translation import (
    Meta,
    celery_meta,
    is_background,
    our_id,
    translating,
)
from result_backends.integrations.celery.updates import Updates
from result_backends.meta import parts_of

Hook = Callable[..., object] | None


def leaves(node: Any) -> Iterator[Any]:
    """Yield each ``AsyncResult`` in a result, however deeply its sets are nested."""
    if isinstance(node, ResultSet):
        for child in node.results:
            yield from leaves(child)
    else:
        yield node


def earlier(result: Any) -> list[Any]:
    """Return the tasks that come before this one in its chain, the nearest first."""
    found: list[Any] = []
    while (result := getattr(result, "parent", None)) is not None:
        found += leaves(result)
    return found


class _ThenWait(waiting.Wait):
    """Waits on behalf of ``then``, and keeps the ``AsyncResult`` alive for its callbacks."""

    def __init__(self, engine: Engine, result: Any) -> None:
        super().__init__(engine, [our_id(result.id)], None, False)
        self.kept_alive: Any = None
        target = weakref.ref(result)

        def fulfil(news: waiting.News) -> None:
            if isinstance(news, tuple) and (alive := target()) is not None:
                meta = celery_meta(engine.meta(*news))
                spawn("then", lambda: cache_meta(alive, meta), runs_users_code=True)

        self.post = fulfil

    def see(self, task_id: str, record: Record | None) -> bool:
        if self.kept_alive is not None and all(
            map(_is_set_barrier, self.kept_alive.on_ready.listeners)
        ):
            self.kept_alive = None  # a set keeps its own members alive
        return super().see(task_id, record)


def _is_set_barrier(listener: Any) -> bool:
    """Return whether this is the barrier that every ``ResultSet`` hangs on its members."""
    return isinstance(listener, barrier) and all(
        getattr(then, "weak", False) for then in listener.p.listeners
    )


def _unless_the_store_is_down(on_interval: Callable[..., object]) -> None:
    """Call ``on_interval``, where Celery reads a chain's earlier tasks, and ignore an outage."""
    try:
        on_interval()
    except BackendGetMetaError as exc:
        if not getattr(exc.__cause__, "transient", False):
            raise


class Joining:
    """Holds the methods through which ``AsyncResult`` and ``ResultSet`` wait."""

    supports_native_join = True
    is_async = True

    old_backend: OldBackend | None
    _setup: Setup
    _promised: dict[int, _ThenWait]
    _ensure_not_eager: Callable[[], None]

    def _ready_metas(
        self,
        task_ids: Iterable[str],
        timeout: float | None,
        interval: float | None,
        on_message: Hook = None,
        on_interval: Hook = None,
    ) -> Generator[Meta, None, None]:
        self._ensure_not_eager()
        wait = waiting.Wait(
            self._setup.tenants.current().rb_engine,
            check_ids(map(our_id, task_ids)),
            timeout,
            bool(on_message),
        )
        left = set(wait.task_ids)
        tick = max(0.01, 0.5 if interval is None else interval)
        journaled = self._setup.tenants.current().settings.history or self._setup.keeps_updates
        updates = Updates(wait.engine) if on_message and journaled else None
        with translating:
            for meta in self._readings_of_both(wait, left, tick, on_interval, updates):
                if meta["task_id"] in left:
                    if on_message:
                        on_message(meta)
                    if meta["status"] in states.READY_STATES:
                        left.remove(meta["task_id"])
                        yield meta
                if not left:
                    return

    def _readings_of_both(
        self,
        wait: waiting.Wait,
        left: set[str],
        tick: float,
        on_interval: Hook,
        updates: Updates | None,
    ) -> Iterator[Meta]:
        """Yield our readings, and the old backend's once in each ``tick``."""
        old = self.old_backend
        due = monotonic() + (min(tick, FIRST_LOOK) if old else tick)
        try:
            with closing(waiting.readings_and_ticks(wait, lambda: due)) as readings:
                for reading in readings:
                    if reading is not None:
                        yield from map(celery_meta, updates.before(reading) if updates else ())
                        meta, (_, record, codec, _) = celery_meta(reading), parts_of(reading)
                        if old or not (record and is_background(record, codec)):
                            yield old.merged(meta) if old else meta
                    if reading is None or monotonic() >= due:
                        if old:
                            yield from old.ready(list(left))
                        if on_interval:
                            _unless_the_store_is_down(on_interval)
                        due = monotonic() + tick
        except WaitTimeout:
            if old:
                yield from old.ready(list(left))
            raise

    def wait_for(
        self,
        task_id: str,
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_interval: Hook = None,
        on_message: Hook = None,
    ) -> Meta:
        (meta,) = self._ready_metas([task_id], timeout, interval, on_message, on_interval)
        return meta

    def wait_for_pending(
        self, result: Any, callback: Hook = None, propagate: bool = True, **options: Any
    ) -> Any:
        try:
            meta = self.wait_for(result.id, **options)
        finally:
            if result.on_ready.listeners == [None]:
                self.remove_pending_result(result)  # only get() was waiting, and no then() callback
        cache_meta(result, meta)
        failed = propagate and meta["status"] in states.PROPAGATE_STATES
        if failed and (on_interval := options.get("on_interval")):
            on_interval()  # raises the error of a parent, which explains this one
        return result.maybe_throw(propagate=propagate, callback=callback)

    def iter_native(
        self,
        result: Any,
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_message: Hook = None,
        on_interval: Hook = None,
    ) -> Iterator[tuple[str, Any]]:
        direct = {our_id(n.id): n.id for n in result.results if not isinstance(n, ResultSet)}
        awaited: dict[str, list[Any]] = {}
        for leaf in leaves(result):
            task_id = our_id(leaf.id)
            if cached_meta(leaf):
                if task_id in direct:
                    yield leaf.id, cached_meta(leaf)
            elif task_id in direct or not leaf.ignored:
                awaited.setdefault(task_id, []).append(leaf)

        def tell(meta: Meta) -> None:
            if on_message and meta["task_id"] in awaited:
                on_message(meta)

        before = earlier(result) if awaited else []
        task_ids = [*awaited, *(node.id for node in before)]
        metas = self._ready_metas(task_ids, timeout, interval, on_message and tell, on_interval)
        with closing(metas):
            for meta in self._until_settled(metas, set(awaited), before):
                for leaf in awaited[meta["task_id"]]:
                    cache_meta(leaf, meta)
                if meta["task_id"] in direct:
                    yield direct[meta["task_id"]], meta
        # Nested sets go last, once their members are cached: Celery joins them with no timeout.
        yield from (
            (node.id, node.results) for node in result.results if isinstance(node, ResultSet)
        )

    def _until_settled(
        self, metas: Iterator[Meta], left: set[str], before: list[Any]
    ) -> Iterator[Meta]:
        """Yield the meta of each task in ``left`` once it is ready.

        A group at the end of a failed chain is never sent, so its members share that failure.
        """
        while left:
            meta = next(metas)
            if meta["task_id"] in left:
                left.remove(meta["task_id"])
                yield meta
            elif meta["status"] in states.PROPAGATE_STATES:
                failed = (
                    cached_meta(n) for n in reversed(before) if n.state in states.PROPAGATE_STATES
                )
                cause, ready = next(failed, meta), dict(self.get_many(left, max_iterations=1))
                shared = {key: cause[key] for key in ("status", "result", "traceback")}
                yield from (ready.get(task_id, {**shared, "task_id": task_id}) for task_id in left)
                return

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_message: Hook = None,
        on_interval: Hook = None,
        max_iterations: int | None = None,
    ) -> Iterator[tuple[str, Meta]]:
        """Yield each task once it is ready, or with ``max_iterations`` those that are ready now."""
        metas: Iterable[Meta]
        if max_iterations:
            with translating:
                metas = map(
                    celery_meta,
                    self._setup.tenants.current().get_many(map(our_id, task_ids)).values(),
                )
            metas = map(self.old_backend.merged, metas) if self.old_backend else metas
        else:
            metas = self._ready_metas(task_ids, timeout, interval, on_message, on_interval)
        return ((meta["task_id"], meta) for meta in metas if meta["status"] in states.READY_STATES)

    def add_pending_result(self, result: Any, weak: bool = False) -> Any:
        """Watch a result under gevent, so that ``then`` fires without anyone waiting."""
        if detect_environment() != "default" and not cached_meta(result):
            known = self._promised.get(id(result))
            promised = self._promised[id(result)] = known or _ThenWait(
                self._setup.tenants.current().rb_engine, result
            )
            if not weak:
                promised.kept_alive = result
            if not known:
                promised.engine.service(Watcher).get().add(promised)
        return result

    def remove_pending_result(self, result: Any) -> Any:
        # Finalizers call this, so it does no I/O and takes no lock.
        wait = self._promised.pop(id(result), None)
        if wait is not None and (watcher := wait.engine.service(Watcher).peek()):
            watcher.remove(wait)
        return result
