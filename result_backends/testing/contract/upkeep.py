"""Listing, counting, failing stuck tasks and purging."""

from __future__ import annotations

from datetime import timedelta
from typing import Any
from unittest.mock import patch

import pytest

from result_backends.backend import Backend
from result_backends.errors import TaskStuck, UnsupportedOperation
from result_backends.meta import Write
from result_backends.testing.contract.helpers import ago, expired, listed, needs
from result_backends.testing.contract.records import IDS


def _let_expire(backend: Backend, count: int, after: float = 0.1) -> None:
    """Leave that many expired records that nobody has read, and one more that may be gone."""
    backend.store_many(Write(f"brief {n}", 1, "SUCCESS", expires=after) for n in range(count))
    backend.mark_as_done("last", expires=after)
    expired(backend, "last")


class UpkeepContract:
    def test_listing_works_or_says_that_it_cannot(self, backend: Backend) -> None:
        calls: list[Any] = [
            lambda: backend.list_tasks().items,
            backend.count_by_state,
            lambda: backend.fail_stuck(0),
        ]
        if "listing" in backend.capabilities:
            assert [call() for call in calls] == [[], {}, []]
            return
        for call in calls:
            with pytest.raises(UnsupportedOperation):
                call()

    def test_listing_filters_and_pages_newest_first(self, backend: Backend) -> None:
        needs(backend, "listing")
        for n in range(9):
            with ago(100 - n):
                state = ["STARTED", "SUCCESS", "FAILURE"][n % 3]
                backend.store_result(f"t{n}", n, state, name="Odd" if n % 2 else "odd")
        backend.mark_as_started("t0", 0)  # a later write does not move it
        items = backend.list_tasks(limit=9).items
        assert [meta.result for meta in items] == list(range(8, -1, -1))
        assert backend.list_tasks(limit=9).next_cursor is None
        assert listed(backend, limit=2) == [meta.task_id for meta in items]
        assert listed(backend, limit=2, state="success") == ["t7", "t4", "t1"]
        assert listed(backend, limit=1, state=["SUCCESS", "STARTED"], name="Odd") == [
            "t7",
            "t3",
            "t1",
        ]
        span = {"since": items[5].created_at, "until": items[2].created_at}
        assert listed(backend, limit=2, **span) == ["t5", "t4", "t3"]
        assert listed(backend, name="%") == listed(backend, state="*") == []
        assert backend.count_by_state() == {"FAILURE": 3, "STARTED": 3, "SUCCESS": 3}

    def test_paging_loses_nothing_among_equal_times(self, backend: Backend) -> None:
        needs(backend, "listing")
        with ago(1):
            backend.store_many(Write(task_id, None, "SUCCESS") for task_id in IDS)
        for state in None, ["SUCCESS", "STARTED"]:
            assert sorted(listed(backend, limit=3, state=state)) == sorted(IDS)

    def test_expired_records_are_neither_listed_nor_counted(self, backend: Backend) -> None:
        needs(backend, "listing")
        backend.mark_as_done("kept", expires=None)
        backend.mark_as_started("gone", expires=0.1)
        expired(backend, "gone")
        assert backend.fail_stuck(0) == []
        assert (listed(backend), backend.count_by_state()) == (["kept"], {"SUCCESS": 1})

    def test_fail_stuck_fails_only_what_is_old_and_unfinished(self, backend: Backend) -> None:
        needs(backend, "listing")
        with ago(3600):
            backend.mark_as_started("stuck", name="render", extra={"user": 7}, expires=None)
            backend.mark_as_started("alive")
            backend.mark_as_done("done")
            backend.store_result("queued", None, "PENDING")
        backend.mark_as_started("alive")
        assert backend.fail_stuck(timedelta(minutes=30)) == ["stuck"]
        meta = backend.get_task_meta("stuck")
        assert (meta.name, meta.extra, meta.expires_at) == ("render", {"user": 7}, None)
        with pytest.raises(TaskStuck, match="STARTED"):
            meta.unwrap()
        assert backend.fail_stuck("30m", states=["started", "pending"]) == ["queued"]

    def test_fail_stuck_spares_a_task_that_changes_meanwhile(self, backend: Backend) -> None:
        needs(backend, "listing")
        with ago(3600):
            backend.store_many([Write("revived", 1, "STARTED"), Write("forgotten", 1, "PENDING")])
        store = backend.rb_engine.store
        write = store.write

        def overtaken(changes: Any) -> Any:
            if changes[0].record.state == "FAILURE":
                backend.mark_as_started("revived", 2)
                backend.forget("forgotten")
            return write(changes)

        with patch.object(store, "write", overtaken):
            assert backend.fail_stuck(60, states=["STARTED", "PENDING"]) == []
        assert [m.result for m in backend.get_many(["revived", "forgotten"]).values()] == [2, None]

    def test_purge_keeps_every_record_that_has_not_expired(self, backend: Backend) -> None:
        states, lifetimes = ["PENDING", "STARTED", "SUCCESS", "FAILURE"], [None, 60, 10**8]
        writes = [Write(f"{s} {n}", 1, s, expires=n) for s in states for n in lifetimes]
        backend.mark_as_started("renewed", expires=0.3)
        backend.store_many([*writes, Write("renewed", 1, "SUCCESS")])
        _let_expire(backend, 1, after=0.3)
        assert backend.purge_expired() <= 2
        for task_id in "renewed", "SUCCESS 60":
            assert len(list(backend.rb_engine.store.read([task_id], True))) == 1
        assert all(m.exists for m in backend.get_many(write.task_id for write in writes).values())

    def test_purge_removes_expired_records_and_counts_them(self, backend: Backend) -> None:
        store = backend.rb_engine.store.expiry
        if store is None:
            pytest.skip(f"the {backend.store_name} store leaves expired records to its server")

        def purged_them_all() -> bool:
            _let_expire(backend, 7)
            first = store.purge(3)
            assert first <= 3
            total = first + backend.purge_expired()
            assert total <= 8
            assert (store.purge(100), store.count_expired()) == (0, 0)
            return total >= 7

        # A server that also removes them by itself may get there first, but not every time.
        assert any(purged_them_all() for _ in range(3))
