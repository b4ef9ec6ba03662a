import asyncio
import inspect
import pickle
import threading
from contextlib import contextmanager
from time import monotonic
from unittest.mock import patch

import pytest

from result_backends import (
    AsyncBackend,
    Backend,
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    EncodeError,
    Write,
)
from result_backends._runtime import deadline
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import PATIENCE, eventually, in_processes, together


@pytest.fixture
def front():
    return AsyncBackend.from_url("memory://")


@contextmanager
def stalled(front, primitive):
    """Holds each attempt after its work. Yields its batches, and a way to let them go."""
    batches, release, real = [], threading.Event(), getattr(front.sync, primitive)

    def slow(batch):
        result = real(batch)
        batches.append(batch)
        release.wait(PATIENCE)
        return result

    with patch.object(front.sync, primitive, slow):
        try:
            yield batches, release.set
        finally:
            release.set()


async def until(condition):
    await asyncio.to_thread(eventually, condition)


def test_it_has_every_call_with_the_same_arguments():
    hooks = {"exception_safe_to_retry", "retry_after", "on_connection_error"}
    for name, method in inspect.getmembers(Backend, inspect.isfunction):
        if not name.startswith("_") and name not in hooks:
            ours, theirs = (
                inspect.signature(m).parameters.values()
                for m in (getattr(AsyncBackend, name), method)
            )
            assert [(p.name, p.kind, p.default) for p in ours] == [
                (p.name, p.kind, p.default) for p in theirs
            ]


def test_every_call_works_on_a_real_store(url):
    async def main():
        async with AsyncBackend.from_url(url) as front:
            changes = front.watch("t", PATIENCE)
            assert await front.mark_as_started("t", name="n")
            assert (await anext(changes)).status == "STARTED"
            assert await front.mark_as_retry("t", OSError())
            assert await front.mark_as_failure("t", KeyError("k"))
            assert [meta.status async for meta in changes][-1] == "FAILURE"
            assert not await front.mark_as_revoked("t")
            assert (
                await front.store_many([Write("u", 1, "SUCCESS"), Write("v", 1, "STARTED")])
                == [True] * 2
            )
            assert {meta.task_id async for meta in front.as_completed(["t", "u"], PATIENCE)} == {
                "t",
                "u",
            }
            await front.forget("u")
            assert [meta.exists for meta in (await front.get_many(["t", "u"])).values()] == [
                True,
                False,
            ]
            assert (await front.purge_expired(), (await front.health()).status) == (0, "healthy")
            if "listing" in front.capabilities:
                assert await front.fail_stuck(0) == ["v"]
                assert await front.count_by_state() == {"FAILURE": 2}
                assert [meta.task_id for meta in (await front.list_tasks(name="n")).items] == ["t"]

    asyncio.run(main())


def test_calls_that_are_pending_together_are_one_attempt(front):
    async def main():
        assert all(await asyncio.gather(*(front.mark_as_done(f"t{n}", n) for n in range(64))))
        metas = await asyncio.gather(*(front.get_task_meta(f"t{n % 64}") for n in range(128)))
        assert [meta.result for meta in metas] == [*range(64)] * 2

    with inject_failures(front, 0) as seen:
        asyncio.run(main())
    assert seen.attempts == 2


def test_a_read_never_joins_one_in_flight(front):
    async def main():
        with stalled(front, "_read") as (batches, release):
            early = asyncio.create_task(front.get_task_meta("t"))
            await until(lambda: batches)
            await front.mark_as_done("t")  # so the loop is not blocked either
            late = asyncio.create_task(front.get_task_meta("t"))
            await asyncio.sleep(0)
            release()
            assert [(await early).status, (await late).status] == ["PENDING", "SUCCESS"]

    asyncio.run(main())


def test_one_callers_bad_write_fails_no_other(front):
    real = front.sync._write

    def write(changes):
        if any(change.record.task_id == "poison" for change in changes):
            real(changes[:1])
            raise PermissionError
        return real(changes)

    async def main():
        writes = ("a", 1), ("poison", 1), ("b", object()), ("", 1), ("c", 1)
        return await asyncio.gather(
            *(front.mark_as_done(*w) for w in writes), return_exceptions=True
        )

    with patch.object(front.sync, "_write", write):
        outcomes = asyncio.run(main())
    assert [o if o is True else type(o) for o in outcomes] == [
        True,
        BackendStoreError,
        EncodeError,
        ValueError,
        True,
    ]


