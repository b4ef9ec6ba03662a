"""Through a fault longer than call_timeout, every call ends on time with a typed error."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from result_backends import (
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    WaitTimeout,
    Write,
)
from tests.support.fronts import Awaited
from tests.support.servers import PASSWORD, eventually
from tests.support.sites import SERVED, having
from tests.support.timing import HASTY, on_time, timed

pytestmark = pytest.mark.slow

WRITES = [
    (BackendStoreError, lambda backend: backend.mark_as_done("t", 1)),
    (BackendStoreError, lambda backend: backend.store_many(Write(i, 1, "RETRY") for i in "ab")),
    (BackendError, lambda backend: backend.forget("u")),
]
READS = [
    (BackendGetMetaError, lambda backend: backend.get_task_meta("t")),
    (BackendGetMetaError, lambda backend: backend.get_many(["t", "u"])),
    (WaitTimeout, lambda backend: backend.wait("t", HASTY["call_timeout"])),
]


def all_at_once(backend, calls):
    """The errors of these calls, and how long the slowest took."""
    with ThreadPoolExecutor(len(calls)) as pool:
        ends = list(pool.map(lambda pair: timed(pair[1], backend), calls))
    return [outcome for outcome, _ in ends], max(seconds for _, seconds in ends)


def warmed(backend):
    """With connections in its pool."""
    eventually(lambda: backend.mark_as_started("t"))
    all_at_once(backend, READS[:2] * 3)
    return backend


@pytest.mark.parametrize("connection", ["fresh", "pooled"])
@pytest.mark.parametrize(
    ("store", "fault"), having("refusing", "silent", "trickling", "read_only", "locked")
)
def test_every_call_ends_on_time(site, fault, connection, front, connect):
    connect(site.url()).mark_as_started("t")
    calls = WRITES if fault in ("read_only", "locked") else WRITES + READS

    def run():
        backend = connect(site.url(), front, **HASTY)
        if connection == "pooled":
            warmed(backend)
        with getattr(site, fault)():
            errors, slowest = all_at_once(backend, calls)
        assert list(map(type, errors)) == [cls for cls, _ in calls]
        for error in errors:
            assert PASSWORD not in str(error)
            assert isinstance(error, WaitTimeout) or (error.transient and error.__cause__), error
        return slowest

    on_time(run)


@pytest.mark.parametrize("store", SERVED)
def test_slow_replies_do_not_add_up(site, connect):
    connect(site.url()).mark_as_started("t")

    def run():
        backend = connect(site.url(), attempt_timeout=2, max_retries=0)
        with site.proxy.delaying(1.9):
            error, seconds = timed(backend.mark_as_done, "t", 1)
        assert isinstance(error, BackendStoreError)
        return seconds

    on_time(run, 2)


@pytest.mark.parametrize("store", SERVED)
def test_closing_does_not_wait_for_a_silent_server(site, connect):
    def run():
        backend = warmed(connect(site.url(), **HASTY))
        with site.silent():
            outcome, seconds = timed(backend.close)
        assert outcome is None
        return seconds

    on_time(run)


@pytest.mark.parametrize("store", SERVED)
def test_health_reports_a_silent_server_on_time(site, front, connect):
    def run():
        backend = warmed(connect(site.url(), front))
        with site.silent():
            health, seconds = timed(backend.health, 0.3)
        assert health.status == "unhealthy"
        return seconds

    on_time(run)


@pytest.mark.parametrize("lock", ["row", "table"])
@pytest.mark.parametrize("store", ["postgresql", "mariadb", "mysql"])
def test_abandoned_lock_wait_leaves_no_session_behind(site, lock, connect):
    backend = warmed(connect(site.url(), attempt_timeout=1, max_retries=1))
    with site.row_locked("t") if lock == "row" else site.locked():
        with pytest.raises(BackendStoreError):
            backend.mark_as_done("t", 1)
        eventually(lambda: not site.waiting_sessions(), 10)
    assert backend.get_task_meta("t").status == "STARTED"


@pytest.mark.parametrize("store", [*dict(having("with_wrong_password")), "mysql"])
def test_wrong_password_is_one_attempt(site, front, connect):
    backend = connect(site.with_wrong_password(), front, attempt_timeout=30)
    with pytest.raises(BackendStoreError, match=r"(?i)password|auth") as raised:
        backend.mark_as_done("t", 1)
    error = raised.value
    assert (error.attempts, error.transient, error.outcome_unknown) == (1, False, False)
    assert "wr0ng-Pw" not in str(error)
    # pymongo also opens two connections to watch the server, which do not log in.
    assert site.proxy.connections <= (3 if site.server.name == "mongodb" else 1)
    with pytest.raises(BackendGetMetaError):
        backend.wait("t", 60)


@pytest.mark.parametrize(("store", "fault"), having("silent"))
def test_a_view_and_a_spool_do_not_wait_out_a_long_attempt(site, fault, front, connect, tmp_path):
    def hurried():
        backend = warmed(connect(site.url(), attempt_timeout=30)).using(call_timeout=0.3)
        with site.silent(), backend if front == "sync" else Awaited(backend) as view:
            error, seconds = timed(view.get_task_meta, "t")
        assert isinstance(error, BackendGetMetaError)
        return seconds

    def spooled():
        backend = warmed(connect(site.url(), front, attempt_timeout=30, spool=tmp_path))
        with site.silent():
            accepted, seconds = timed(backend.mark_as_done, "spooled")
        site.proxy.reset()
        assert accepted is True
        return seconds

    on_time(hurried, promised=0.6)
    on_time(spooled, promised=2)
    assert connect(site.url()).wait("spooled", 60).ready
