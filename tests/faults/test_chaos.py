import os

import pytest

from tests.faults import chaos
from tests.support.load import judge

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("CHAOS_SEED", "1"))


def test_promises_hold_under_random_faults(site, connect):
    history, retries = chaos.run(site, SEED)
    assert judge(connect(site.url()), history, dirty_reads=site.dirty_reads) == []
    assert retries
    assert {(step.kind, step.accepted) for step in history} == {
        *(("write", True), ("write", False), ("read", None), ("wait", None))
    }


def remove_the_guard(backend):
    write = backend._write
    backend._write = lambda changes: write([c._replace(never=frozenset()) for c in changes])


def lose_some_writes(backend):
    write = backend._write

    def forgetful(changes):
        return [change.record.task_id.endswith("c0-1") or write([change])[0] for change in changes]

    backend._write = forgetful


@pytest.mark.parametrize("store", ["redis"])
@pytest.mark.parametrize(
    ("sabotage", "rules"),
    [
        (remove_the_guard, {"not one winner", "a final state changed"}),
        (lose_some_writes, {"an acknowledged write is missing"}),
    ],
)
def test_checker_catches_a_broken_store(site, sabotage, rules, connect):
    history, _ = chaos.run(site, SEED, faults=1, sabotage=sabotage)
    assert {rule for rule, _ in judge(connect(site.url()), history)} >= rules
