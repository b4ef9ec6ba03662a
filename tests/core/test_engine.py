"""One path for every call: what is true of a blocking call is true of an awaited one."""

import asyncio
import re
import threading
from contextvars import ContextVar
from unittest.mock import patch

import pytest

from result_backends import (
    AsyncBackend,
    Backend,
    BackendGetMetaError,
    BackendStoreError,
    TieredBackend,
    Write,
)
from result_backends._engine import changes
from result_backends._engine.hooks import Hooks
from result_backends._engine.options import CallOptions
from result_backends.stores.memory import MemoryBackend
from result_backends.stores.sql import SQLBackend
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import PATIENCE

CALLS = {
    "write": lambda b: b.store_result("t", 1, " success"),
    "read": lambda b: b.get_task_meta("t"),
    "bulk write": lambda b: b.store_many([Write("t", 1, "success"), Write("u", 1, "RETRY")]),
    "bulk read": lambda b: b.get_many(["t", "u"]),
    "forget": lambda b: b.forget("t"),
    "list": lambda b: b.list_tasks(),
    "count": lambda b: b.count_by_state(),
    "sweep": lambda b: b.fail_stuck(0),
    "purge": lambda b: b.purge_expired(),
}


def raised_by(call):
    try:
        call()
    except Exception as exc:
        return exc
    raise AssertionError("it did not raise")


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_awaited_call_fails_as_the_blocking_one_does(call):
    events = []
    backend = Backend.from_url("memory://", max_retries=2, on_event=events.append)
    outcomes = []
    for run in lambda: call(backend), lambda: asyncio.run(call(AsyncBackend(backend))):
        with inject_failures(backend, None):
            error = raised_by(run)
        told = [(event.kind, event.operation, event.attempt) for event in events]
        outcomes.append((type(error), str(error), vars(error), told))
        events.clear()
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][2].get("state", "SUCCESS") == "SUCCESS"


def test_an_awaited_bulk_call_that_never_gets_a_thread_raises_its_usual_error():
    front = AsyncBackend.from_url("memory://", call_timeout=0.1, attempt_timeout=0.1)
    release = threading.Event()

    async def main():
        stuck = [asyncio.create_task(front.forget("t")) for _ in range(16)]
        await asyncio.sleep(0)
        try:
            late = CALLS["bulk write"](front), CALLS["bulk read"](front)
            return await asyncio.gather(*late, return_exceptions=True)
        finally:
            release.set()
            await asyncio.gather(*stuck)

    with patch.object(front.sync, "forget", lambda _: release.wait(PATIENCE)):
        write, read = asyncio.run(main())
    assert (type(write), write.task_id, write.state) == (BackendStoreError, "t", "SUCCESS")
    assert (write.outcomes, write.transient) == ([None, None], True)
    assert (type(read), read.task_id, read.outcomes) == (BackendGetMetaError, "t", {})
    assert not front.sync.get_task_meta("t").exists


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_observer_sees_the_callers_context_variables(call):
    request, seen = ContextVar("request", default=None), []
    front = AsyncBackend.from_url("memory://", on_event=lambda _: seen.append(request.get()))

    async def main():
        request.set("r1")
        await call(front)

    with inject_failures(front):
        asyncio.run(main())
    assert seen == ["r1", "r1"]  # the retry, and the call


def test_an_overridden_ensure_sets_the_limit_for_blocking_and_awaited_calls():
    class Hasty(MemoryBackend):
        def ensure(self, fun, args=(), **policy):
            return super().ensure(fun, args, **policy, max_retries=1)

    backend = Hasty()
    with inject_failures(backend, None):
        for call in CALLS.values():
            assert raised_by(lambda: call(backend)).attempts == 2  # noqa: B023
            assert raised_by(lambda: asyncio.run(call(AsyncBackend(backend)))).attempts == 2  # noqa: B023


def private_names(backend):
    return {name for name in dir(backend) if re.fullmatch("_[a-z][a-z_]*", name)}


