"""What calls do together in an outage, and views with other retry settings."""

import asyncio
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from result_backends import AsyncBackend, Backend, BackendGetMetaError, ConfigurationError
from result_backends._engine import outage
from result_backends._runtime import clock
from result_backends.stores.memory import MemoryBackend
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually
from tests.support.fronts import FRONTS, Awaited


class Switched(MemoryBackend):
    connection_errors = (ConnectionError,)
    down, hint = True, None

    def _write(self, changes):
        if self.down:
            raise ConnectionError("down")
        return super()._write(changes)

    def retry_after(self, exc):
        return self.hint


@pytest.mark.parametrize("front", FRONTS)
def test_one_success_wakes_the_calls_that_sleep_in_backoff(front):
    events = []
    backend = Switched(backoff=3600, call_timeout=None, max_retries=1, on_event=events.append)
    with backend if front == "sync" else Awaited(backend) as writer, ThreadPoolExecutor(20) as pool:
        calls = [pool.submit(writer.mark_as_done, str(number)) for number in range(20)]
        eventually(lambda: len(events) == 20)
        backend.down = False
        writer.mark_as_done("first")
        assert all(call.result(20) for call in calls)


def test_a_servers_own_delay_is_obeyed_even_so():
    events = []
    backend = Switched(backoff=3600, call_timeout=None, on_event=events.append)
    backend.hint = 1.5
    with ThreadPoolExecutor() as pool:
        call = pool.submit(backend.mark_as_done, "throttled")
        eventually(lambda: events)
        backend.down = False
        backend.mark_as_done("other")
        assert call.result(20)
    assert events[-1].duration >= 1.5


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_outage_logs_its_start_summaries_and_its_end(caplog):
    events = []
    backend = Backend.from_url("memory://", call_timeout=None, on_event=events.append)
    a_second_a_retry = patch.object(clock, "monotonic", lambda: float(len(events)))
    with a_second_a_retry, inject_failures(backend, times=70):
        backend.mark_as_done("t")
    start, *summaries, end = warnings(caplog)
    assert "attempt 1 failed" in start
    assert [line.partition(".")[0] for line in summaries] == [
        "memory is still failing: 31 attempts in the last 31 s"
    ] * 2
    assert end == "memory answers again, after 70.0 s and 70 failed attempts"
    assert sum(event.kind == "retry" for event in events) == 70


def test_a_failure_while_the_start_is_being_logged_brings_no_summary(caplog):
    def fail_meanwhile(record):
        if not overlapped:
            overlapped.append(record)
            backend.get_task_meta("other")
        return True

    backend, overlapped = Backend.from_url("memory://"), []
    with (
        patch.object(outage.logger, "filters", [fail_meanwhile]),
        inject_failures(backend, times=2),
    ):
        backend.get_task_meta("t")
    assert overlapped
    assert not any("still failing" in line for line in warnings(caplog))


def test_a_store_that_flaps_does_not_flood_the_log(caplog):
    backend = Backend.from_url("memory://")
    for _ in range(200):
        with inject_failures(backend, times=2):
            backend.get_task_meta("t")
    assert len(warnings(caplog)) == 6


def test_a_view_has_its_own_retries_on_the_same_store():
    backend = Backend.from_url("memory://")
    hasty = backend.using(call_timeout="500ms")
    backend.mark_as_done("t", 1)
    assert hasty.get_task_meta("t").result == 1
    for each, seconds in (hasty, 0.5), (backend, 30):
        with inject_failures(backend, times=None) as seen, pytest.raises(BackendGetMetaError):
            each.get_task_meta("t")
        assert seconds / 2 < sum(seen.sleeps) <= seconds


def test_an_awaited_view():
    backend = AsyncBackend.from_url("memory://")
    with inject_failures(backend), pytest.raises(BackendGetMetaError, match="1 attempt"):
        asyncio.run(backend.using(max_retries=0).get_task_meta("t"))


def test_a_view_takes_only_retry_settings_and_keeps_them_in_a_pickle(tmp_path):
    backend = Backend.from_url(f"sqlite:///{tmp_path}/r.db")
    with pytest.raises(ConfigurationError, match="unknown setting 'expires'"):
        backend.using(expires=1)
    assert pickle.loads(pickle.dumps(backend.using(max_retries=2))).settings.max_retries == 2
