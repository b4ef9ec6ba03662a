import asyncio
import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from result_backends import (
    AsyncBackend,
    Backend,
    BackendError,
    BackendGetMetaError,
    WaitTimeout,
    Write,
)
from result_backends._waiting import waiting, watcher
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import PATIENCE, eventually, together


def our_threads():
    return [t.name for t in threading.enumerate() if t.name.startswith("result-backends-")]


def watched(backend):
    return len(backend.rb_engine.service(watcher.Watcher).get()._watched)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def redis(shared_server, url_of, opened):
    """A backend, and the number of channels that it is subscribed to."""
    backend = opened(url_of("redis") + "&client_name=waiter")
    with shared_server("redis").client() as client:
        pattern = f"*{backend.settings.namespace}*"
        yield backend, client, lambda: len(client.pubsub_channels(pattern))


@pytest.mark.parametrize("polling", [True, False])
def test_a_result_stored_while_the_subscription_is_cut_arrives(redis, pool, monkeypatch, polling):
    backend, client, channels = redis
    if not polling:
        monkeypatch.setattr(watcher, "_FASTEST", 1e6)
        monkeypatch.setattr(watcher, "_SLOWEST", 1e6)
    waiting = pool.submit(backend.wait, "t", PATIENCE)
    eventually(channels)
    with patch.object(backend, "_subscribe", side_effect=ConnectionError):
        (subscriber,) = [c for c in client.client_list("pubsub") if c["name"] == "waiter"]
        client.client_kill_filter(subscriber["id"])
        backend.mark_as_done("t", 1)
        if polling:
            waiting.result()
    assert waiting.result().result == 1


def test_ids_that_nobody_waits_for_leave_nothing(redis):
    backend, _, channels = redis
    backend.store_many(Write(f"t{n}", n, "STARTED") for n in range(10_000))
    never_started = backend.as_completed([f"t{n}" for n in range(10_000)])
    eventually(lambda: not our_threads())
    assert (channels(), watched(backend)) == (0, 0)
    never_started.close()


def test_ten_thousand_waits_share_a_few_threads_and_connections(redis):
    backend, client, channels = redis
    front = AsyncBackend(backend)

    async def main():
        waits = [asyncio.create_task(front.wait(f"t{n}", 120)) for n in range(10_000)]
        await asyncio.to_thread(eventually, lambda: channels() == 10_000, 60)
        assert len(our_threads()) <= 7  # the watcher, the listener, four readers and a login
        assert sum(c["name"] == "waiter" for c in client.client_list()) <= 5
        for task in waits[::2]:
            task.cancel()
        await front.store_many(Write(f"t{n}", n, "SUCCESS") for n in range(1, 10_000, 2))
        assert [meta.result for meta in await asyncio.gather(*waits[1::2])] == [
            *range(1, 10_000, 2)
        ]

    eventually(lambda: not our_threads())
    asyncio.run(main())
    eventually(lambda: not (channels() or our_threads() or watched(backend)))


def test_one_read_serves_every_id_that_is_due(result_backend):
    with inject_failures(result_backend, 0) as seen:
        result_backend.store_many(Write(f"t{n}", n, "SUCCESS") for n in range(900))
        before = seen.attempts
        assert len(list(result_backend.as_completed(f"t{n}" for n in range(900)))) == 900
    assert seen.attempts - before == 1


def test_polling_slows_with_age(result_backend):
    with inject_failures(result_backend, 0) as seen, pytest.raises(WaitTimeout):
        result_backend.wait("t", 1)
    assert seen.attempts < 70  # it would be 500 at the first interval


def test_polling_quickens_again_before_a_deadline(result_backend, monkeypatch):
    monkeypatch.setattr(watcher, "_READS_PER_AGE", 1e-12)  # so that age alone would never poll
    monkeypatch.setattr(watcher, "_SLOWEST", 1e6)
    with inject_failures(result_backend, 0, on="read") as seen, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(result_backend.wait, "t", 3)
        eventually(lambda: seen.attempts >= 2)
        result_backend.mark_as_done("t", 1)
        assert waiting.result().result == 1


