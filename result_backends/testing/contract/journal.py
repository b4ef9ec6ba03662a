"""The journal: history, emit and stream."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pytest

from result_backends._journal.journal import journal_of
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend
from result_backends.errors import UnsupportedOperation, WaitTimeout
from result_backends.meta import Write
from result_backends.testing.contract.helpers import (
    PATIENCE,
    configured,
    expired,
    needs,
    together,
)
from result_backends.testing.contract.records import IDS
from result_backends.testing.faults import inject_failures


def _values(backend: Backend, task_id: str = "t") -> list[Any]:
    return [entry.value for entry in backend.history(task_id)]


def _start(backend: Backend, *items: Any, **options: Any) -> None:
    needs(backend, "journal")
    backend.mark_as_started("t", **options)
    assert all(backend.emit("t", item) for item in items)


class JournalContract:
    def test_emitting_works_or_says_that_it_cannot(self, backend: Backend) -> None:
        if "journal" not in backend.capabilities:
            for call in partial(backend.emit, value=1), backend.history, backend.stream:
                with pytest.raises(UnsupportedOperation, match="journal"):
                    call("t")
            return
        assert (backend.emit("t", "too early"), backend.history("t")) == (False, [])
        _start(backend, "a", None, {"b": (1, 2)}, "x" * 20_000)
        backend.mark_as_done("t", 1)
        assert not backend.emit("t", "too late")
        entries = backend.history("t")
        assert [(e.seq, e.kind, e.state) for e in entries] == [
            (n, "item", None) for n in (1, 2, 3, 4)
        ]
        assert _values(backend) == ["a", None, {"b": (1, 2)}, "x" * 20_000]
        assert list(backend.stream("t", timeout=PATIENCE)) == entries
        assert list(backend.stream("t", after=3, timeout=PATIENCE)) == entries[3:]

    def test_removed_entries_leave_the_others_their_numbers(self, backend: Backend) -> None:
        needs(backend, "journal")
        _start(backend, *range(1, 41))
        journal = journal_of(backend.rb_engine)
        (span,) = journal.ranges(["t"])
        stored = journal.entries(span.record, 0, span.last)
        journal.remove(span.record._replace(first_token=1), stored[:20])  # another record's
        journal.remove(span.record, [*stored[:3], *stored[5:20]])
        assert backend.emit("t", 41)
        assert [(entry.seq, entry.value) for entry in backend.history("t")] == [
            (n, n) for n in (4, 5, *range(21, 42))
        ]

    def test_each_id_has_a_journal_of_its_own(self, backend: Backend) -> None:
        needs(backend, "journal")
        task_ids = [*IDS, "{a}", "{a}b", "a}b", "a{}b", "a{b"]
        with configured(backend, history=True):
            backend.store_many(Write(task_id, n, "STARTED") for n, task_id in enumerate(task_ids))
        for n, task_id in enumerate(task_ids):
            assert backend.emit(task_id, -n)
        assert [_values(backend, i) for i in task_ids] == [[n, -n] for n in range(len(task_ids))]

    def test_history_has_each_accepted_write_and_no_other(self, backend: Backend) -> None:
        needs(backend, "journal")
        with configured(backend, history=True):
            _start(backend, "item", extra={"attempt": 2})
            assert not backend.mark_as_started("t", "refused", if_absent=True)
            backend.store_many(Write("t", n, "PROGRESS") for n in range(40))
            backend.mark_as_retry("t", KeyError("k" * 9000), if_state="PROGRESS")
            backend.store_many([Write("t", "the result", "SUCCESS"), Write("other", 1, "STARTED")])
            assert not backend.mark_as_revoked("t")
        first, item, *progress, retry, last = backend.history("t")
        assert (first.kind, first.state, first.attempt) == ("state", "STARTED", 2)
        assert (item.kind, [entry.value for entry in progress]) == ("item", list(range(40)))
        assert (retry.state, type(retry.value)) == ("RETRY", KeyError)
        assert (last.seq, last.state, last.value) == (44, "SUCCESS", None)
        assert first.at == backend.get_task_meta("t").created_at

    def test_a_lost_reply_adds_no_second_entry(self, backend: Backend) -> None:
        _start(backend)
        with configured(backend, history=True):
            for n in range(20):
                with inject_failures(backend, on="write", lose_reply=True):
                    assert backend.emit("t", n) if n % 3 else backend.mark_as_started("t", n)
            with inject_failures(backend, on="write", lose_reply=True):
                assert backend.mark_as_done("t")
        assert _values(backend) == [*range(20), None]

    def test_concurrent_writers_each_keep_their_order(self, backend: Backend) -> None:
        _start(backend)

        def write(who: int) -> bool:
            put = backend.emit if who else backend.mark_as_started
            return all(put("t", [who, n]) for n in range(25))

        with configured(backend, history=True):
            assert all(together(4, write))
        entries = backend.history("t")
        assert [entry.seq for entry in entries] == list(range(1, 101))
        for who in range(4):
            assert [e.value[1] for e in entries if e.value[0] == who] == list(range(25))

    def test_the_limit_drops_the_oldest(self, backend: Backend) -> None:
        with configured(backend, journal_limit=7):
            _start(backend, *range(1, 131))
        assert [(e.seq, e.value) for e in backend.history("t")] == [(n, n) for n in range(124, 131)]
        backend.mark_as_done("t")
        assert next(backend.stream("t", after=3, timeout=PATIENCE)).seq == 124

    def test_a_higher_limit_brings_no_entry_back(self, backend: Backend) -> None:
        with configured(backend, journal_limit=3):
            _start(backend, *range(1, 21))
        for last in range(21, 41):
            assert backend.emit("t", last)
            assert [entry.seq for entry in backend.history("t")] == list(range(18, last + 1))

    def test_a_journal_ends_with_its_record(self, backend: Backend) -> None:
        _start(backend, *range(20))
        backend.forget("t")
        assert backend.history("t") == list(backend.stream("t", after=3, timeout=PATIENCE)) == []
        _start(backend, *range(20, 40))
        assert backend.history("t")[0][::4] == (1, 20)
        backend.mark_as_started("t", expires=0.1)
        expired(backend, "t")
        assert backend.history("t") == []
        _start(backend)
        assert backend.history("t") == []
        assert backend.emit("t", "new")
        assert [(e.seq, e.value) for e in backend.history("t")] == [(1, "new")]

    def test_a_journal_lasts_as_long_as_its_record(self, backend: Backend) -> None:
        needs(backend, "journal")
        for task_id, expires in ("t", None), ("{t}", 60):
            backend.mark_as_started(task_id, expires=1)
            assert backend.emit(task_id, "kept")
            backend.mark_as_done(task_id, expires=expires)
        backend.mark_as_done("clock", expires=1.1)
        expired(backend, "clock")
        backend.purge_expired()
        assert _values(backend) == _values(backend, "{t}") == ["kept"]

    def test_a_stream_follows_a_task_from_before_its_start(self, backend: Backend) -> None:
        needs(backend, "journal")

        async def follow() -> list[Any]:
            return [e.value async for e in AsyncBackend(backend).stream("t", timeout=3 * PATIENCE)]

        with ThreadPoolExecutor() as pool:
            blocking = pool.submit(list, backend.stream("t", timeout=3 * PATIENCE))
            awaited = pool.submit(asyncio.run, follow())
            _start(backend, *range(150))
            backend.mark_as_failure("t", KeyError())
            assert [entry.value for entry in blocking.result()] == awaited.result() == [*range(150)]

    def test_a_stream_ends_when_its_record_goes_or_its_time_is_up(self, backend: Backend) -> None:
        _start(backend, "a")
        with pytest.raises(WaitTimeout):
            list(backend.stream("t", timeout=0.05))
        stream = backend.stream("t", timeout=PATIENCE)
        assert next(stream).value == "a"
        backend.forget("t")
        assert list(stream) == []

    def test_a_run_that_was_fenced_out_emits_nothing(self, backend: Backend) -> None:
        needs(backend, "journal")
        with configured(backend, history=True):
            run = backend.claim("t")
            assert run is not None
            assert run.emit("mine")
            backend.mark_as_started("t", "theirs")
            assert [run.emit("stale"), run.progress("stale"), run.cancelled] == [False, False, True]
        assert [(e.value, e.attempt) for e in backend.history("t")] == [
            (None, 1),
            ("mine", 1),
            ("theirs", None),
        ]
