"""Helpers that the contract's tests share."""

from __future__ import annotations

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar
from unittest.mock import patch

import pytest

from result_backends._runtime import clock
from result_backends.backend import Backend
from result_backends.settings import READERS

T = TypeVar("T")

#: For conditions that are sure to come; long enough for a busy machine.
PATIENCE = 20.0
HOUR, DAY = 3600, 86400


def eventually(condition: Callable[[], T], patience: float = PATIENCE) -> T:
    """Wait for the first true value of ``condition()``."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {patience:g} s"
        time.sleep(0.01)
    return value


def expired(backend: Backend, task_id: str) -> None:
    eventually(lambda: not backend.get_task_meta(task_id).exists, patience=8)


def together(count: int, job: Callable[[int], T]) -> list[T]:
    """Run ``job(0)`` to ``job(count - 1)`` on threads that start at one moment."""
    barrier = threading.Barrier(count)

    def run(index: int) -> T:
        barrier.wait(PATIENCE)
        return job(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def in_processes(count: int, job: Callable[[int], Any]) -> list[Any]:
    """Run as ``together`` does, in forked children. An error comes back as its repr."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system has no fork")
    fork = multiprocessing.get_context("fork")
    barrier, results = fork.Barrier(count), fork.Queue()

    def run(index: int) -> None:
        barrier.wait(3 * PATIENCE)
        try:
            results.put((index, job(index)))
        except Exception as exc:
            results.put((index, repr(exc)))

    children = [fork.Process(target=run, args=[index], daemon=True) for index in range(count)]
    for child in children:
        child.start()
    found = dict(results.get(timeout=6 * PATIENCE) for _ in children)
    for child in children:
        child.join()
    return [found[index] for index in range(count)]


def opener(request: pytest.FixtureRequest) -> Callable[..., Backend]:
    """Return the optional fixture that opens further backends on the store under test."""
    try:
        open_another: Callable[..., Backend] = request.getfixturevalue("another_backend")
    except pytest.FixtureLookupError as exc:
        if exc.argname != "another_backend":
            raise
        pytest.skip("needs the fixture another_backend, to open a second backend on this store")
    return open_another


@contextmanager
def configured(backend: Backend, **values: Any) -> Iterator[None]:
    """Give ``backend`` other settings for a while, as if another process had opened the store."""
    engine = backend.rb_engine
    usual = engine.given_settings
    engine.configure(replace(usual, **{k: READERS[k](v) for k, v in values.items()}))
    try:
        yield
    finally:
        engine.configure(usual)


def needs(backend: Backend, capability: str) -> None:
    if capability not in backend.capabilities:
        pytest.skip(f"the {backend.store_name} store has no {capability}")


def listed(backend: Backend, **filters: Any) -> list[str]:
    page = backend.list_tasks(**filters)
    task_ids = [meta.task_id for meta in page.items]
    while page.next_cursor:
        page = backend.list_tasks(**filters, cursor=page.next_cursor)
        task_ids += [meta.task_id for meta in page.items]
    return task_ids


def ago(seconds: float) -> Any:
    """Write as if it were that much earlier."""
    return patch.object(clock, "now", return_value=clock.now() - round(seconds * 1e6))


def lifetime_of(backend: Backend, task_id: Any) -> int | None:
    """Return the whole seconds from a stored task's last write to its end, or None for ever."""
    meta = backend.get_task_meta(task_id)
    assert meta.updated_at, f"{task_id!r} has no record"
    if meta.expires_at is None:
        return None
    return round((meta.expires_at - meta.updated_at).total_seconds())
