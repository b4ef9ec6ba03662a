"""Storing, reading, forgetting and expiring."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

import pytest

from result_backends.backend import Backend
from result_backends.errors import BackendGetMetaError, BackendStoreError
from result_backends.meta import Write
from result_backends.testing.contract.helpers import configured, eventually, expired
from result_backends.testing.faults import inject_failures

IDS = [
    *("Job", "job", "job ", " job", "作业 1", "x" * 255, "x" * 254 + "y", "\U0001f600" * 255),
    *("a", "\xe1", "a\u0301", "a\x00", "a\x00b", "\ud800", "\ud800" * 255, "\x010000", "\x00"),
    *("a\r\nb", "*", "%", "%s", "_", "a/b?c#d", "a\\b", "$x.y", "{x}", "' OR '1'='1", "1", "01"),
]


class RecordContract:
    def test_stored_fields_come_back(self, backend: Backend) -> None:
        assert backend.store_result("t", {"pages": 3}, "SUCCESS", "tb", name="n", extra={"k": 1})
        meta = backend.get_task_meta("t")
        assert (meta.task_id, meta.status, meta.result) == ("t", "SUCCESS", {"pages": 3})
        assert (meta.traceback, meta.name, meta.extra) == ("tb", "n", {"k": 1})
        assert (meta.exists, meta.ready, meta.started_at) == (True, True, None)
        assert meta.source
        assert meta.created_at == meta.updated_at == meta.date_done
        assert meta.created_at is not None
        assert meta.created_at.utcoffset() == timedelta(0)
        assert abs(datetime.now(UTC) - meta.created_at) < timedelta(minutes=5)
        assert meta.expires_at == meta.created_at + timedelta(days=1)

    def test_unknown_queued_and_none_are_told_apart(self, backend: Backend) -> None:
        backend.store_result("queued", None, "PENDING")
        backend.mark_as_done("none", None)
        for _ in range(2):
            metas = map(backend.get_task_meta, ["unknown", "queued", "none"])
            assert [(m.status, m.exists, m.ready, m.result) for m in metas] == [
                ("PENDING", False, False, None),
                ("PENDING", True, False, None),
                ("SUCCESS", True, True, None),
            ]

    def test_created_started_and_name_survive_later_writes(self, backend: Backend) -> None:
        backend.store_result("t", None, "PENDING", name="render", extra={"old": 1})
        queued = backend.get_task_meta("t")
        backend.mark_as_started("t")
        started = backend.get_task_meta("t")
        backend.mark_as_retry("t", ValueError(), "tb")
        backend.mark_as_started("t")
        backend.mark_as_done("t", 1)
        done = backend.get_task_meta("t")
        assert (queued.started_at, started.date_done) == (None, None)
        assert (done.created_at, done.name) == (queued.created_at, "render")
        assert done.started_at == started.started_at == started.updated_at
        assert (done.traceback, done.extra) == (None, {})
        assert done.date_done is not None
        assert done.started_at is not None
        assert done.date_done > done.started_at

    def test_a_new_name_replaces_the_old(self, backend: Backend) -> None:
        backend.mark_as_started("t", name="old")
        backend.mark_as_done("t", name="newer")
        assert backend.get_task_meta("t").name == "newer"

    def test_ids_are_compared_exactly(self, backend: Backend) -> None:
        assert [backend.mark_as_done(i, n) for n, i in enumerate(IDS)] == [True] * len(IDS)
        assert [backend.get_task_meta(i).result for i in IDS] == list(range(len(IDS)))
        assert {i: m.result for i, m in backend.get_many(IDS).items()} == {
            i: n for n, i in enumerate(IDS)
        }

    @pytest.mark.parametrize("text", ["进度 50%", "a\x00\udfff'\"$", "\ud800" * 100], ids=range(3))
    def test_states_and_names_are_any_text(self, backend: Backend, text: str) -> None:
        backend.store_result("t", 1, text, name=(text * 255)[:255])
        assert backend.store_result("t", 2, text, if_state=text)
        meta = backend.get_task_meta("t")
        assert (meta.status, meta.name, meta.ready) == (text, (text * 255)[:255], False)

    def test_forget_frees_the_id_and_touches_no_other(self, backend: Backend) -> None:
        backend.store_many([Write("job", 1, "SUCCESS", name="n"), Write("Job", 2, "SUCCESS")])
        for task_id in "job", "job", "*", "%":
            backend.forget(task_id)
        assert not backend.get_task_meta("job").exists
        assert backend.get_task_meta("Job").result == 2
        assert backend.mark_as_started("job")
        meta = backend.get_task_meta("job")
        assert (meta.status, meta.name) == ("STARTED", None)

    def test_bulk_calls_span_batches(self, backend: Backend) -> None:
        ids = [f"t{n}" for n in range(1100)]
        writes = [Write(task_id, task_id, "SUCCESS") for task_id in ids[::2]]
        assert backend.store_many(iter(writes)) == [True] * len(writes)
        metas = backend.get_many(reversed(ids + ids[:3]))
        assert sorted(metas) == sorted(ids)
        assert [metas[i].result for i in ids] == [None if n % 2 else i for n, i in enumerate(ids)]
        assert (backend.store_many([]), backend.get_many([])) == ([], {})

    def test_bulk_writes_to_one_id_apply_in_order(self, backend: Backend) -> None:
        backend.mark_as_done("final")
        assert backend.store_many(
            [
                Write("z", 1, "STARTED"),
                Write("final", 2, "STARTED"),
                Write("absent", 3, "STARTED", if_state="RETRY"),
                Write("a", 4, "STARTED", if_absent=True),
                Write("z", 5, "SUCCESS"),
                Write("z", 6, "FAILURE"),
            ]
        ) == [True, False, False, True, True, False]
        assert backend.get_task_meta("z").result == 5

    def test_each_record_has_its_own_expiry(self, backend: Backend) -> None:
        lasting: dict[str, Any] = {
            "zero": 0,
            "none": None,
            "month": timedelta(days=31),
            "ages": timedelta(days=9000),
        }
        for task_id, expires in lasting.items():
            backend.mark_as_done(task_id, expires=expires)
        with configured(backend, expires=0.5):
            backend.mark_as_done("brief")
        expired(backend, "brief")
        backend.purge_expired()
        metas = backend.get_many([*lasting, "brief"])
        assert [meta.exists for meta in metas.values()] == [True, True, True, True, False]
        assert metas["zero"].expires_at is metas["none"].expires_at is None

    def test_every_write_restarts_expiry(self, backend: Backend) -> None:
        for task_id in "longer", "for ever":
            backend.mark_as_started(task_id, expires=0.3)
        backend.mark_as_done("longer", expires=3600)
        backend.mark_as_done("for ever", expires=None)
        backend.mark_as_started("shorter", expires=None)
        backend.mark_as_done("shorter", expires=0.4)
        expired(backend, "shorter")
        assert all(meta.exists for meta in backend.get_many(["longer", "for ever"]).values())

    def test_an_expired_record_guards_nothing_and_leaves_nothing(self, backend: Backend) -> None:
        backend.mark_as_started("t", name="old")
        old = backend.get_task_meta("t")
        for task_id in "t", "u", "v":
            backend.mark_as_done(task_id, expires=0.2)
        expired(backend, "v")
        assert not backend.mark_as_done("v", if_state="SUCCESS")
        assert backend.mark_as_started("u", if_absent=True)
        assert backend.mark_as_retry("t")
        new = backend.get_task_meta("t")
        assert (new.status, new.name, new.started_at) == ("RETRY", None, None)
        assert new.created_at != old.created_at

    def test_transient_faults_are_retried(self, backend: Backend) -> None:
        with inject_failures(backend, 3) as failures:
            assert backend.mark_as_done("t", 1)
        with inject_failures(backend, 2):
            assert backend.get_task_meta("t").result == 1
        with inject_failures(backend, 2):
            backend.forget("t")
        assert len(failures.sleeps) == 3
        assert not backend.get_task_meta("t").exists

    def test_an_unknown_error_is_wrapped_and_not_retried(self, backend: Backend) -> None:
        error = ArithmeticError("no driver raises this")
        with inject_failures(backend, None, error=error):
            with pytest.raises(BackendStoreError) as write:
                backend.mark_as_done("t")
            with pytest.raises(BackendGetMetaError) as read:
                backend.get_task_meta("t")
        for raised in write.value, read.value:
            assert (raised.__cause__, raised.attempts, raised.transient) == (error, 1, False)

    def test_health_tells_a_working_store_from_a_broken_one(self, backend: Backend) -> None:
        eventually(lambda: backend.health().status == "healthy")
        with inject_failures(backend, None) as failures:
            health = backend.health()
        assert (health.status, failures.sleeps) == ("unhealthy", [])
        assert "injected" in str(health.cause)

    def test_a_closed_backend_reconnects(self, backend: Backend) -> None:
        backend.mark_as_done("t", 1)
        backend.close()
        backend.close()
        assert backend.get_task_meta("t").result == 1
