"""``once``: one run for a key, and one value or error for all its callers."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from result_backends._runs.task import current_task
from result_backends._waiting.watcher import Watcher
from result_backends.backend import Backend
from result_backends.errors import KeyConflict, TaskRevoked, UnsupportedOperation, WaitTimeout
from result_backends.testing.contract.helpers import (
    PATIENCE,
    eventually,
    lifetime_of,
    needs,
    together,
)


def _until_someone_waits(backend: Backend) -> None:
    eventually(backend.rb_engine.service(Watcher).peek)


class OnceContract:
    def test_once_runs_for_one_of_many_callers_or_says_that_it_cannot(
        self, backend: Backend
    ) -> None:
        if "leases" not in backend.capabilities:
            with pytest.raises(UnsupportedOperation):
                backend.once(key=str)
            return
        runs = list[int]()

        @backend.once(key=lambda order, cents: order, name="charge", expires="1h")
        def charge(order: int, cents: int = 5) -> tuple[int, int]:
            runs.append(order)
            return cents, len(runs)

        assert together(8, lambda _: charge(7)) == [(5, 1)] * 8
        assert charge(order=7, cents=5) == (5, 1)
        with pytest.raises(KeyConflict, match="'charge:7' has been called with other arguments"):
            charge(7, 6)
        meta = backend.get_task_meta("charge:7")
        assert (meta.name, meta.result, lifetime_of(backend, "charge:7")) == (
            "charge",
            (5, 1),
            3600,
        )
        backend.forget("charge:7")
        assert (charge(7, 6), charge(8), runs) == ((6, 2), (5, 3), [7, 7, 8])

    def test_once_takes_coroutine_functions(self, backend: Backend) -> None:
        needs(backend, "leases")
        runs = list[str]()

        @backend.once(key=str)
        async def report(month: str) -> int:
            runs.append(month)
            await current_task().progress_async("half")
            return len(runs)

        async def ask() -> list[int]:
            return await asyncio.gather(*(report("may") for _ in range(8)))

        assert (asyncio.run(ask()), runs) == ([1] * 8, ["may"])

    def test_an_error_reaches_who_waits_and_the_next_call_runs_again(
        self, backend: Backend
    ) -> None:
        needs(backend, "leases")
        running = threading.Event()

        @backend.once(key=str)
        def charge(order: str) -> int:
            if (attempt := current_task().attempt) == 1:
                running.set()
                _until_someone_waits(backend)
                raise ConnectionError("declined")
            return attempt

        with ThreadPoolExecutor(2) as pool:
            runner = pool.submit(charge, "a")
            assert running.wait(PATIENCE)
            for caller in runner, pool.submit(charge, "a"):
                with pytest.raises(ConnectionError, match="declined"):
                    caller.result(PATIENCE)
        assert charge("a") == charge("a") == 2

    def test_a_waiter_takes_over_from_a_dead_runner(self, backend: Backend) -> None:
        needs(backend, "leases")
        assert backend.claim("charge:a", lease=0.2)

        @backend.once(key=str, name="charge", lease=1.5, timeout=PATIENCE)
        def charge(order: str) -> int:
            return current_task().attempt

        assert charge("a") == 2

    def test_a_waiter_gives_up_at_its_timeout_and_heeds_a_cancellation(
        self, backend: Backend
    ) -> None:
        needs(backend, "leases")

        @backend.once(key=str, name="charge", timeout=0.05)
        def charge(order: str) -> None:
            pytest.fail("it has run")

        run = backend.claim("charge:a")
        assert run
        with run:
            with pytest.raises(WaitTimeout) as caught:
                charge("a")
            assert caught.value.task_ids == ("charge:a",)
            backend.mark_as_revoked("charge:a", "fraud")
        with pytest.raises(TaskRevoked, match="fraud"):
            charge("a")
