"""Several backends on one store: in other processes, and under other namespaces."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import pytest

from result_backends._groups.groups import groups_of
from result_backends._model import Change, Record, digest
from result_backends.backend import Backend
from result_backends.testing.contract.helpers import (
    PATIENCE,
    in_processes,
    needs,
    opener,
    together,
)

_IDS = [f"t{n}" for n in range(30)]


def _slow_guard() -> AbstractContextManager[Any]:
    """Hold each writer between its read and its write, where an unsafe store lets another in."""
    apply = Change.apply

    def slow(change: Change, current: Record | None) -> Record | None:
        time.sleep(0.005)
        return apply(change, current)

    return patch.object(Change, "apply", slow)


def _check_one_winner_each(
    backend: Backend, race: Callable[[Callable[[Backend, int], list[bool]]], list[list[bool]]]
) -> None:
    """Race for new ids and for STARTED ones, since a store may guard those differently."""
    for task_id in _IDS[::2]:
        backend.mark_as_started(task_id)
    with _slow_guard():
        outcomes = race(lambda racer, n: [racer.mark_as_done(task_id, n) for task_id in _IDS])
    winners = [[n for n, won in enumerate(each) if won] for each in zip(*outcomes, strict=True)]
    assert winners == [[meta.result] for meta in backend.get_many(_IDS).values()]


class SharingContract:
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_racing_processes_have_one_winner(self, backend: Backend) -> None:
        backend.mark_as_started("parent")
        assert in_processes(1, lambda _: backend.mark_as_done("child")) == [True]
        if not backend.get_task_meta("child").exists:
            pytest.skip("a forked process does not share this store")
        _check_one_winner_each(backend, lambda job: in_processes(3, lambda n: job(backend, n)))

    def test_racing_backends_have_one_winner(
        self, backend: Backend, request: pytest.FixtureRequest
    ) -> None:
        racers = [backend, opener(request)(), opener(request)()]
        _check_one_winner_each(backend, lambda job: together(3, lambda n: job(racers[n], n)))

    def test_another_backend_sees_each_change(
        self, backend: Backend, request: pytest.FixtureRequest
    ) -> None:
        other = opener(request)()
        assert not other.get_task_meta("t").exists
        backend.mark_as_started("t", name="render")
        assert other.mark_as_done("t", 1, if_state="STARTED")
        meta = backend.wait("t", PATIENCE)
        assert (meta.result, meta.name, backend.mark_as_started("t")) == (1, "render", False)
        other.forget("t")
        assert not backend.get_task_meta("t").exists

    def test_namespaces_keep_records_apart(
        self, backend: Backend, request: pytest.FixtureRequest
    ) -> None:
        base = backend.settings.namespace[-80:]
        backends = [backend, *(opener(request)(namespace=base + end) for end in ("a", "A", "a:b"))]
        # Some of these meet if a namespace and an id are simply joined.
        ids = ["t", "at", "b:t", ":bt"]
        for n, each in enumerate(backends):
            assert [each.mark_as_done(task_id, n) for task_id in ids] == [True] * len(ids)
        backends[1].forget("t")
        for n, each in enumerate(backends):
            expected = {task_id: n for task_id in ids if (n, task_id) != (1, "t")}
            assert {i: m.result for i, m in each.get_many(ids).items() if m.exists} == expected
            if "listing" in each.capabilities:
                assert {m.task_id: m.result for m in each.list_tasks().items} == expected
                assert each.count_by_state() == {"SUCCESS": len(expected)}

    def test_groups_are_shared_within_a_namespace_alone(
        self, backend: Backend, request: pytest.FixtureRequest
    ) -> None:
        needs(backend, "groups")
        elsewhere = backend.settings.namespace[-80:] + "a"
        others = opener(request)(), opener(request)(namespace=elsewhere)
        groups_of(backend.rb_engine).add(digest("g"), digest("m"), b"", 60)
        assert [groups_of(other.rb_engine).size(digest("g")) for other in others] == [1, 0]