def test_merged_writes_recognise_themselves_after_a_lost_reply(front):
    async def main():
        return await asyncio.gather(
            *(front.mark_as_done(task_id) for task_id in ["a", "b", "taken"])
        )

    front.sync.mark_as_done("taken")
    with inject_failures(front, on="write", lose_reply=True) as seen:
        assert asyncio.run(main()) == [True, True, False]
    assert len(seen.sleeps) == 3


def test_retries_follow_the_settings():
    front = AsyncBackend.from_url("memory://", max_retries=2)
    with inject_failures(front, None), pytest.raises(BackendGetMetaError) as raised:
        asyncio.run(front.get_task_meta("t"))
    assert (raised.value.attempts, raised.value.transient) == (3, True)


def test_cancelling_crosses_no_replies_and_drops_what_was_not_sent(front):
    async def main():
        with stalled(front, "_write") as (batches, release):
            sent = asyncio.create_task(front.mark_as_done("taken"))
            await until(lambda: batches)
            queued = [
                asyncio.create_task(front.mark_as_done(i)) for i in ("dropped", "taken", "new")
            ]
            await asyncio.sleep(0)
            sent.cancel()
            queued[0].cancel()
            release()
            assert await asyncio.gather(*queued[1:]) == [False, True]
        assert not (await front.get_task_meta("dropped")).exists

    asyncio.run(main())


def test_a_caller_stuck_behind_others_still_ends_on_time():
    front = AsyncBackend.from_url("memory://", call_timeout=0.1, attempt_timeout=0.1)

    async def main():
        with stalled(front, "_write"), stalled(front, "_delete"):
            with pytest.raises(BackendStoreError, match="did not answer") as raised:
                await front.mark_as_done("t")
            assert raised.value.outcome_unknown
            forgets = [asyncio.create_task(front.forget("t")) for _ in range(17)]
            with pytest.raises(BackendError, match="did not answer"):
                await forgets[-1]
        await asyncio.gather(*forgets[:-1])

    asyncio.run(main())


def test_time_behind_batches_that_succeed_is_not_taken_from_a_callers_retries():
    front = AsyncBackend.from_url("memory://", call_timeout=1, attempt_timeout=PATIENCE)
    front.sync.exception_safe_to_retry = lambda exc: True
    real, attempts = front.sync._write, []

    def slow_then_failing(batch):
        attempts.append(monotonic())
        if len(attempts) == 1:
            eventually(lambda: monotonic() > attempts[0] + 1)
        if len(attempts) == 2:
            raise ConnectionError
        return real(batch)

    async def main():  # a repeated id starts a second batch
        return await asyncio.gather(front.mark_as_started("t"), front.mark_as_done("t"))

    with patch.object(front.sync, "_write", slow_then_failing):
        assert asyncio.run(main()) == [True, True]


def test_an_attempt_that_stalls_after_a_long_transfer_is_tried_again():
    front = AsyncBackend.from_url("memory://", call_timeout=4, attempt_timeout=2)
    front.sync.exception_safe_to_retry = lambda exc: True
    real, attempts = front.sync._write, []

    def slow_then_silent(batch):
        attempts.append(attempt := deadline.start(2))
        if len(attempts) == 1:
            overdue_at = monotonic() + 4
            eventually(lambda: attempt.extend() or monotonic() > overdue_at)
            eventually(lambda: attempt.left() < -0.05)
            raise TimeoutError
        return real(batch)

    with patch.object(front.sync, "_write", slow_then_silent):
        assert asyncio.run(front.mark_as_done("t"))


def test_one_instance_serves_successive_loops_threads_and_forks(backend):
    front = AsyncBackend(backend)

    async def use(name):
        waiting = asyncio.create_task(front.wait(name, PATIENCE))
        await front.mark_as_done(name, name)
        return (await waiting).result == (await front.get_task_meta(name)).result == name

    assert [asyncio.run(use(f"run {n}")) for n in range(2)] == [True] * 2
    assert pickle.loads(pickle.dumps(front)).as_uri() == front.as_uri()
    assert in_processes(2, lambda n: asyncio.run(use(f"child {n}"))) == [True] * 2
    assert together(3, lambda n: asyncio.run(use(f"thread {n}"))) == [True] * 3
