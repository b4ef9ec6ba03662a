"""Values, exceptions and sizes."""

from __future__ import annotations

import random
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import pytest

from result_backends.backend import Backend
from result_backends.errors import DecodeError, EncodeError, ResultTooLarge
from result_backends.meta import Write
from result_backends.testing.contract.helpers import configured

VALUES: list[Any] = [
    *(None, True, 0, -1, 2**80, -(2**80), 1.5, float("nan"), float("inf"), "", "\x00", "\udc80"),
    *(b"", bytes(range(256)), (1, [2, (3,)]), {1}, frozenset({(1, 2)}), {1: "x", (1, 2): None}),
    *({"a.b": 1, "$x": 2}, {"__type__": "mine", "__value__": 1}, "$state", Decimal("1.10")),
    *(datetime(2026, 1, 2, 3, 4, 5, 6), datetime(2026, 1, 2, tzinfo=UTC), date(2026, 1, 2)),
    *(time(3, 4), timedelta(-1, 2, 3), UUID(int=7)),
]


class Quota(Exception):
    """Takes other arguments than it passes upward, so it cannot be rebuilt by calling it."""

    def __init__(self, user: str, limit: int) -> None:
        super().__init__(f"{user} is over {limit}")
        self.user = user
        self.limit = limit


class ValueContract:
    def test_values_come_back_equal_and_of_the_same_type(self, backend: Backend) -> None:
        writes = [
            Write(f"t{n}", value, "SUCCESS", "\x00\udc80", extra={"v": value})
            for n, value in enumerate(VALUES)
        ]
        backend.store_many(writes)
        metas = backend.get_many(write.task_id for write in writes).values()
        assert repr([meta.result for meta in metas]) == repr(VALUES)
        assert repr([meta.extra["v"] for meta in metas]) == repr(VALUES)
        assert {meta.traceback for meta in metas} == {"\x00\udc80"}

    def test_an_unstorable_value_leaves_the_old_record(self, backend: Backend) -> None:
        backend.mark_as_started("t", "old")
        loop: list[Any] = []
        loop.append(loop)
        deep: list[Any] = []
        for _ in range(2000):
            deep = [deep]
        for value in sys.stdout, loop, deep:
            with pytest.raises(EncodeError, match="'t'"):
                backend.store_many([Write("other", 1, "SUCCESS"), Write("t", value, "SUCCESS")])
        assert [meta.result for meta in backend.get_many(["t", "other"]).values()] == ["old", None]

    @pytest.mark.parametrize("size", [70_000, 2_000_000, 9 * 2**20, 20_000_000])
    def test_a_large_value_is_exact_or_refused_at_once(self, backend: Backend, size: int) -> None:
        value = random.Random(size).randbytes(size)
        backend.mark_as_started("t", "old")
        events: list[Any] = []
        try:
            with configured(backend, on_event=events.append):
                backend.mark_as_done("t", value)
        except ResultTooLarge:
            assert size > 70_000
            assert [event.kind for event in events if event.kind == "retry"] == []
            assert backend.get_task_meta("t").result == "old"
        else:
            intact = backend.get_task_meta("t").result == value  # or a failure would print both
            assert intact

    def test_mixed_settings_read_each_other(self, backend: Backend) -> None:
        value = {"text": "ab" * 1000}
        with configured(backend, serializer="json", compression="zlib"):
            backend.mark_as_done("json", value)
            backend.mark_as_done("bomb", "0" * 100_000)
        with configured(backend, serializer="pickle"):
            backend.mark_as_done("pickle", value)
        with configured(backend, max_result_bytes=50_000):
            metas = backend.get_many(["json", "pickle", "bomb"])
        assert metas["json"].result == value
        for task_id, reason in ("pickle", "accept="), ("bomb", "max_result_bytes"):
            assert metas[task_id].status == "SUCCESS"
            with pytest.raises(DecodeError, match=reason):
                metas[task_id].unwrap()

    def test_a_failure_raises_as_the_original_did(self, backend: Backend) -> None:
        try:
            raise Quota("ada", 3)
        except Quota as exc:
            backend.mark_as_failure("t", exc)
        meta = backend.get_task_meta("t")
        with pytest.raises(Quota, match=r"^ada is over 3$") as raised:
            meta.unwrap()
        assert (raised.value.user, raised.value.limit) == ("ada", 3)
        assert 'raise Quota("ada", 3)' in str(meta.traceback)

    def test_recording_a_failure_never_fails(self, backend: Backend) -> None:
        assert backend.mark_as_failure("odd", ValueError(sys.stdout, 1))
        assert backend.mark_as_failure("huge", ValueError("x" * 20_000_000), "y" * 20_000_000)
        assert backend.mark_as_failure("dict", {"code": 7})
        odd, huge, plain = (m.result for m in backend.get_many(["odd", "huge", "dict"]).values())
        assert (type(odd), str(odd)) == (ValueError, f"({sys.stdout!r}, 1)")
        assert (type(huge), "characters cut" in str(huge)) == (ValueError, True)
        assert plain == {"code": 7}
