"""Changing a SQL store's schema while others use it, and using it with few rights."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import sqlalchemy

from result_backends import Backend, BackendError, BackendStoreError, ConfigurationError
from result_backends.retry.backoff import Exponential
from result_backends.stores.sql import SQLBackend, altering
from result_backends.stores.sql.compiling import Statement
from result_backends.testing.contract.helpers import in_processes, listed, together
from tests.support import bulk, schemas
from tests.support.commands import run, start
from tests.support.servers import MYSQL, PASSWORD, PgBouncer, eventually

on_servers = pytest.mark.parametrize("store", ["postgresql", "mariadb", MYSQL])
on_all = pytest.mark.parametrize("store", ["sqlite", "postgresql", "mariadb", MYSQL])
_QUEUED = {
    "postgresql": "SELECT query FROM pg_stat_activity WHERE wait_event_type = 'Lock'",
    "mysql": "SELECT info FROM information_schema.processlist WHERE state LIKE '%metadata lock'",
}


@pytest.fixture
def table(backend):
    return f"rb_tasks_{backend.settings.namespace}"


@pytest.fixture
def query(store, shared_server):
    def rows(text):
        with closing(shared_server(store).client()) as connection:
            cursor = connection.cursor()
            cursor.execute(text)
            return cursor.fetchall() if cursor.description else None

    return rows


@pytest.fixture
def queued(store, query, table):
    """The statements on the test's tables that wait for a lock."""
    text = _QUEUED.get(store, _QUEUED["mysql"])
    return lambda: [statement for (statement,) in query(text) if table in statement]


@pytest.fixture
def dump(store, shared_server, table):
    """Keeps the table open under one snapshot, as pg_dump and mysqldump do."""

    @contextmanager
    def dumping():
        with closing(shared_server(store).client()) as connection:
            cursor = connection.cursor()
            cursor.execute("BEGIN" + " ISOLATION LEVEL REPEATABLE READ" * (store == "postgresql"))
            cursor.execute(f"SELECT count(*) FROM {table}")
            yield

    return dumping


@pytest.fixture
def old_store(backend):
    backend.mark_as_failure("old", KeyError(), extra={"worker": "w"})
    schemas.as_the_first_release_left_it(backend)


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(altering, "_PAUSE", Exponential(0.2, 0.2, jitter=False))


def migrate(url):
    with Backend.from_url(url, attempt_timeout=120, max_retries=0) as backend:
        return backend.rb_engine.store.schema.migrate(True)


def is_up_to_date(url):
    return run("migrate", "--sql", "--url", url).stdout == ""


@on_servers
@pytest.mark.usefixtures("old_store", "short_pauses")
def test_old_processes_go_on_while_migrate_waits_for_a_dump(
    url, table, dump, query, queued, caplog
):
    with ThreadPoolExecutor() as pool:
        with dump():
            migration = pool.submit(migrate, url)
            eventually(queued)
            query(f"UPDATE {table} SET updated_at = 1")
            assert list(query(f"SELECT updated_at FROM {table}")) == [(1,)]
            eventually(lambda: "waiting for another session" in caplog.text)
            assert not migration.done()
        assert migration.result()
    assert is_up_to_date(url)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "lacking"),
    [
        ("postgresql", "columns"),
        ("postgresql", "indexes"),
        ("mariadb", "indexes"),
        ("mysql", "columns"),
    ],
)
def test_nothing_stays_queued_after_migrate_is_killed(url, backend, dump, queued, lacking):
    run("migrate", "--url", url)
    if lacking == "columns":
        schemas.as_the_first_release_left_it(backend)
    else:
        schemas.without_search_indexes(backend)
    # Without create_schema, what queues is the migration and not its first look at the store.
    with dump(), start("migrate", "--url", f"{url}&create_schema=false") as command:
        try:
            eventually(queued)
        finally:
            command.kill()
        command.wait()
        eventually(lambda: not queued(), 20)
    run("migrate", "--url", url)
    assert is_up_to_date(url)


@pytest.mark.parametrize("store", ["postgresql"])
@pytest.mark.usefixtures("old_store", "short_pauses")
def test_migrate_gives_up_on_an_endless_dump_and_says_why(url, dump, table):
    with dump():
        done = run("migrate", "--url", f"{url}&attempt_timeout=1&max_retries=0", code=1)
    assert f"such as a dump, has {table} open" in done.stderr


@on_servers
def test_the_first_tag_and_entry_are_written_during_a_dump(backend, dump):
    backend.mark_as_started("t")
    with dump():
        once = backend.using(max_retries=0)
        assert once.mark_as_done("tagged", tags=["a"])
        assert once.emit("t", 1)
    assert listed(backend, tag="a") == ["tagged"]


