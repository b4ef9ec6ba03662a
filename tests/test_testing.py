"""The contract suite must be able to fail, and the fakes to be used."""

import pytest

from result_backends import ConfigurationError
from result_backends.testing import FAKES, fake_backend

STORE = """
import time
import pytest
from result_backends.stores.memory import MemoryBackend
from result_backends.testing import BackendContract

class Store(MemoryBackend):
{methods}

class TestStore(BackendContract):
    @pytest.fixture
    def backend(self):
        return Store()
"""
BROKEN = {
    "no guard": (
        "test_no_write_replaces_a_final_state",
        """
    def _write(self, changes):
        return super()._write([c._replace(never=frozenset()) for c in changes])
""",
    ),
    "a guard that is not atomic": (
        "test_racing_first_writes_have_one_winner",
        """
    def _write(self, changes):
        allowed = [c.apply(self._live(c.record.task_id)) is not None for c in changes]
        time.sleep(0.05)
        kept = [c for c, ok in zip(changes, allowed) if ok]
        super()._write([c._replace(never=frozenset(), only=None) for c in kept])
        return allowed
""",
    ),
    "no expiry": (
        "test_each_record_has_its_own_expiry",
        """
    def _write(self, changes):
        return super()._write([c._replace(ttl=None) for c in changes])
""",
    ),
    "case-folded ids": (
        "test_ids_are_compared_exactly",
        """
    def _write(self, changes):
        fold = lambda r: r._replace(task_id=r.task_id.lower())
        return super()._write([c._replace(record=fold(c.record)) for c in changes])

    def _read(self, task_ids):
        return [r._replace(task_id=i) for i in task_ids if (r := self._live(i.lower()))]
""",
    ),
    "no tokens": (
        "test_a_write_recognises_itself_after_a_lost_reply",
        """
    def _read(self, task_ids):
        return [r._replace(token=0, first_token=0) for r in super()._read(task_ids)]
""",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_store_fails_the_contract(pytester, fault):
    test, methods = BROKEN[fault]
    pytester.makepyfile(STORE.format(methods=methods))
    run = pytester.runpytest_subprocess("-k", f"{test} or test_unknown_queued", "-x", "--maxfail=9")
    run.stdout.fnmatch_lines([f"FAILED *::{test}*", "* 1 passed*"])
    run.stdout.fnmatch_lines(["E  *assert*"])


@pytest.mark.parametrize("result_backend", FAKES, indirect=True)
def test_the_fixture_gives_an_empty_backend_of_each_kind(result_backend, request):
    assert result_backend.mark_as_done("t", 1)
    assert (
        result_backend.get_task_meta("t").source == request.node.callspec.params["result_backend"]
    )


def test_an_unknown_fake_is_named():
    with pytest.raises(ConfigurationError, match="Did you mean 'mongodb'"):
        fake_backend("mongo")
