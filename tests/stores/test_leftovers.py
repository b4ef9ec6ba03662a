"""With no expiry, nothing stays of chords, claims and reruns once their tasks are forgotten."""

from unittest.mock import patch

import pytest

from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends._engine import changes
from result_backends._groups.groups import Group, groups_of
from result_backends._migrations.leases import MARKER, marker_ids
from result_backends._model import digest, internal_id
from result_backends.testing.contract.helpers import eventually, together
from tests.stores.test_actions import Queue
from tests.support.commands import run

KINDS = "size", "claim", "note", "callback", "owner"


@pytest.fixture(params=["sqlite", "redis", "mongodb", "postgresql"])
def store(request):
    return request.param


@pytest.fixture
def backend(url, opened):
    return opened(url, expires=None)


@pytest.fixture
def on_redis(url_of, opened, shared_server):
    """A backend, and a function that gives the seconds that each of its keys has left."""
    backend = opened(url_of("redis"), expires=None, final_states="SUCCESS")
    with shared_server("redis").client() as client:
        pattern = f"{backend.settings.namespace}:*"
        yield backend, lambda: [client.ttl(key) for key in client.keys(pattern)]


def begun(backend, size=2):
    group = Group(backend.rb_engine, "g")
    group.reopen()
    group.set_note(b"shape")
    group.set_callback(b"callback")
    group.set_size(size)
    return group


def finish(group, member):
    """Report, and return the payloads that the callback is sent with, if it is."""
    if claim := group.report(member, member.encode()):
        with claim:
            return sorted(claim.payloads())
    return None


def left_of_the_chord(backend):
    engine = backend.rb_engine
    records = engine.read_many([internal_id(kind, "g") for kind in KINDS], "group")
    return len(records) + groups_of(engine).size(digest("g"))


def test_a_chord_that_has_ended_leaves_nothing_and_is_sent_once(backend):
    group = begun(backend)
    assert [finish(group, "a"), finish(group, "b")] == [None, [b"a", b"b"]]
    assert left_of_the_chord(backend) == 0
    assert [finish(group, member) for member in "abab"] == [None] * 4
    assert not group.awaits("a")
    group = begun(backend)  # the late duplicates count for nothing when it is sent anew
    assert [finish(group, "c"), finish(group, "d")] == [None, [b"c", b"d"]]
    assert left_of_the_chord(backend) == 0


def test_of_racing_duplicates_one_sends_the_callback(backend):
    for _ in range(3):
        group = begun(backend)
        sent = together(6, lambda n, group=group: finish(group, "ab"[n % 2]))
        assert list(filter(None, sent)) == [[b"a", b"b"]]


@pytest.mark.parametrize("step", range(1, 10))
def test_a_duplicate_that_the_chords_end_overtakes_at_any_step_sends_nothing(opened, step):
    backend = opened("memory://", expires=None)
    group, engine, sent, steps = begun(backend, 1), backend.rb_engine, [], []

    def overtaken(real):
        def call(*args, **options):
            steps.append(real)
            if len(steps) == step:
                sent.append(finish(group, "a"))
            return real(*args, **options)

        return call

    calls = {
        name: overtaken(getattr(engine, name)) for name in ("read", "read_many", "write", "run")
    }
    with patch.multiple(engine, **calls):
        sent.append(finish(Group(engine, "g"), "a"))
    assert sent == [[b"a"], None]
    assert left_of_the_chord(backend) == (step == 1)  # that one expires


def test_a_late_duplicate_expires(on_redis):
    backend, lifetimes = on_redis
    group = begun(backend, 1)
    assert finish(group, "a") == [b"a"]
    assert lifetimes() == []
    group.grow("b")
    assert finish(group, "a") is None
    assert [seconds > 0 for seconds in lifetimes()] == [True, True]


def test_a_swept_claim_leaves_nothing(on_redis):
    backend, lifetimes = on_redis
    backend.claim("t", lease=0.1)
    assert eventually(backend.fail_stuck) == ["t"]
    backend.forget("t")
    # The process's sign of life lasts for one more lease, and the tombstone for two minutes.
    eventually(lambda: [0 < seconds <= 120 for seconds in lifetimes()] == [True])


def test_a_reruns_receipt_expires(on_redis):
    backend, lifetimes = on_redis
    backend.mark_as_failure("t", KeyError())
    engine = backend.rb_engine
    assert list(Operator(engine, Queue()).retry(targets.named(engine, ["t"]))) == [("t", None)]
    backend.forget("t")
    assert [0 < seconds <= 3600 for seconds in lifetimes()] == [True, True]  # with the tombstone


def test_migrate_removes_the_markers_that_no_unfinished_task_has(backend, url):
    engine, markers = backend.rb_engine, {}
    for task_id in "running", "swept", "forgotten", "about to start":
        backend.mark_as_started(task_id)
        markers[task_id] = marker_ids(engine.read(task_id, "get_task_meta"))
        for marker in markers[task_id]:
            engine.write(changes.internal(marker, MARKER, f"30 {task_id}".encode(), None), "set")
    engine.write(changes.internal(internal_id("alive", "about to start"), " alive", b"", 60), "set")
    backend.mark_as_failure("swept", KeyError())
    backend.forget("forgotten")
    backend.forget("about to start")
    run("migrate", "--url", url)
    left = {task_id: len(engine.read_many(ids, "get_many")) for task_id, ids in markers.items()}
    assert left == {"running": 2, "swept": 0, "forgotten": 0, "about to start": 2}
