"""A write may land and its reply be lost."""

import itertools

import pytest

from result_backends import BackendStoreError, Write
from result_backends._groups.groups import Group
from tests.support.servers import eventually
from tests.support.sites import SERVED, having

pytestmark = pytest.mark.slow

_numbers = itertools.count()


def each_reply_lost(site, prepare, act, quietly=False):
    """Yield ``(id, act(id))`` with the first reply lost, then the second, until none is left."""
    for skip in itertools.count():
        task_id, lost = f"t{next(_numbers)}", site.proxy.lost
        prepare(task_id)
        with site.proxy.losing_reply(skip, quietly):
            outcome = act(task_id)
        if site.proxy.lost == lost:
            assert skip > 0
            return
        yield task_id, outcome


@pytest.mark.parametrize("connection", ["fresh", "pooled"])
@pytest.mark.parametrize("store", SERVED)
def test_final_write_knows_that_it_won(site, connection, front, connect):
    backend = connect(site.url(), front)

    def prepare(task_id):
        backend.mark_as_started(task_id)
        if connection == "fresh":
            backend.close()

    for task_id, accepted in each_reply_lost(site, prepare, lambda i: backend.mark_as_done(i, i)):
        assert accepted is True
        assert backend.get_task_meta(task_id).result == task_id


@pytest.mark.parametrize("store", SERVED)
def test_refused_write_knows_that_it_lost(site, front, connect):
    backend = connect(site.url(), front)
    won, late = (lambda i, value=value: backend.mark_as_done(i, value) for value in ("won", "late"))
    for task_id, accepted in each_reply_lost(site, won, late):
        assert accepted is False
        assert backend.get_task_meta(task_id).result == "won"


@pytest.mark.parametrize("quietly", [False, True], ids=["reset", "partition"])
@pytest.mark.parametrize("store", SERVED)
def test_batch_reports_each_outcome(site, quietly, connect):
    """After a partition the server still has the old session, and any locks that it took."""
    backend = connect(site.url(), call_timeout=30)

    def prepare(task_id):
        backend.mark_as_done(f"{task_id}-done")
        backend.mark_as_started(f"{task_id}-started")

    def act(task_id):
        return backend.store_many(
            [
                Write(f"{task_id}-new", 1, "PENDING", if_absent=True),
                Write(f"{task_id}-done", 1, "FAILURE"),
                Write(f"{task_id}-started", 1, "RETRY", if_state="STARTED"),
            ]
        )

    for _, outcomes in each_reply_lost(site, prepare, act, quietly):
        assert outcomes == [True, False, True]


@pytest.mark.parametrize("store", [store for store in SERVED if store != "memcached"])
def test_last_member_of_a_group_gets_the_one_claim(site, connect):
    backend = connect(site.url())

    def prepare(group_id):
        Group(backend.rb_engine, group_id).set_size(2)
        Group(backend.rb_engine, group_id).report("a", b"a")

    def act(group_id):
        with Group(backend.rb_engine, group_id).report("b", b"b") as claim:
            return sorted(claim.payloads())

    for group_id, payloads in each_reply_lost(site, prepare, act):
        assert payloads == [b"a", b"b"]
        assert Group(backend.rb_engine, group_id).report("b", b"b") is None


@pytest.mark.parametrize("connection", ["fresh", "pooled"])
@pytest.mark.parametrize("store", SERVED)
def test_write_that_landed_is_never_said_to_have_failed(site, connection, front, connect):
    backend = connect(site.url(), front, max_retries=0, attempt_timeout=10)
    reader = connect(site.url())

    def prepare(task_id):
        reader.mark_as_started(task_id)
        backend.close()
        if connection == "pooled":
            eventually(lambda: backend.mark_as_started(task_id))

    def act(task_id):
        try:
            return backend.mark_as_done(task_id)
        except BackendStoreError as error:
            return "unknown" if error.outcome_unknown else False

    ends = set()
    for _ in range(5):  # pymongo's heartbeats may take the write's turn
        for task_id, end in each_reply_lost(site, prepare, act):
            ends.add((end, reader.get_task_meta(task_id).ready))
        if ("unknown", True) in ends:
            break
    assert ("unknown", True) in ends
    assert not ends & {(False, True), (True, False)}


@pytest.mark.parametrize(("store", "fault"), having("refusing", "read_only"))
def test_write_that_was_turned_away_is_known_to_have_failed(site, fault, front, connect):
    connect(site.url()).mark_as_started("t")
    backend = connect(site.url(), front, max_retries=1)
    with getattr(site, fault)(), pytest.raises(BackendStoreError) as raised:
        backend.mark_as_done("t", 1)
    assert (raised.value.transient, raised.value.outcome_unknown) == (True, False)


@pytest.mark.parametrize("store", ["redis", "postgresql", "mariadb"])
def test_write_that_could_not_log_in_is_known_to_have_failed(site, connect):
    with site.silent(), pytest.raises(BackendStoreError) as raised:
        connect(site.url(), max_retries=0).mark_as_done("t", 1)
    assert (raised.value.transient, raised.value.outcome_unknown) == (True, False)
