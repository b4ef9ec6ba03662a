"""Reading a state without its result, and results that take a second read."""

from __future__ import annotations

import pytest

from result_backends._model import SMALL_PAYLOAD
from result_backends.backend import Backend
from result_backends.errors import DecodeError
from result_backends.meta import TaskMeta
from result_backends.testing.contract.helpers import PATIENCE

_LARGE = "x" * (3 * SMALL_PAYLOAD)


def _has_only_a_state(meta: TaskMeta) -> bool:
    for field in "result", "traceback", "extra":
        with pytest.raises(DecodeError, match="payload=False"):
            meta[field]
    return meta.exists


class PayloadContract:
    def test_a_state_can_be_read_without_its_payload(self, backend: Backend) -> None:
        backend.mark_as_done("small", 1, name="n")
        backend.mark_as_started("large", _LARGE, extra={"user": 7})
        whole = backend.get_many(["small", "large", "unknown"])
        bare = backend.get_many(whole, payload=False)
        fields = set(whole["small"].keys()) - {"result", "traceback", "extra", "source"}
        for task_id, meta in whole.items():
            assert {f: bare[task_id][f] for f in fields} == {f: meta[f] for f in fields}
        assert _has_only_a_state(bare["small"])
        assert _has_only_a_state(backend.get_task_meta("large", payload=False))
        assert bare["unknown"].result is None
        if "listing" in backend.capabilities:
            items = backend.list_tasks(payload=False).items
            assert list(map(_has_only_a_state, items)) == [True, True]

    def test_a_wait_has_the_whole_of_a_result_of_any_size(self, backend: Backend) -> None:
        sizes = range(SMALL_PAYLOAD - 40, SMALL_PAYLOAD + 1600, 13)
        for size in [*sizes[:6], *sizes[-12:]]:
            backend.mark_as_done(str(size), "x" * size)
            assert backend.wait(str(size), PATIENCE).result == "x" * size
        backend.mark_as_started("t", _LARGE)
        updates = backend.watch("t", PATIENCE)
        assert next(updates).result == _LARGE
        backend.mark_as_done("t", _LARGE + "y")
        assert [meta.result for meta in updates] == [_LARGE + "y"]