@on_servers
@pytest.mark.usefixtures("old_store")
def test_first_use_does_not_queue_again_for_each_write(url, opened, dump, queued, monkeypatch):
    monkeypatch.setattr(altering, "_PAUSE", Exponential(600, jitter=False))
    backend = opened(url, max_retries=0, attempt_timeout=20)
    causes = []
    with dump():
        for _ in range(2):
            with pytest.raises(BackendStoreError, match=r"such as a dump.*migrate") as raised:
                backend.mark_as_done("tagged", tags=["a"])
            assert raised.value.transient
            causes.append(raised.value.__cause__.__cause__)
        assert not queued()
    assert "lock" in str(causes[0]).lower()
    assert causes[1] is None


@on_servers
@pytest.mark.usefixtures("old_store", "short_pauses")
def test_first_use_tries_again_until_a_dump_ends(url, opened, dump):
    events = []
    backend = opened(url, on_event=events.append, call_timeout=120)
    with ThreadPoolExecutor() as pool:
        with dump():
            written = pool.submit(backend.mark_as_done, "tagged", tags=["a"])
            eventually(lambda: events)
        assert written.result()
    assert listed(backend, tag="a") == ["tagged"]


@on_all
@pytest.mark.usefixtures("old_store")
def test_many_processes_upgrade_the_schema_at_once(url, opened):
    def write(n):
        return Backend.from_url(url).mark_as_failure(str(n), KeyError(), tags=["a"])

    assert in_processes(8, write) == [True] * 8
    backend = opened(url)
    assert (backend.count_tasks(tag="a"), backend.count_tasks(error_type="KeyError")) == (8, 8)
    assert backend.get_task_meta("old").error_type == "KeyError"


@on_all
@pytest.mark.usefixtures("old_store")
def test_without_create_schema_an_old_table_is_left_alone_until_migrate(url, opened):
    backend = opened(url, create_schema=False)
    for call in backend.get_task_meta, backend.mark_as_done, backend.history:
        with pytest.raises(ConfigurationError, match=r"create_schema is off.*backends migrate"):
            call("old")
    assert "ADD COLUMN format_3" in run("migrate", "--sql", "--url", url).stdout
    run("migrate", "--url", url)
    assert is_up_to_date(url)
    assert backend.mark_as_done("tagged", tags=["a"])
    assert listed(backend, worker="w") == ["old"]


@on_all
def test_a_newer_schema_is_refused(url, backend, table, opened):
    bulk.sql(backend, f"ALTER TABLE {table} ADD COLUMN format_4 BIGINT")
    later = opened(url)
    for call in lambda: later.mark_as_done("t"), lambda: migrate(url):
        with pytest.raises(ConfigurationError, match=r"version 4.*Upgrade result-backends"):
            call()
    assert not bulk.sql(backend, f"SELECT 1 FROM {table}")


@on_all
def test_tables_that_are_dropped_while_in_use_are_made_again(backend):
    backend.mark_as_started("t")
    schemas.without_side_tables(backend)
    assert backend.using(max_retries=0).mark_as_done("t", tags=["a"])
    assert (listed(backend, tag="a"), backend.history("t")) == (["t"], [])


@pytest.mark.slow
@pytest.mark.parametrize("store", ["mariadb", "mysql"])
def test_first_use_leaves_a_table_that_would_be_copied_to_migrate(url, backend, table, opened):
    backend.mark_as_done("t", 1)
    schemas.as_the_second_release_left_it(backend)
    bulk.sql(backend, f"ALTER TABLE {table} ROW_FORMAT=COMPRESSED")
    with pytest.raises(ConfigurationError, match=r"cannot change it quickly.*backends migrate"):
        opened(url).get_task_meta("t")
    run("migrate", "--url", url)
    assert opened(url).get_task_meta("t").result == 1


@on_all
@pytest.mark.usefixtures("old_store", "short_pauses")
def test_migrations_that_start_together_all_succeed(url):
    assert any(together(4, lambda _: migrate(url)))
    assert is_up_to_date(url)


