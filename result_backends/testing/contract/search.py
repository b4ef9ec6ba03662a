"""Tags, filters, counts, statistics and groups of failures."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any
from unittest.mock import patch

import pytest

from result_backends._runtime import clock
from result_backends.backend import Backend
from result_backends.errors import UnsupportedOperation
from result_backends.meta import Timing, Write
from result_backends.testing.contract.helpers import listed, needs

_START = datetime(2026, 1, 2, 3, tzinfo=UTC)
#: Each means something to some store's patterns, or is equal to another in some collation.
_AWKWARD = "a%", "a_", "a.", "ab", "a?", "a[b]", "a\\", "Ab", "áb", "a b", "$a", "a\0", "a:b", "a'"


def _time(seconds: float) -> datetime:
    return _START + timedelta(seconds=seconds)


def _write_at(backend: Backend, seconds: float, *args: Any, **options: Any) -> None:
    with patch.object(clock, "now", return_value=round(_time(seconds).timestamp() * 1e6)):
        assert backend.store_result(*args, **options, expires=None)


def _fill(backend: Backend) -> None:
    """Queue task n at 10 n, start it a second later, and end it after n + 1 more unless n is 7."""
    for n in range(8):
        name = "export.pdf" if n < 6 else "mail" if n == 6 else None
        extra = {"worker": f"w{n % 2}", "queue": "slow" if n < 2 else "fast"}
        _write_at(backend, 10 * n, f"t{n}", None, "PENDING", name=name)
        _write_at(backend, 10 * n + 1, f"t{n}", None, "STARTED", extra=extra)
        error = {1: KeyError(), 3: KeyError(), 4: OSError(), 6: KeyError()}.get(n)
        if n != 7:
            state = "FAILURE" if error else "SUCCESS"
            _write_at(backend, 11 * n + 2, f"t{n}", error, state, extra=extra)


class SearchContract:
    def test_tags_stay_until_a_write_gives_others(self, backend: Backend) -> None:
        if "tags" not in backend.capabilities:
            with pytest.raises(UnsupportedOperation):
                backend.mark_as_done("t", tags=["a"])
            return
        backend.mark_as_started("t", tags=["b", "a", "b"])
        backend.mark_as_retry("t")
        assert backend.get_task_meta("t", payload=False).tags == ["b", "a"]
        assert not backend.mark_as_started("t", tags=["refused"], if_absent=True)
        backend.store_many([Write("t", 1, "SUCCESS", tags="c"), Write("u", 1, "RETRY", tags="c")])
        assert not backend.mark_as_started("t", tags=["late"])
        assert backend.get_task_meta("t").tags == ["c"]
        backend.forget("u")
        backend.mark_as_started("u")
        assert backend.get_task_meta("u").tags == []
        if "listing" in backend.capabilities:
            found = [listed(backend, tag=tag) for tag in ("a", "c", "refused", "late")]
            assert found == [[], ["t"], [], []]

    def test_a_meta_tells_of_the_last_write(self, backend: Backend) -> None:
        def fields() -> tuple[Any, ...]:
            meta = backend.get_task_meta("t", payload=False)
            return meta.worker, meta.queue, meta.attempt, meta.error_type

        backend.mark_as_retry("t", OSError(), extra={"worker": "w", "queue": "q", "attempt": 2})
        assert fields() == ("w", "q", 2, None)
        backend.mark_as_failure("t", KeyError())
        assert fields() == (None, None, None, "KeyError")

    def test_each_filter_lists_and_counts_the_same_tasks(self, backend: Backend) -> None:
        needs(backend, "listing")
        _fill(backend)
        cases: list[tuple[dict[str, Any], str]] = [
            ({}, "76543210"),
            ({"name_like": "export.*"}, "543210"),
            ({"name_like": "*a*"}, "6"),
            ({"name_like": "export"}, ""),
            ({"error_type": "KeyError"}, "631"),
            ({"error_type": "keyerror"}, ""),
            ({"error_type": "KeyError", "state": "SUCCESS"}, ""),
            ({"worker": "w1"}, "7531"),
            ({"queue": "slow"}, "10"),
            ({"finished_since": _time(35)}, "6543"),
            ({"finished_until": _time(35)}, "210"),
            ({"worker": "w1", "queue": "fast", "state": ["FAILURE", "STARTED"]}, "73"),
            ({"name": "export.pdf", "error_type": "KeyError", "since": _time(11)}, "3"),
        ]
        for filters, numbers in cases:
            assert listed(backend, limit=2, **filters) == [f"t{n}" for n in numbers], filters
            assert backend.count_tasks(**filters) == len(numbers), filters

    def test_a_filter_is_text_and_matches_exactly(self, backend: Backend) -> None:
        needs(backend, "listing")
        tagged = "tags" in backend.capabilities
        backend.store_many(
            Write(str(n), 1, "SUCCESS", name=w, extra={"worker": w}, tags=w if tagged else None)
            for n, w in enumerate(_AWKWARD)
        )
        for n, word in enumerate(_AWKWARD):
            for key in "name_like", "worker", *["tag"] * tagged:
                assert listed(backend, **{key: word}) == [str(n)], (key, word)

    def test_failures_are_grouped_by_name_and_error(self, backend: Backend) -> None:
        needs(backend, "listing")
        _fill(backend)
        assert [tuple(vars(group).values()) for group in backend.failures()] == [
            ("export.pdf", "KeyError", 2, _time(13), _time(35), "t3"),
            ("export.pdf", "OSError", 1, _time(46), _time(46), "t4"),
            ("mail", "KeyError", 1, _time(68), _time(68), "t6"),
        ]
        recent = backend.failures(since=_time(35), until=_time(68))
        assert [(group.count, group.example) for group in recent] == [(1, "t3"), (1, "t4")]

    def test_stats_count_and_time_each_name(self, backend: Backend) -> None:
        needs(backend, "listing")
        _fill(backend)
        nameless, export, mail = backend.stats()
        assert (nameless.name, nameless.counts) == (None, {"STARTED": 1})
        assert (mail.counts, mail.run_time) == ({"FAILURE": 1}, None)
        assert export.counts == {"FAILURE": 3, "SUCCESS": 3}
        assert export.queue_time == Timing(1, 1, 6, sampled=False)
        assert export.run_time == Timing(3, 6, 3, sampled=False)
        assert mail.failed_run_time == Timing(7, 7, 1, sampled=False)
        steps = backend.stats(since=_time(10), until=_time(60), every="30s")
        assert [(step.start, step.counts) for step in steps] == [
            (_time(0), {"FAILURE": 1, "SUCCESS": 1}),
            (_time(30), {"FAILURE": 2, "SUCCESS": 1}),
        ]
