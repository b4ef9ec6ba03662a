"""What a journal leaves on a server, and how it gets there."""

import re
import sqlite3
import uuid
from contextlib import closing

import pytest

from result_backends import ConfigurationError, DecodeError, EncodeError, ResultTooLarge
from result_backends._display.task import TaskView
from result_backends._waiting.waiting import Wait
from result_backends.integrations.celery.updates import Updates
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import configured, eventually, expired, in_processes
from tests.support.commands import run
from tests.support.schemas import without_side_tables
from tests.support.servers import PASSWORD, STORES

JOURNALED = [store for store in STORES if store != "memcached"]
SQL = ["sqlite", "postgresql", "mariadb"]


@pytest.fixture
def stored_entries(store, backend, shared_server, tmp_path):
    """How many entries the server holds, whether or not they can be read."""
    namespace = backend.settings.namespace

    def count():
        if store == "redis":
            with shared_server(store).client() as client:
                return sum(
                    client.hlen(key) // 2 - 1 for key in client.keys(f"{namespace}:rb:group:*")
                )
        if store == "mongodb":
            with shared_server(store).client() as client:
                return client.results[f"rb_journal_{namespace}"].count_documents({})
        db = (
            sqlite3.connect(tmp_path / "r.db")
            if store == "sqlite"
            else shared_server(store).client()
        )
        with closing(db):
            cursor = db.cursor()
            cursor.execute(f"SELECT count(*) FROM rb_journal_{namespace}")
            return cursor.fetchone()[0]

    return count


def emit_many(backend, count, task_id="t"):
    backend.mark_as_started(task_id)
    assert all(backend.emit(task_id, n) for n in range(count))


@pytest.mark.parametrize("store", JOURNALED)
def test_entries_leave_the_server_past_the_limit_and_with_their_record(backend, stored_entries):
    with configured(backend, journal_limit=20):
        emit_many(backend, 330)
    assert 0 < stored_entries() <= 140
    backend.forget("t")
    assert stored_entries() == 0
    backend.mark_as_started("t", expires=2)
    assert all(backend.emit("t", "x" * 9000) for _ in range(2))
    assert stored_entries() == 2
    expired(backend, "t")
    eventually(lambda: backend.purge_expired() >= 0 and stored_entries() == 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("store", JOURNALED)
def test_twenty_processes_meet_a_store_that_has_no_journal_yet(backend):
    backend.mark_as_started("t")
    assert in_processes(20, lambda n: backend.emit("t", n)) == [True] * 20
    assert sorted(entry.value for entry in backend.history("t")) == list(range(20))


@pytest.mark.parametrize(
    "stores",
    ["sqlite>redis", "redis>mongodb", "mongodb>postgresql", "postgresql>mariadb", "mariadb>sqlite"],
)
def test_a_copy_takes_the_journal_and_a_second_one_the_rest(stores, url_of, opened):
    urls = list(map(url_of, stores.split(">")))
    source, destination = opened(urls[0], journal_limit=50, history=True), opened(urls[1])
    emit_many(source, 70)
    source.mark_as_done("no entries but its state")
    for more in range(3):
        run("copy", *urls)
        assert destination.history("t")[-50:] == source.history("t")
        assert all(source.emit("t", "more") for _ in range(more * 20))
    assert len(destination.history("no entries but its state")) == 1
    last = destination.history("t")[-1].seq
    assert destination.emit("t", "own")
    assert destination.history("t")[-1][::4] == (last + 1, "own")


@pytest.mark.parametrize("store", JOURNALED)
@pytest.mark.parametrize("more", [1, 3])
def test_a_copy_does_not_mix_journals_that_have_grown_in_both_stores(
    url, backend, opened, tmp_path, more
):
    source = opened(source_url := f"sqlite:///{tmp_path}/source.db")
    emit_many(source, 2)
    run("copy", source_url, url)
    assert all(source.emit("t", "old") for _ in range(more))
    assert backend.emit("t", "new")
    before = backend.history("t")
    assert "t: its journal has grown in both" in run("copy", source_url, url, code=1).stdout
    assert backend.history("t") == before


@pytest.mark.parametrize("store", SQL)
def test_without_create_schema_a_missing_table_names_migrate(url, opened):
    opened(url).mark_as_started("t")
    without_side_tables(opened(url))
    backend = opened(url, create_schema=False)
    with pytest.raises(ConfigurationError, match="result-backends migrate"):
        backend.emit("t", 1)
    assert "CREATE TABLE IF NOT EXISTS rb_journal_" in run("migrate", "--sql", "--url", url).stdout
    with pytest.raises(ConfigurationError):
        backend.emit("t", 1)
    for _ in range(2):
        assert "up to date" in run("migrate", "--url", url).stdout
    assert backend.emit("t", 1)


def test_the_printed_statements_make_a_working_store(tmp_path, opened):
    url = f"sqlite:///{tmp_path}/r.db"
    statements = run("migrate", "--sql", "--url", url).stdout
    assert not (tmp_path / "r.db").exists()
    with closing(sqlite3.connect(tmp_path / "r.db")) as db:
        db.executescript(statements)
    backend = opened(url, create_schema=False, history=True)
    assert backend.mark_as_done("t")
    assert len(backend.history("t")) == 1


@pytest.mark.parametrize("store", ["postgresql", "mariadb"])
def test_a_user_with_no_right_to_the_table_is_told_the_mend(store, url, opened, shared_server):
    opened(url).mark_as_started("t")
    user, tasks = f"u{uuid.uuid4().hex[:8]}", f"rb_tasks_{opened(url).settings.namespace}"
    with closing(shared_server(store).client()) as admin:
        how = "PASSWORD" if store == "postgresql" else "IDENTIFIED BY"
        admin.cursor().execute(f"CREATE USER {user} {how} '{PASSWORD}'")
        admin.cursor().execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tasks} TO {user}")
    backend = opened(url.replace("tester", user))
    assert backend.claim("other").done(1)
    with pytest.raises(ConfigurationError, match="result-backends migrate"):
        backend.emit("t", 1)
    assert opened(url).emit("t", "unseen")
    with pytest.raises(ConfigurationError, match="no right to it"):
        backend.history("t")
    view = TaskView(backend.rb_engine, backend.get_task_meta("t"), False)
    assert "no right to it" in view.history.problem
    assert list(Updates(backend.rb_engine).before(backend.get_task_meta("t"))) == []


