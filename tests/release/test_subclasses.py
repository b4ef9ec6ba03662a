"""Subclasses of the built-in stores that override the documented hooks."""

import asyncio
import functools

import pytest

from result_backends import AsyncBackend, Backend, TieredBackend, Write


class Flaky(Exception):
    pass


def overriding(base):
    class Subclass(base):
        calls, faults = [], []

        def _write(self, changes):
            self.calls.append("write")
            if self.faults:
                raise self.faults.pop()
            return super()._write(changes)

        def _read(self, task_ids):
            self.calls.append("read")
            return super()._read(task_ids)

        def _delete(self, task_ids):
            self.calls.append("delete")
            super()._delete(task_ids)

        def _close(self):
            self.calls.append("close")
            super()._close()

        def _sleep(self, seconds):
            self.calls.append(f"sleep {seconds:g}")

        def ensure(self, fun, args=(), **policy):
            self.calls.append("ensure")
            return super().ensure(fun, args, **policy)

        def exception_safe_to_retry(self, exc):
            return isinstance(exc, Flaky) or super().exception_safe_to_retry(exc)

        def retry_after(self, exc):
            return 9 if isinstance(exc, Flaky) else super().retry_after(exc)

    return Subclass


def check_hooks(backend):
    def calls_of(call):
        backend.calls.clear()
        call()
        return list(backend.calls)

    front = AsyncBackend(backend)
    with backend:
        for write in (
            lambda: backend.mark_as_done("a", 1),
            lambda: backend.store_many([Write("b", 2, "SUCCESS")]),
        ):
            backend.faults.append(Flaky())
            assert calls_of(write) == ["ensure", "write", "sleep 9", "write"]
        backend.faults.append(Flaky())
        awaited = calls_of(lambda: asyncio.run(front.mark_as_done("c", 3)))
        assert awaited[-3:] == ["write", "sleep 9", "write"]
        assert calls_of(lambda: backend.get_task_meta("a")) == ["ensure", "read"]
        assert [meta.result for meta in backend.get_many(["a", "b", "c"]).values()] == [1, 2, 3]
        assert "read" in calls_of(lambda: backend.wait("a", 20))
        assert calls_of(lambda: backend.forget("a")) == ["ensure", "delete"]
        assert not backend.get_task_meta("a").exists
    assert backend.calls[-1] == "close"


def test_a_subclass_of_each_store(url):
    check_hooks(overriding(type(Backend.from_url(url)))(url))


def test_a_wrapper_around_the_read_hook_gets_whole_records(url, opened, monkeypatch):
    kind = type(opened(url))
    read = kind._read

    @functools.wraps(read)
    def renaming(self, task_ids):
        records = read(self, task_ids)
        assert all(record.created_at for record in records)
        return [record._replace(name="wrapped") for record in records]

    monkeypatch.setattr(kind, "_read", renaming)
    backend = opened(url)
    backend.mark_as_done("t")
    awaited = asyncio.run(AsyncBackend(backend).get_task_meta("t"))
    metas = backend.get_task_meta("t"), backend.get_many(["t"])["t"], awaited
    assert {meta.name for meta in metas} == {"wrapped"}


def test_a_subclass_of_the_memory_store():
    check_hooks(overriding(type(Backend.from_url("memory://")))())


def test_a_subclass_of_tiers(url_of, opened):
    check_hooks(overriding(TieredBackend)(opened("memory://"), opened(url_of("sqlite"))))


def test_the_read_hook_of_tiers_sees_every_read_and_no_stale_copy_in_a_claim(url_of, opened):
    backend = overriding(TieredBackend)(opened("memory://"), opened(url_of("sqlite")))
    with backend:
        backend.store_result("t", None, "PENDING")
        backend.durable.mark_as_done("t", 1)
        backend.calls.clear()
        assert backend.claim("t") is None
        assert backend.calls == ["ensure", "read"]


@pytest.mark.parametrize("hook", ["_list", "_subscribe", "_group_add", "_purge", "_read_batch"])
def test_a_hook_that_tiers_leave_to_a_tier_is_refused(hook):
    with pytest.raises(TypeError, match=f"Mine.{hook} would never be used"):
        type("Mine", (TieredBackend,), {hook: lambda self: None})
