"""Links, which tell a worker the record that one of Django's ids belongs to.

Django's message has no room for that. A rerun needs a link, since Django gives it a new id, and so
does a tenant's task, whose worker knows of no tenant. All links are in the public store.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEF, DEFAULT_OPTIONS, CallOptions
from result_backends._model import internal_id
from result_backends._runs import messages
from result_backends._runs.callers import run_now, unless_down
from result_backends._runs.queued import Queued
from result_backends._runtime import clock
from result_backends.errors import BackendError, UnsupportedOperation
from result_backends.integrations._runs import seconds_until
from result_backends.integrations._tenants import tenancy

_LINK, _SHUT, _OPEN = " link", " shut", " open"
#: Seconds that a sender has between handing a task to its backend and storing the link.
_PATIENCE = 10.0
_PAUSE = 0.02
#: The least seconds for which a link waits for a worker.
_SHORTEST_LIFE = 7 * 86400.0


class Link(NamedTuple):
    """Names a task's record, and the tenant whose store has it."""

    task_id: str
    schema: str | None
    #: For a rerun, how many attempts came before it, and the token of the failure that it follows.
    attempts: int = 0
    failure: int = 0


@dataclass
class _Rerun:
    link: Link
    name: str
    #: Django's id, once the task has one.
    new_id: str | None = None


_rerun: ContextVar[_Rerun | None] = ContextVar("result_backends.rerun", default=None)


def callers_schema() -> str | None:
    """Return the caller's tenant, or None if the project has one store."""
    return tenancy.current() if tenancy.separates() else None


def _gate_id(name: str) -> str:
    return internal_id("gate", name)


def _link_id(result: Any) -> str:
    return internal_id("link", str(result.id))


@contextmanager
def rerunning(public: Engine, name: str, link: Link) -> Iterator[None]:
    """Give this link to the task of that name which the block enqueues.

    A worker may have the task before its sender knows the id. So the name has a *gate*, which one
    sender at a time shuts, and at which workers wait until that sender has stored its link.
    """
    shut = partial(changes.internal, _gate_id(name), _SHUT, b"", _PATIENCE, only=frozenset({_OPEN}))
    while not public.write(shut(), "retry"):
        public.sleep(_PAUSE)
    token = _rerun.set(rerun := _Rerun(link, name))
    try:
        yield
    finally:
        _rerun.reset(token)
        if rerun.new_id is None:
            with suppress(BackendError):  # it lapses soon
                public.write(changes.internal(_gate_id(name), _OPEN, b"", 1.0), "retry")


def store(public: Engine, result: Any, is_immediate: bool) -> Link:
    """Return the link of a task that has just been enqueued, and store it if a worker needs it."""
    link, due = own(result), []
    if (rerun := _rerun.get()) and (rerun.name, rerun.new_id) == (result.task.module_path, None):
        rerun.new_id, link = result.id, rerun.link
        due = [changes.internal(_gate_id(rerun.name), _OPEN, b"", 1.0)]
    if (link.failure or link.schema) and not is_immediate:
        life = max(messages.lifetime(public, 0), _SHORTEST_LIFE) + max(
            0, seconds_until(result.task.run_after)
        )
        due.insert(0, changes.internal(_link_id(result), _LINK, json.dumps(link).encode(), life))
    for change in due:
        with suppress(BackendError):
            write = partial(public.using(BRIEF).write, change, "store_pending")
            if run_now(unless_down(public, write)):
                continue
        public.service(Queued).get().add(change)
    return link


def own(result: Any) -> Link:
    """Return the link of a task that runs where it was enqueued."""
    rerun = _rerun.get()
    is_rerun = rerun and rerun.new_id == result.id
    return rerun.link if rerun and is_rerun else Link(str(result.id), callers_schema())


def find(public: Engine, result: Any, options: CallOptions = DEFAULT_OPTIONS) -> Link:
    """Return a worker's link to its task's record. Raises ``BackendError`` if that is unknown."""
    read = partial(public.read_head, operation="get_task_meta", options=options)
    first = gate = read(gate_id := _gate_id(result.task.module_path))
    while gate and gate.state == _SHUT and gate == first:
        public.sleep(_PAUSE)
        gate = read(gate_id)
    # With tenants every task has a link, which may still be on its way.
    is_expected = tenancy.separates() and result.enqueued_at
    age = time.time() - result.enqueued_at.timestamp() if is_expected else _PATIENCE
    end = clock.monotonic() + _PATIENCE - max(0.0, age)
    while not (stored := read(_link_id(result))) and clock.monotonic() < end:
        public.sleep(_PAUSE)
    if stored is None and tenancy.separates():
        raise UnsupportedOperation("its sender has not recorded its tenant")
    return Link(*json.loads(stored.payload)) if stored else own(result)
