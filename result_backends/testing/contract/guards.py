"""Final states and conditional writes, also under races and lost replies."""

from __future__ import annotations

from unittest.mock import patch

import pytest

from result_backends._engine import changes
from result_backends._runtime import clock
from result_backends.backend import Backend
from result_backends.meta import Write
from result_backends.testing.contract.helpers import configured, together
from result_backends.testing.faults import inject_failures


class GuardContract:
    @pytest.mark.parametrize("final", ["SUCCESS", "FAILURE", "REVOKED"])
    def test_no_write_replaces_a_final_state(self, backend: Backend, final: str) -> None:
        assert backend.store_result("t", "first", final) is True
        before = backend.get_task_meta("t")
        for state in "PENDING", "STARTED", "RETRY", "PROGRESS", "SUCCESS", "FAILURE", "REVOKED":
            assert backend.store_result("t", "late", state, name="late", expires=1) is False
        assert backend.store_result("t", "late", "STARTED", if_state=final) is False
        assert backend.get_task_meta("t") == before

    def test_final_states_are_a_setting(self, backend: Backend) -> None:
        with configured(backend, final_states=["SUCCESS", "Done"]):
            states = "FAILURE", "done", "Done!", "Done", "STARTED"
            assert [backend.store_result("t", 1, state) for state in states] == [*[True] * 4, False]
        with configured(backend, final_states=[]):
            assert backend.mark_as_done("u", 1)
            assert backend.mark_as_done("u", 2)

    def test_if_absent(self, backend: Backend) -> None:
        assert backend.store_result("t", 1, "PENDING", if_absent=True)
        assert not backend.store_result("t", 2, "STARTED", if_absent=True)
        assert backend.get_task_meta("t").result == 1

    def test_if_state(self, backend: Backend) -> None:
        assert not backend.mark_as_done("t", if_state="STARTED")
        assert not backend.get_task_meta("t").exists
        assert backend.mark_as_started("t", if_state="PENDING", name="n")
        assert not backend.mark_as_started("t", if_state="PENDING")
        assert not backend.mark_as_done("t", if_state="RETRY")
        assert backend.mark_as_done("t", 1, if_state=["RETRY", "STARTED"])
        meta = backend.get_task_meta("t")
        assert (meta.result, meta.name, meta.started_at) == (1, "n", meta.created_at)

    def test_late_started_never_replaces_success_in_a_race(self, backend: Backend) -> None:
        ids = [f"t{n}" for n in range(100)]
        states = ["SUCCESS", "STARTED", "STARTED", "RETRY"]
        outcomes = together(4, lambda n: [backend.store_result(i, n, states[n]) for i in ids])
        assert all(outcomes[0])
        assert {meta.status for meta in backend.get_many(ids).values()} == {"SUCCESS"}

    @pytest.mark.parametrize(("state", "if_absent"), [("SUCCESS", False), ("STARTED", True)])
    def test_racing_first_writes_have_one_winner(
        self, backend: Backend, state: str, if_absent: bool
    ) -> None:
        outcomes = together(20, lambda n: backend.store_result("t", n, state, if_absent=if_absent))
        assert outcomes.count(True) == 1
        assert backend.get_task_meta("t").result == outcomes.index(True)

    def test_racing_writes_that_are_not_final_all_land(self, backend: Backend) -> None:
        assert together(20, lambda n: backend.mark_as_started("t", n)) == [True] * 20

    def test_racing_bulk_writes_have_one_winner_an_id(self, backend: Backend) -> None:
        ids = [f"t{n}" for n in range(40)]

        def write(n: int) -> set[str]:
            order = ids[:: 1 if n % 2 else -1]
            outcomes = backend.store_many(Write(task_id, n, "SUCCESS") for task_id in order)
            return {task_id for task_id, won in zip(order, outcomes, strict=True) if won}

        won = together(4, write)
        assert sum(map(len, won)) == len(ids)
        assert all(i in won[meta.result] for i, meta in backend.get_many(ids).items())

    def test_a_write_recognises_itself_after_a_lost_reply(self, backend: Backend) -> None:
        backend.mark_as_started("running")
        backend.mark_as_done("taken", "theirs")
        writes = [
            Write("new", 1, "SUCCESS"),
            Write("running", 1, "SUCCESS"),
            Write("queued", 1, "PENDING", if_absent=True),
            Write("queued", 2, "STARTED", if_state="PENDING"),
            Write("taken", "ours", "SUCCESS"),
        ]
        outcomes = []
        for write in writes:
            with inject_failures(backend, on="write", lose_reply=True):
                outcomes += backend.store_many([write])
        assert outcomes == [True, True, True, True, False]

    def test_a_first_write_recognises_itself_after_being_overtaken(self, backend: Backend) -> None:
        with (
            inject_failures(backend, on="write", lose_reply=True),
            patch.object(backend.rb_engine, "sleep", lambda _: backend.mark_as_done("t", "worker")),
        ):
            assert backend.store_result("t", None, "PENDING", if_absent=True)
        assert backend.get_task_meta("t").result == "worker"

    def test_updated_at_moves_forward_when_the_clock_goes_back(self, backend: Backend) -> None:
        backend.mark_as_started("t")
        first = backend.get_task_meta("t").updated_at
        with patch.object(clock, "now", return_value=clock.now() - 60 * 10**6):
            assert backend.mark_as_done("t")
        meta = backend.get_task_meta("t")
        assert first is not None
        assert meta.updated_at is not None
        assert (meta.status, meta.updated_at > first) == ("SUCCESS", True)

    def test_a_verbatim_change_replaces_only_an_older_record(self, backend: Backend) -> None:
        backend.mark_as_started("t", name="old")
        engine = backend.rb_engine
        change = changes.state(engine, "t", "copy", "RETRY")
        (stored,) = engine.store.read(["t"])
        outcomes = [
            engine.write(change._replace(verbatim=True, before=before), "copy")
            for before in (stored.updated_at, stored.updated_at + 1)
        ]
        assert list(map(bool, outcomes)) == [False, True]
        assert backend.get_task_meta("t") == engine.meta("t", change.record)