@pytest.mark.parametrize(
    "url",
    [
        *("memory://", "sqlite://", "postgresql://127.0.0.1:1/x", "redis://127.0.0.1:1"),
        *("mongodb://127.0.0.1:1", "memcached://127.0.0.1:1", "cosmos://:a2V5@127.0.0.1:1"),
        "memory://;sqlite://",
    ],
)
def test_every_private_name_of_a_backend_is_a_documented_hook(url, request):
    page = (request.config.rootpath / "docs/writing-a-store.md").read_text()
    documented = set(re.findall(r"`(_[a-z_]+)[`(]", page))
    names = {name for name in private_names(Backend.from_url(url)) if not name.startswith("_rb_")}
    assert names - {"_abc_impl"} == documented - {"_rb_"}
    assert private_names(Hooks) - {"_abc_impl"} == documented - {"_rb_"}


@pytest.mark.parametrize("base", [MemoryBackend, SQLBackend])
def test_a_subclass_may_use_any_other_private_name(base):
    names = ["commit", "prepare", "run", "fetch", "meta", "codec", "watcher", "engine", "describe"]
    own = type("Own", (base,), {f"_{name}": "mine" for name in names})
    with own("memory://" if base is MemoryBackend else "sqlite://") as backend:
        with inject_failures(backend):
            assert backend.store_many([Write("t", 1, "SUCCESS")]) == [True]
        assert backend.wait("t", PATIENCE).result == backend.list_tasks().items[0].result == 1
        assert {getattr(backend, f"_{name}") for name in names} == {"mine"}


def test_naming_connection_errors_is_enough_to_have_them_retried():
    class Flaky(MemoryBackend):
        connection_errors = (ConnectionResetError,)

    class Strict(Flaky):
        def exception_safe_to_retry(self, exc):
            return False

    flaky, strict = Flaky(), Strict()
    with inject_failures(flaky, 2, error=ConnectionResetError()) as failures:
        assert flaky.mark_as_done("t")
    with inject_failures(strict, 2, error=ConnectionResetError()):
        assert raised_by(lambda: strict.mark_as_done("t")).attempts == 1
    assert failures.attempts == 3


def test_from_url_on_a_subclass_gives_it_only_for_its_own_store():
    class MySQLite(SQLBackend):
        pass

    class MyTiers(TieredBackend):
        pass

    assert type(MySQLite.from_url("sqlite://")) is MySQLite
    assert type(MySQLite.from_config({"result_backend": "sqlite://"})) is MySQLite
    assert type(MySQLite.from_url("memory://")) is MemoryBackend
    assert type(MySQLite.from_url("memory://;sqlite://")) is TieredBackend
    assert type(MyTiers.from_url("memory://;sqlite://")) is MyTiers
    assert type(MyTiers.from_url("sqlite://")) is SQLBackend


def test_a_view_of_an_engine_shares_its_store_and_leaves_it_as_it_was():
    backend = Backend.from_url("memory://")
    engine = backend.rb_engine
    json_codec = Backend.from_url("memory://", serializer="json").settings.codec()
    view = engine.using(CallOptions({"max_retries": 0}), json_codec)
    assert view.write(changes.state(view, "view", (1,), "SUCCESS"), "test")
    with inject_failures(backend, 2):
        assert raised_by(lambda: view.read("view", "test")).attempts == 1
        assert backend.mark_as_done("own", (1,))
    assert [meta.result for meta in backend.get_many(["view", "own"]).values()] == [[1], (1,)]


def test_a_split_batch_recognises_the_writes_that_landed_before_its_last_step_failed(opened):
    class NoServerTimeout(ConnectionRefusedError):
        """As MongoDB's, when a batch's second round trip finds no server."""

    backend = opened("memory://")
    backend.connection_errors = (NoServerTimeout,)
    with inject_failures(backend, error=NoServerTimeout(), on="write", lose_reply=True):
        assert backend.store_many(Write(name, 1, "SUCCESS") for name in "abc") == [True] * 3