@pytest.mark.parametrize("store", ["postgresql"])
def test_finding_the_end_of_a_new_journal_goes_through_none_of_it(backend, shared_server):
    backend.mark_as_started("t")
    for n in range(200):
        backend.emit("t", n)
    sql = backend._open_journal()._sql
    length, keys = sql.keys(["t"])
    with shared_server("postgresql").client() as client:
        plan = str(
            client.execute(f"EXPLAIN ANALYZE {sql.ranges(length, True).text}", keys).fetchall()
        )
    assert max(map(int, re.findall(r"(?:Filter: |actual \S+ rows=|loops=)(\d+)", plan))) == 1


@pytest.mark.parametrize("store", ["redis", "mongodb", "memcached"])
def test_migrate_on_a_store_without_tables(url):
    assert "up to date" in run("migrate", "--url", url).stdout
    assert "SQL store" in run("migrate", "--sql", "--url", url, code=2).stderr


def test_history_is_refused_at_once_where_there_is_no_journal(opened):
    with pytest.raises(ConfigurationError, match="memcached store keeps no journal"):
        opened("memcached://127.0.0.1:1?history=true")


def test_bad_items_and_arguments(opened):
    backend = opened("memory://")
    backend.mark_as_started("t")
    for value, error in (object(), EncodeError), ("x" * 2**20, ResultTooLarge):
        with pytest.raises(error):
            backend.emit("t", value)
    for after, error in ("3", TypeError), (True, TypeError), (-1, ValueError):
        with pytest.raises(error, match="after"):
            backend.stream("t", after)
    assert backend.history("t") == []


def test_a_value_that_cannot_be_read_or_kept_hides_no_later_entry(opened):
    writer = opened("memory://shared-journal", serializer="pickle", history=True)
    writer.mark_as_started("t", "x" * 2**21)
    writer.emit("t", "pickled")
    reader = opened("memory://shared-journal")
    reader.emit("t", "plain")
    large, pickled, plain = (entry.value for entry in reader.history("t"))
    assert (type(large), type(pickled), plain) == (DecodeError, DecodeError, "plain")
    assert ("1.0 MiB" in str(large), "accept=" in str(pickled)) == (True, True)


def test_a_slow_reader_gets_all_of_a_stream_that_ended_in_time(opened, monkeypatch):
    def see(self, task_id, record, see=Wait.see):
        done = see(self, task_id, record)
        seen.append(record)
        return done

    backend, seen = opened("memory://"), []
    monkeypatch.setattr(Wait, "see", see)
    emit_many(backend, 1)
    stream = backend.stream("t", timeout=60)
    assert next(stream).seq == 1
    backend.emit("t", "second")
    eventually(lambda: seen and seen[-1].token != seen[0].token)
    backend.mark_as_done("t")
    eventually(lambda: seen[-1].state == "SUCCESS")
    monkeypatch.setattr(Wait, "time_left", lambda self: 0)
    assert [entry.value for entry in stream] == ["second"]


def test_a_sweep_that_cannot_read_a_record_names_and_leaves_it(opened, caplog):
    opened("memory://pickled", serializer="pickle").mark_as_started("t", extra={"user": 7})
    assert opened("memory://pickled").fail_stuck(0) == []
    assert "'t' is stuck, and is left as it is: cannot decode" in caplog.text


def test_redact_sees_items_and_states(opened):
    backend = opened("memory://", history=True, redact=lambda part, value: "hidden")
    backend.mark_as_started("t", "secret")
    backend.emit("t", "secret")
    assert [entry.value for entry in backend.history("t")] == ["hidden"] * 2


def test_a_spooled_outcome_and_a_sweep_are_in_the_history(opened, tmp_path):
    backend = opened("memory://", history=True, spool=tmp_path)
    backend.mark_as_started("swept")
    assert backend.fail_stuck(0) == ["swept"]
    with inject_failures(backend, times=None):
        assert backend.mark_as_done("spooled")
    backend.wait("spooled", 20)
    assert [e.state for e in backend.history("swept")] == ["STARTED", "FAILURE"]
    assert [e.state for e in backend.history("spooled")] == ["SUCCESS"]
