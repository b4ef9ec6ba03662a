"""Waiting for Celery's results, on the watcher."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from time import monotonic
from typing import Any

from celery import states
from celery.result import ResultSet
from kombu.utils.compat import detect_environment

from result_backends import waiting
from result_backends.backend import Backend
from result_backends.errors import WaitTimeout
from result_backends.integrations.celery.migration import OldBackend
from result_backends.integrations.celery.translation import (
    celery_meta,
    raise_if_failed,
    translating,
)
from result_backends.operations import check_ids
from result_backends.process import spawn

Meta = dict[str, Any]
Hook = Callable[..., object] | None


def leaves(node: Any) -> Iterator[Any]:
    if isinstance(node, ResultSet):
        for child in node.results:
            yield from leaves(child)
    else:
        yield node


def earlier(result: Any) -> list[Any]:
    """The tasks that come before this one in its chain, the nearest first."""
    found: list[Any] = []
    while (result := getattr(result, "parent", None)) is not None:
        found += leaves(result)
    return found


class Joining:
    """The methods through which ``AsyncResult`` and ``ResultSet`` wait."""

    supports_native_join = True
    is_async = True

    store: Backend
    _old: OldBackend | None
    _promised: dict[int, waiting.Wait]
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
        wait = waiting.Wait(self.store, check_ids(map(str, task_ids)), timeout, bool(on_message))
        left = set(wait.task_ids)
        tick = max(0.01, 0.5 if interval is None else interval)
        with translating:
            for meta in self._sightings(wait, left, tick, on_interval):
                if meta["task_id"] in left:
                    if on_message:
                        on_message(meta)
                    if meta["status"] in states.READY_STATES:
                        left.remove(meta["task_id"])
                        yield meta
                if not left:
                    return

    def _sightings(
        self, wait: waiting.Wait, left: set[str], tick: float, on_interval: Hook
    ) -> Iterator[Meta]:
        """Our readings, and every ``tick`` the old backend's."""
        old, due = self._old, monotonic() + tick
        try:
            with closing(waiting.run(wait, self.store._watcher.get, tick)) as readings:
                for reading in readings:
                    if reading is not None:
                        yield old.merged(celery_meta(reading)) if old else celery_meta(reading)
                    if reading is None or monotonic() >= due:
                        due = monotonic() + tick
                        if old:
                            yield from old.ready(list(left))
                        if on_interval:
                            on_interval()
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
        meta = self.wait_for(result.id, **options)
        result._maybe_set_cache(meta)
        if propagate and meta["status"] in states.PROPAGATE_STATES:
            if on_interval := options.get("on_interval"):
                on_interval()  # raises the error of a parent, which explains this one
            raise_if_failed(meta)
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
        direct = {
            str(node.id): node.id for node in result.results if not isinstance(node, ResultSet)
        }
        awaited: dict[str, list[Any]] = {}
        for leaf in leaves(result):
            task_id = str(leaf.id)
            if leaf._cache:
                if task_id in direct:
                    yield leaf.id, leaf._cache
            elif task_id in direct or not leaf.ignored:
                awaited.setdefault(task_id, []).append(leaf)

        def tick() -> None:
            # A group at the end of a failed chain is never sent, and nothing marks its members.
            for node in reversed(earlier(result)):
                node.maybe_throw()
            if on_interval:
                on_interval()

        for meta in self._ready_metas(awaited, timeout, interval, on_message, tick):
            for leaf in awaited[meta["task_id"]]:
                leaf._maybe_set_cache(meta)
            if meta["task_id"] in direct:
                yield direct[meta["task_id"]], meta
        # Last, when all is cached: Celery waits for these lists with no timeout.
        yield from (
            (node.id, node.results) for node in result.results if isinstance(node, ResultSet)
        )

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
        """Each task once it is ready; with ``max_iterations``, those that are ready now."""
        metas: Iterable[Meta]
        if max_iterations:
            with translating:
                metas = map(celery_meta, self.store.get_many(map(str, task_ids)).values())
            metas = map(self._old.merged, metas) if self._old else metas
        else:
            metas = self._ready_metas(task_ids, timeout, interval, on_message, on_interval)
        return ((meta["task_id"], meta) for meta in metas if meta["status"] in states.READY_STATES)

    def add_pending_result(self, result: Any, weak: bool = False) -> Any:
        """Under gevent, as on Celery's Redis backend, ``then`` fires without anyone waiting."""
        if (
            detect_environment() != "default"
            and not result._cache
            and id(result) not in self._promised
        ):
            target: Callable[[], Any] = weakref.ref(result) if weak else lambda: result
            wait = self._promised[id(result)] = waiting.Wait(
                self.store, [str(result.id)], None, False
            )

            def fulfil(news: waiting.News) -> None:
                if isinstance(news, tuple) and (alive := target()) is not None:
                    meta = celery_meta(self.store._meta(*news))
                    spawn("then", lambda: alive._maybe_set_cache(meta))

            wait.post = fulfil
            self.store._watcher.get().add(wait)
        return result

    def remove_pending_result(self, result: Any) -> Any:
        # Finalizers call this, so it does no I/O and takes no lock.
        wait = self._promised.pop(id(result), None)
        if wait is not None and (watcher := self.store._watcher.peek()):
            watcher.remove(wait)
        return result
