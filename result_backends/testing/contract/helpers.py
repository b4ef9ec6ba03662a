"""What the contract's tests share."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar
from unittest.mock import patch

import pytest

from result_backends.backend import Backend
from result_backends.settings import READERS

T = TypeVar("T")

#: For conditions that are sure to come; long enough for a busy machine.
PATIENCE = 20.0


def eventually(condition: Callable[[], T], patience: float = PATIENCE) -> T:
    """The first true value of ``condition()``."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {patience:g} s"
        time.sleep(0.01)
    return value


def expired(backend: Backend, task_id: str) -> None:
    eventually(lambda: not backend.get_task_meta(task_id).exists, patience=8)


def together(count: int, job: Callable[[int], T]) -> list[T]:
    """``job(0)`` to ``job(count - 1)``, on threads that start at one moment."""
    barrier = threading.Barrier(count)

    def run(index: int) -> T:
        barrier.wait(PATIENCE)
        return job(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def configured(backend: Backend, **values: Any) -> AbstractContextManager[Any]:
    """Give ``backend`` other settings for a while, as if another process had opened the store."""
    settings = replace(backend.settings, **{k: READERS[k](v) for k, v in values.items()})
    return patch.multiple(backend, settings=settings, _codec=settings.codec())


def needs(backend: Backend, capability: str) -> None:
    if capability not in backend.capabilities:
        pytest.skip(f"the {backend.store_name} store has no {capability}")
