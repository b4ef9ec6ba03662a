"""Steps: what is replayed, what never counts as done, and how long they last."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from datetime import date
from typing import Any

import pytest

from result_backends._journal import steps
from result_backends._model import Record
from result_backends._runs.task import RunningTask, current_task
from result_backends.backend import Backend
from result_backends.errors import (
    BackendStoreError,
    EncodeError,
    ResultTooLarge,
    TaskRevoked,
    UnsupportedOperation,
)
from result_backends.retry.policy import RetryPolicy
from result_backends.testing.contract.helpers import configured, expired, needs, together
from result_backends.testing.faults import inject_failures
from result_backends.tracking import Tracker


def _claim(backend: Backend, task_id: str = "t") -> RunningTask:
    needs(backend, "leases")
    needs(backend, "journal")
    run = backend.claim(task_id)
    assert run is not None
    return run


def _never() -> None:
    pytest.fail("this step should not have been called")


def _head(backend: Backend) -> Record:
    head = backend.rb_engine.read_head("t", "step")
    assert head is not None
    return head


def _stored(backend: Backend, head: Record) -> dict[int, bytes]:
    return steps.read(backend.rb_engine, head, "step")


class StepContract:
    def test_a_later_attempt_replays_steps_or_the_store_says_that_it_cannot(
        self, backend: Backend
    ) -> None:
        calls = list[str]()

        def noted(name: str, value: Any) -> Any:
            calls.append(name)
            return value

        def job() -> list[Any]:
            task = current_task()
            values = [task.step("pay", noted, "pay", value=(1, date(2026, 1, 2)))]
            values.append(task.step("nothing", noted, "nothing", None))
            if task.attempt == 1:
                raise ConnectionError
            return [*values, task.step("mail", noted, "mail", b"\xff")]

        meta = Tracker(backend, RetryPolicy(2, backoff=0)).run("t", job)
        if "journal" not in backend.capabilities:
            assert (type(meta.result), calls) == (UnsupportedOperation, [])
            return
        assert meta.unwrap() == [(1, date(2026, 1, 2)), None, b"\xff"]
        assert calls == ["pay", "nothing", "mail"]
        assert backend.history("t") == []

    def test_a_takeover_replays_every_step_whatever_the_journals_limit(
        self, backend: Backend
    ) -> None:
        names = [*map(str, range(150)), "\0", "\udc80", "x" * 255]
        with configured(backend, journal_limit=3):
            with _claim(backend) as first:
                for name in names:
                    assert first.step(name, str.upper, name) == name.upper()
                    assert first.emit(name)
            with _claim(backend) as second:
                assert [second.step(name, _never) for name in names] == [*map(str.upper, names)]
        assert [entry.value for entry in backend.history("t")] == names[-3:]

    def test_steps_may_run_side_by_side_on_a_loop(self, backend: Backend) -> None:
        async def doubled(number: int) -> int:
            return 2 * number

        async def attempt(fun: Callable[[int], Any]) -> list[Any]:
            async with _claim(backend) as run:
                return await asyncio.gather(*(run.step_async(f"{n}", fun, n) for n in range(40)))

        assert asyncio.run(attempt(doubled)) == list(range(0, 80, 2))
        assert asyncio.run(attempt(lambda _: _never())) == list(range(0, 80, 2))

    def test_runs_that_race_for_a_step_all_get_the_value_that_was_stored(
        self, backend: Backend
    ) -> None:
        needs(backend, "journal")
        seen = list[list[int]]()

        def job(runner: int) -> None:
            seen.append([current_task().step(f"{n}", int, runner) for n in range(40)])
            raise ConnectionError

        with configured(backend, final_states=["SUCCESS"]):
            together(4, lambda runner: Tracker(backend).run("t", job, runner))
        assert seen == [seen[0]] * 4

    @pytest.mark.parametrize("how", ["takeover", "cancel", "forget"])
    def test_a_run_that_loses_its_task_during_a_step_stores_none(
        self, backend: Backend, how: str
    ) -> None:
        def lose_the_task() -> str:
            if how == "forget":
                backend.forget("t")
            elif how == "cancel":
                backend.mark_as_revoked("t")
            else:
                backend.mark_as_started("t")
                _claim(backend)
            return "late"

        with _claim(backend) as run:
            head = _head(backend)
            with pytest.raises(TaskRevoked):
                run.step("pay", lose_the_task)
            with pytest.raises(TaskRevoked):
                run.step("mail", _never)
        assert _stored(backend, head) == {}

    @pytest.mark.parametrize("when", ["during a step", "between steps"])
    def test_a_cancelled_task_calls_no_further_step(self, backend: Backend, when: str) -> None:
        needs(backend, "journal")

        def cancel(now: str) -> None:
            if now == when:
                backend.mark_as_revoked("t")

        def job() -> None:
            current_task().step("first", cancel, "during a step")
            cancel("between steps")
            current_task().step("second", _never)

        assert Tracker(backend).run("t", job).status == "REVOKED"
        assert len(_stored(backend, _head(backend))) == 1

    def test_no_step_passes_to_the_task_that_follows_a_forget(self, backend: Backend) -> None:
        needs(backend, "journal")

        def send_anew() -> str:
            backend.forget("t")
            backend.mark_as_started("t")
            return "old"

        def job() -> None:
            with pytest.raises(TaskRevoked):
                current_task().step("pay", send_anew)

        Tracker(backend).run("t", job)
        assert _stored(backend, _head(backend)) == {}

    def test_a_slow_delivery_replays_what_another_has_stored_meanwhile(
        self, backend: Backend
    ) -> None:
        needs(backend, "journal")
        seen = list[str]()

        def job(is_slow: bool) -> None:
            current_task().step("first", int)
            if is_slow:
                Tracker(backend).run("t", job, False)
            for number in range(20):
                fun = _never if is_slow else lambda: "paid"
                seen.append(current_task().step(f"pay {number}", fun))

        Tracker(backend).run("t", job, True)
        assert seen == ["paid"] * 40

    def test_a_step_that_fails_or_is_not_stored_runs_again(self, backend: Backend) -> None:
        with _claim(backend) as run:
            with pytest.raises(ZeroDivisionError):
                run.step("pay", divmod, 1, 0)
            with pytest.raises(EncodeError, match=r"step pay.*not storable"):
                run.step("pay", object)
            with pytest.raises(ResultTooLarge, match="step 'pay' of 't' is"):
                run.step("pay", lambda: "".join(map(str, range(300_000))))
            with inject_failures(backend, None, on="write"), pytest.raises(BackendStoreError):
                run.step("pay", str, "lost")
        with _claim(backend) as run:
            assert run.step("pay", str, "paid") == "paid"

    def test_a_step_whose_reply_is_lost_is_stored_once(self, backend: Backend) -> None:
        with (
            _claim(backend) as run,
            inject_failures(backend, on="write", lose_reply=True) as failures,
        ):
            assert run.step("pay", str, "paid") == "paid"
        assert (failures.failed, len(_stored(backend, _head(backend)))) == (1, 1)

    def test_steps_are_forgotten_with_their_task(self, backend: Backend) -> None:
        with _claim(backend) as run:
            for number in range(20):
                run.step(f"{number}", str, "old")
        head = _head(backend)
        backend.forget("t")
        assert _stored(backend, head) == {}
        with _claim(backend) as run:
            assert run.step("0", str, "new") == "new"

    def test_steps_last_as_long_as_their_task_and_no_longer(self, backend: Backend) -> None:
        needs(backend, "journal")

        def job() -> None:
            task = current_task()
            task.step("pay", str, "old")
            if task.task_id == "kept":  # which another writer then keeps for ever
                backend.mark_as_retry("kept", expires=None, if_state="STARTED")
            raise GeneratorExit  # as if it were killed

        with configured(backend, expires=1.5):
            for task_id in "kept", "expiring":
                with pytest.raises(GeneratorExit):
                    Tracker(backend).run(task_id, job)
        expired(backend, "expiring")
        for task_id, value in ("kept", "old"), ("expiring", "new"):
            with _claim(backend, task_id) as run:
                assert run.step("pay", str, "new") == value

    def test_an_id_that_is_used_again_after_a_success_starts_afresh(self, backend: Backend) -> None:
        needs(backend, "journal")

        def job(use: int, count: int) -> set[int]:
            return {current_task().step(f"{n}", int, use) for n in range(count)}

        with configured(backend, final_states=[]):
            for use, count in enumerate([20, 20, *[0] * 8, 1]):
                assert Tracker(backend).run("t", job, use, count).unwrap() <= {use}
        kept = [steps.unpack("t", data) for data in _stored(backend, _head(backend)).values()]
        assert sum(isinstance(fact, steps.StoredStep) for fact in kept) == 1