@pytest.mark.parametrize("store", ["postgresql"])
@pytest.mark.parametrize("pooler", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_second_migrate_leaves_a_half_built_index_alone(
    url, backend, table, dump, query, queued, caplog, shared_server, own_server, pooler
):
    def index():
        return query(f"SELECT to_regclass('ix_error_{table}')::oid")

    migrate(url)
    schemas.without_search_indexes(backend)
    if pooler:
        server = shared_server("postgresql")
        url = url.replace(server.url(), own_server(PgBouncer(server, sessions=4)).url())
    with ThreadPoolExecutor() as pool:
        with dump():
            first = pool.submit(migrate, url)
            eventually(queued)
            half_built = index()
            second = pool.submit(migrate, url)
            eventually(lambda: "waiting for another migration" in caplog.text, 30)
            assert backend.mark_as_done("t")
        assert first.result()
        assert second.result()
    assert index() == half_built != [(None,)]
    assert is_up_to_date(url)


@pytest.mark.parametrize("store", ["postgresql"])
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_ready_engine_is_migrated_in_its_own_schema(store, shared_server, table, query, driver):
    schema, url = f"s{uuid.uuid4().hex[:8]}", shared_server(store).url()
    query(f"CREATE SCHEMA {schema}")
    engine = sqlalchemy.create_engine(
        url.replace(store, f"{store}+{driver}"),
        execution_options={"schema_translate_map": {None: schema}},
    )
    backend = SQLBackend(engine=engine, namespace=table.removeprefix("rb_tasks_"))
    backend.mark_as_done("t")
    query(f"DROP INDEX {schema}.ix_error_{table}")
    query(f"ALTER TABLE {schema}.{table} DROP COLUMN tags")
    statements = backend.rb_engine.store.schema.migrate(True)
    assert all(schema in statement for statement in statements)
    assert any("CONCURRENTLY" in statement for statement in statements)
    assert backend.rb_engine.store.schema.migrate(False) == []
    engine.dispose()


@pytest.fixture
def limited_url(store, url, backend, table, query):
    """The URL of a user who has a right to the tasks' table alone."""
    backend.mark_as_started("t", tags=["a"])
    backend.emit("t", "entry")
    user = f"u{uuid.uuid4().hex[:8]}"
    how = "PASSWORD" if store == "postgresql" else "IDENTIFIED BY"
    query(f"CREATE USER {user} {how} '{PASSWORD}'")
    query(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user}")
    return url.replace("tester", user)


@on_servers
def test_an_outcome_waits_in_the_spool_for_a_user_who_may_upgrade(
    limited_url, url, backend, opened, tmp_path
):
    schemas.as_the_second_release_left_it(backend)
    with pytest.raises(ConfigurationError, match=r"this user may not.*result-backends migrate"):
        opened(limited_url).get_task_meta("t")
    assert opened(limited_url, spool=tmp_path).mark_as_done("t", 7)
    assert list(tmp_path.rglob("*.entry"))
    migrate(url)
    assert eventually(lambda: backend.get_task_meta("t").result) == 7
    assert backend.get_task_meta("t").tags == ["a"]


@on_servers
def test_a_table_that_may_not_be_read_is_never_taken_for_empty(limited_url, opened, url_of):
    user = opened(limited_url)
    assert user.get_task_meta("t").tags == ["a"]
    for table, call in [
        ("rb_journal", lambda: user.history("t")),
        ("rb_journal", lambda: next(user.stream("t", timeout=30))),
        ("rb_tags", lambda: user.list_tasks(tag="a")),
        ("rb_tags", lambda: user.count_tasks(tag="a")),
    ]:
        with pytest.raises(BackendError, match=f"{table}.*no right to it"):
            call()
    done = run("copy", limited_url, url_of("sqlite"), code=1)
    assert "rb_journal" in done.stderr


@on_servers
def test_a_copy_does_not_leave_tags_unsearchable(limited_url, opened, url_of):
    opened(source := url_of("sqlite")).mark_as_done("copied", tags=["a"])
    assert "rb_tags" in run("copy", source, limited_url, code=1).stderr


@pytest.mark.parametrize("store", ["mariadb", MYSQL])
def test_a_user_who_may_create_only_some_tables_is_told_to_migrate(url, backend, query, opened):
    user, namespace = f"u{uuid.uuid4().hex[:8]}", backend.settings.namespace
    query(f"CREATE USER {user} IDENTIFIED BY '{PASSWORD}'")
    for kind in "tasks", "members":
        query(f"GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON rb_{kind}_{namespace} TO {user}")
    with pytest.raises(ConfigurationError, match=r"denied.*rb_journal.*result-backends migrate"):
        opened(url.replace("tester", user)).mark_as_done("t")


@pytest.mark.parametrize("store", ["mariadb", MYSQL])
def test_first_tagged_writes_at_once_do_not_deadlock(url, opened, monkeypatch):
    """Both reach the end of the tags' table, and neither inserts before the other is ready to."""
    backend = opened(url, max_retries=0, attempt_timeout=90)
    backend.mark_as_started("a", tags=["x"])
    both, run_many = threading.Barrier(2), Statement.run_many

    def in_step(statement, cursor, rows):
        both.wait(60)
        run_many(statement, cursor, rows)

    monkeypatch.setattr(Statement, "run_many", in_step)
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda task_id: backend.mark_as_done(task_id, tags=["x"]), "bc"))
    assert sorted(listed(backend, tag="x")) == ["a", "b", "c"]