def test_an_iterator_that_starts_after_its_timeout_still_looks_once(result_backend):
    result_backend.mark_as_done("t", 1)
    results = result_backend.as_completed(["t"], 0.01)
    with pytest.raises(WaitTimeout):
        result_backend.wait("other", 0.3)
    assert next(results).result == 1


def test_fifty_threads_wait_on_one_backend(backend):
    def job(n):
        if n < 50:
            return backend.wait(f"t{n % 25}", 60).result
        eventually(lambda: watched(backend) == 25)
        return backend.store_many(Write(f"t{n}", n, "SUCCESS") for n in range(25))

    assert together(51, job)[:50] == [*range(25)] * 2
    eventually(lambda: not watched(backend))


def test_a_timeout_comes_while_a_read_is_stalled(result_backend):
    release = threading.Event()
    with patch.object(result_backend, "_read", lambda ids: release.wait(60) and []):
        try:
            with pytest.raises(WaitTimeout, match=r"'t' not ready after 0\.3 s"):
                result_backend.wait("t", 0.3)
            with pytest.raises(TimeoutError):
                asyncio.run(AsyncBackend(result_backend).wait("t", "300ms"))
        finally:
            release.set()


def test_an_outage_ends_a_wait_only_at_its_timeout():
    backend = Backend.from_url("memory://", max_retries=0, always_retry=False, call_timeout=0)
    with inject_failures(backend, None), pytest.raises(WaitTimeout, match="injected") as raised:
        backend.wait("t", 0.5)
    assert isinstance(raised.value.__cause__, ConnectionError)


def test_a_permanent_error_ends_a_wait_at_once(result_backend):
    denied = PermissionError("wrong password")
    with (
        inject_failures(result_backend, error=denied),
        pytest.raises(BackendGetMetaError) as raised,
    ):
        result_backend.wait("t")
    assert (raised.value.__cause__, raised.value.task_id) == (denied, "t")


def test_closing_ends_waits(result_backend, pool):
    waiting = pool.submit(result_backend.wait, "t")
    eventually(lambda: watched(result_backend))
    result_backend.close()
    with pytest.raises(BackendError, match="closed"):
        waiting.result(PATIENCE)


def test_an_abandoned_iterator_stops_its_polling(result_backend):
    result_backend.mark_as_done("first")
    results = result_backend.as_completed(["first", "never"])
    next(results)
    del results
    gc.collect()
    eventually(lambda: not watched(result_backend))


@pytest.mark.parametrize("wait", ["backend.wait('t')", "asyncio.run(read())"])
def test_ctrl_c_ends_the_process_while_the_store_is_silent(wait):
    script = f"""
import asyncio, os, signal, time
from result_backends import AsyncBackend, Backend
signal.signal(signal.SIGINT, signal.default_int_handler)
backend = Backend.from_url("memory://")
# Not print, whose lock this thread might still hold when the interpreter exits.
backend._read = lambda ids: (os.write(1, b"reading\\n"), time.sleep(600))
async def read():
    # A loop with no handler of its own misses a signal that comes just as it goes to sleep.
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, int)
    await AsyncBackend(backend).get_task_meta("t")
with backend:
    {wait}
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=PATIENCE)[1].endswith("KeyboardInterrupt\n")
        finally:
            process.kill()


@pytest.mark.parametrize("awaited", [False, True])
def test_a_watcher_who_is_slower_than_the_updates_still_times_out(opened, awaited):
    backend = opened("memory://")

    def update_before_going_on(meta):
        assert meta.result < 100
        backend.mark_as_started("t", meta.result + 1)
        written = backend.get_task_meta("t")
        eventually(lambda: written in shown)

    def see(self, task_id, record, see=waiting.Wait.see):
        done = see(self, task_id, record)
        shown.append(self.engine.meta(task_id, record))
        return done

    async def watch():
        async for meta in AsyncBackend(backend).watch("t", timeout=0.2):
            update_before_going_on(meta)

    shown = []
    backend.mark_as_started("t", 0)
    with patch.object(waiting.Wait, "see", see), pytest.raises(WaitTimeout):
        asyncio.run(watch()) if awaited else [*map(update_before_going_on, backend.watch("t", 0.2))]
