"""``Viewer``: what pages ask of a store."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from time import monotonic
from typing import Any, TypeVar

from result_backends._display.query import TaskQuery
from result_backends._display.task import TaskView
from result_backends._display.workflow import WorkflowView
from result_backends._engine.answering import check_that_it_answers
from result_backends._engine.options import CallOptions
from result_backends._model import LONGEST_ID, STATES, check_id, check_ids
from result_backends._model.checks import state_like
from result_backends._search import listing, statistics
from result_backends.backend import Backend
from result_backends.errors import BackendError
from result_backends.meta import Health, Page, TaskMeta, parts_of

T = TypeVar("T")

PAGE_SIZE = 50
#: Seconds after which a store that is silent counts as down.
_PATIENCE = 2.0
#: An answer is reused for this many times as long as it took, so open pages cannot busy a store.
_REUSE = 4
_USUAL_ORDER = "FAILURE", "STARTED", "RETRY", "PENDING", "SUCCESS", "REVOKED"


class _Kept:
    """Holds one question's last answer."""

    def __init__(self, question: Hashable) -> None:
        self._lock, self._until = threading.Lock(), 0.0
        self._answer: Any = None

    def get(self, ask: Callable[[], T]) -> T:
        with self._lock:
            if (started := monotonic()) >= self._until:
                self._answer = ask()
                self._until = monotonic() + _REUSE * (monotonic() - started)
            answer: T = self._answer
            return answer


class Viewer:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        #: For actions, which may read whatever the backend accepts.
        self.trusting = backend.rb_engine
        self.engine = self.trusting.using(
            CallOptions({"max_retries": 1}), self.trusting.codec.cautious()
        )
        self._kept = lru_cache(128)(_Kept)

    def kept(self, question: Hashable, ask: Callable[[], T]) -> T:
        return self._kept(question).get(ask)

    def forget_answers(self) -> None:
        self._kept.cache_clear()

    def check(self) -> Health:
        """Return the store's health, or raise if it is down, which a query may take long to find.

        A store on a full disk is unhealthy and yet answers, so that its tasks can be read.
        """
        health = self.backend.health(_PATIENCE)
        in_time = health.latency < _PATIENCE
        if not (health or (in_time and check_that_it_answers(self.engine.store, _PATIENCE))):
            raise BackendError(f"cannot use {self.backend.as_uri()}: {health.cause}")
        return health

    def page(self, query: TaskQuery, cursor: str | None) -> Page:
        return listing.list_tasks(self.engine, query.selection(), PAGE_SIZE, cursor, "small")

    def heads(self, task_ids: Iterable[str]) -> list[TaskMeta]:
        """Read up to a page of tasks as a listing shows them, without their large payloads."""
        task_ids = check_ids(task_ids)[:PAGE_SIZE]
        found = self.engine.read_many(task_ids, "get_many", heads=True)
        return list(self.engine.metas(task_ids, found).values())

    def counts(self, query: TaskQuery) -> dict[str, int]:
        """Count the query's matches in each state, whichever state it asks for."""
        query = query.but(state=None)
        counts = self.kept(
            ("counts", *query.given.items()),
            lambda: statistics.count_states(self.engine, query.selection()),
        )
        return {state: counts.get(state, 0) for state in states_in_order(counts)}

    def state_meant(self, query: TaskQuery) -> str | None:
        """Return the state that a query may mean, if no task at all is in the one that it names."""
        state = query.given.get("state")
        if state is None or state.upper() in STATES:
            return None
        known = self.counts(TaskQuery({}))
        return None if state in known else state_like(state, known)

    def id_in(self, search: str) -> str | None:
        """Return the task that a search names by its id, if there is one."""
        ids = [text for text in {search: 0, search.strip(): 0} if 0 < len(text) <= LONGEST_ID]
        found = self.engine.states(ids, "get_many")
        return next((task_id for task_id in ids if found[task_id].exists), None)

    def meta(self, task_id: str, trusted: bool = False) -> TaskMeta:
        engine, task_id = self.trusting if trusted else self.engine, check_id(task_id)
        return engine.meta(task_id, self.engine.read(task_id, "get_task_meta"))

    def task(self, task_id: str, trusted: bool = False) -> TaskView:
        """Read one task. With ``trusted``, decode formats that can run code, such as pickle."""
        meta = self.meta(task_id, trusted)
        if trusted or not (record := parts_of(meta)[1]):
            return TaskView(self.trusting, meta, False)
        reads = [engine.codec.reads(record.payload) for engine in (self.engine, self.trusting)]
        return TaskView(self.engine, meta, reads == [False, True])

    def workflow(self, task_id: str) -> WorkflowView:
        task_id = check_id(task_id)
        return self.kept(("workflow", task_id), lambda: WorkflowView(self.engine, task_id))


def states_in_order(present: Iterable[str] = ()) -> list[str]:
    return [*_USUAL_ORDER, *sorted(set(present) - STATES)]
