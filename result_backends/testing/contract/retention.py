"""Lifetimes by state and name."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import pytest

from result_backends._retention import Keep
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend
from result_backends.meta import Write
from result_backends.testing.contract.helpers import (
    DAY,
    HOUR,
    ago,
    expired,
    lifetime_of,
    needs,
    opener,
)
from result_backends.tracking import Tracker

RULES = [Keep("30d", state="FAILURE"), Keep("1h", name="*.tick"), Keep(None, name="audit.*")]


class RetentionContract:
    @pytest.fixture
    def with_rules(
        self, backend: Backend, request: pytest.FixtureRequest
    ) -> Callable[..., Backend]:
        """Return a function that opens the store of ``backend`` with rules."""
        open_another = opener(request)
        return lambda rules=RULES, **settings: open_another(retention=rules, **settings)

    def test_the_first_rule_that_matches_gives_the_lifetime(self, with_rules: Any) -> None:
        backend = with_rules()
        expected = {
            Write("tick", 1, "SUCCESS", name="a.tick"): HOUR,
            Write("failed tick", 1, "FAILURE", name="a.tick"): 30 * DAY,
            Write("queued tick", 1, "PENDING", name="a.tick"): DAY,
            Write("cancelled tick", 1, "REVOKED", name="a.tick"): DAY,
            Write("audit", 1, "STARTED", name="audit.login"): None,
            Write("other", 1, "SUCCESS", name="a.ticket"): DAY,
            Write("nameless", 1, "SUCCESS"): DAY,
            Write("own", 1, "FAILURE", name="a.tick", expires="2h"): 2 * HOUR,
            Write("own as usual", 1, "FAILURE", expires=backend.settings.expires): DAY,
        }
        assert all(backend.store_many(expected))
        assert {write: lifetime_of(backend, write.task_id) for write in expected} == expected

    def test_a_write_without_a_name_follows_the_rule_of_its_record(self, with_rules: Any) -> None:
        backend = with_rules()
        for task_id in "plain", "awaited", "bulk":
            backend.mark_as_started(task_id, name="a.tick")
        assert backend.mark_as_done("plain")
        assert not backend.mark_as_done("plain")
        assert asyncio.run(AsyncBackend(backend).mark_as_done("awaited"))
        writes = [
            Write("new", None, "PENDING", name="audit.login"),
            Write("bulk", 1, "SUCCESS"),
            Write("plain", 2, "SUCCESS"),
            Write("new", 1, "SUCCESS"),
            Write("absent", 1, "SUCCESS", if_state="STARTED"),
        ]
        assert backend.store_many(writes) == [True, True, False, True, False]
        lifetimes = [lifetime_of(backend, k) for k in ("plain", "awaited", "bulk", "new")]
        assert lifetimes == [HOUR, HOUR, HOUR, None]

    def test_the_store_ends_a_record_when_its_rule_says(self, with_rules: Any) -> None:
        rules = [Keep("1h", state="FAILURE"), Keep(0.2, name="tick")]
        backend = with_rules(rules)
        for task_id in "running", "failed", "done":
            backend.mark_as_started(task_id, name="tick")
        backend.mark_as_failure("failed", KeyError())
        backend.mark_as_done("done")
        expired(backend, "done")
        assert [m.exists for m in backend.get_many(["running", "failed"]).values()] == [True, True]

    def test_a_journal_lasts_as_long_as_the_rule_of_its_last_state(
        self, backend: Backend, with_rules: Any
    ) -> None:
        needs(backend, "journal")
        backend = with_rules([Keep("1h", name="kept")], history=True)
        backend.mark_as_started("t", name="kept", expires=1)
        backend.emit("t", 1)
        backend.mark_as_done("t")
        backend.mark_as_done("brief", expires=1)
        expired(backend, "brief")
        assert len(backend.history("t")) == 3

    def test_a_run_follows_the_rules_and_inherits_only_a_tasks_own_lifetime(
        self, backend: Backend, with_rules: Any
    ) -> None:
        needs(backend, "leases")
        backend = with_rules(final_states=["SUCCESS"])
        backend.store_result("queued", None, "PENDING", name="a.tick")
        backend.store_result("own", None, "PENDING", name="a.tick", expires="7d")
        backend.mark_as_failure("again", KeyError(), name="other")
        for task_id, while_running, after in [
            ("queued", DAY, HOUR),
            ("own", 7 * DAY, 7 * DAY),
            ("again", DAY, DAY),
        ]:
            with backend.claim(task_id) as task:
                assert lifetime_of(backend, task_id) == while_running
                task.done(1)
            assert lifetime_of(backend, task_id) == after
        Tracker(backend).run("tracked", lambda: 1 / 0)
        assert lifetime_of(backend, "tracked") == 30 * DAY

    def test_a_sweeps_failure_follows_the_rules(self, backend: Backend, with_rules: Any) -> None:
        needs(backend, "listing")
        backend = with_rules()
        with ago(120):
            backend.mark_as_started("t", name="a.tick")
        assert backend.fail_stuck(60) == ["t"]
        assert lifetime_of(backend, "t") == 30 * DAY
