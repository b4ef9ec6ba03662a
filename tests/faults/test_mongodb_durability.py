"""What a standalone MongoDB keeps through kill -9, and which writes pay for that."""

import uuid
from contextlib import ExitStack
from functools import partial

import pytest
from pymongo import WriteConcern
from pymongo.errors import AutoReconnect
from pymongo.monitoring import CommandListener

from result_backends import Backend, TieredBackend, Write
from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends._groups.groups import Group
from result_backends.stores.mongodb import MongoBackend, durability, writes
from tests.support.servers import MongoDB, started

IDS = [f"t{n}" for n in range(300)]
UNFINISHED = [Write(task_id, None, "STARTED") for task_id in IDS]


def results(backend):
    return [meta.result for meta in backend.get_many(IDS).values()]


@pytest.fixture(scope="module")
def server():
    with ExitStack() as stack:
        yield started(stack, MongoDB("--journalCommitInterval", 500))


@pytest.mark.slow
class TestKill:
    """Each test's kill comes straight after its last write, which nothing else has flushed."""

    @pytest.fixture
    def connect(self, server, opened):
        return partial(opened, server.url(), namespace=f"t{uuid.uuid4().hex[:12]}")

    def crash(self, server):
        server.kill()
        server.start()

    def test_no_acknowledged_outcome_is_lost(self, server, connect):
        backend = connect()
        assert all(backend.mark_as_done(task_id, task_id) for task_id in IDS)
        self.crash(server)
        assert results(connect()) == IDS

    def test_a_batch_through_a_ready_client_with_w_1_is_kept(self, server, connect):
        namespace = connect().settings.namespace
        with server.client(w=1) as client:
            backend = MongoBackend(client=client, namespace=namespace)
            backend.store_many(UNFINISHED)
            assert all(backend.store_many(Write(i, i, "SUCCESS") for i in IDS))
            self.crash(server)
        assert results(connect()) == IDS

    def test_a_chord_members_value_is_kept(self, server, connect):
        group = Group(connect().rb_engine, "chord")
        for member in IDS[:20]:
            group.report(member, member.encode())
        self.crash(server)
        assert len(Group(connect().rb_engine, "chord").read_members()) == 20

    def test_a_forgotten_result_stays_away(self, server, connect):
        backend = connect(driver_options={"journal": True})
        backend.mark_as_done("t", "private")
        connect().forget("t")
        self.crash(server)
        assert not connect().get_task_meta("t").exists

    def test_a_retry_that_finds_its_own_write_waits_for_the_journal(
        self, server, connect, monkeypatch
    ):
        backend, hasty = connect(), connect(driver_options={"journal": False})
        backend.mark_as_started("t")

        def cut_off_before_the_journal(db, changes):
            monkeypatch.undo()
            assert hasty.rb_engine.store.write(changes) == [True]
            raise AutoReconnect("connection closed")

        monkeypatch.setattr(writes, "write", cut_off_before_the_journal)
        # With a condition, the retry reads first and has nothing left to write.
        assert backend.mark_as_done("t", 1, if_state="STARTED")
        self.crash(server)
        assert connect().get_task_meta("t").result == 1


class Waits(CommandListener):
    """``of(call)`` says, for each write that the call sends, whether it waits for the journal."""

    def __init__(self):
        self._seen = []

    def started(self, event):
        if event.command_name in ("insert", "update", "delete", "findAndModify"):
            self._seen.append(event.command.get("writeConcern", {}).get("j", False))

    def succeeded(self, event):
        pass

    failed = succeeded

    def of(self, call, *args, **keywords):
        self._seen = []
        call(*args, **keywords)
        return self._seen


@pytest.fixture
def waits():
    return Waits()


@pytest.fixture
def watched(url_of, opened, waits):
    options = {"event_listeners": [waits]}

    def open_one(query="", **more):
        backend = opened(url_of("mongodb") + query, driver_options=options, **more)
        backend.mark_as_started("first")  # which also writes the schema's version
        return backend

    return open_one


@pytest.mark.parametrize("query", ["", "&w=1"])
def test_only_outcomes_wait_for_the_journal(watched, waits, query):
    backend = watched(query, final_states=["SUCCESS", "SHIPPED"])
    for state in "PENDING", "STARTED", "PROGRESS", "RETRY":
        assert waits.of(backend.store_result, "t", 1, state) == [False]
    assert waits.of(backend.store_many, UNFINISHED) == [False]
    for state in "SUCCESS", "FAILURE", "REVOKED", "SHIPPED":
        assert waits.of(backend.store_result, state, 1, state) == [True]
    assert waits.of(backend.store_many, [*UNFINISHED, Write("t", 1, "SUCCESS")]) == [True]
    ends = [Write(task_id, 1, "SUCCESS", if_state="STARTED") for task_id in IDS]
    assert waits.of(backend.store_many, ends) == [True]
    assert waits.of(backend.forget, "t") == [True]
    for task_id in IDS[:20]:  # a run of new ids, which ends in plain inserts
        assert waits.of(backend.mark_as_done, f"new {task_id}") == [True]


def test_a_claim_waits_since_its_outcome_needs_it_and_its_progress_does_not(watched, waits):
    backend, runs = watched(), []
    assert waits.of(lambda: runs.append(backend.claim("t", lease=600))) == [False, True]
    with runs[0] as task:
        assert waits.of(task.progress, 1) == [False]
        assert waits.of(task.emit, "line") == [False]
        assert waits.of(task.done, 1)[0]


def test_an_operators_delete_waits_and_takes_the_older_entries(watched, waits, shared_server):
    backend = watched()
    backend.mark_as_started("t")
    for line in range(40):
        backend.emit("t", line)
    engine = backend.rb_engine
    with shared_server("mongodb").client() as client:
        entries = client.results[f"rb_journal_{backend.settings.namespace}"]
        assert entries.count_documents({}) > 0
        assert waits.of(list, Operator(engine).forget(targets.named(engine, ["t"])))[0]
        assert entries.count_documents({}) == 0


def test_a_hot_tiers_copies_do_not_wait(watched, waits, url_of):
    with TieredBackend(watched(), Backend.from_url(url_of("sqlite"))) as tiers:
        assert waits.of(tiers.mark_as_done, "t", 1) == [False]
        assert tiers.get_task_meta("t").source == "mongodb"


@pytest.mark.parametrize("journal", [False, True])
def test_the_url_may_decide_for_every_write(watched, waits, journal):
    backend = watched(f"&journal={str(journal).lower()}")
    assert waits.of(backend.mark_as_started, "t") == [journal]
    assert waits.of(backend.mark_as_done, "t") == [journal]


def test_the_older_option_fsync_still_works(watched):
    assert watched("&fsync=true").mark_as_done("t")


@pytest.mark.parametrize(
    ("query", "warnings"), [("", 0), ("&w=1", 0), ("&journal=true", 0), ("&journal=false", 1)]
)
def test_health_warns_of_a_url_that_waives_the_journal(watched, query, warnings):
    health = watched(query).health(60)
    assert health.status == "healthy"
    assert ["journal=false" in each for each in health.warnings] == [True] * warnings


def test_health_warns_of_a_ready_client_that_waives_the_journal(shared_server):
    with shared_server("mongodb").client(journal=False) as client:
        (warning,) = MongoBackend(client=client).health(60).warnings
    assert "journal=false" in warning


def test_through_a_router_any_number_may_be_short_of_a_majority():
    router = {"msg": "isdbgrid"}
    assert durability.risks(WriteConcern(w="majority"), router) == []
    assert "w=2" in durability.risks(WriteConcern(w=2), router)[0]
