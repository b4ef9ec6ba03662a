"""Rows of older formats on SQL: reading them, writing over them, and converting them."""

from itertools import count

import pytest

from result_backends import Backend, BackendError, Write
from result_backends._upkeep.migrating import convert_old_records
from result_backends.stores.sql import upgrading
from result_backends.stores.sql.database import Database
from result_backends.testing.contract.helpers import listed
from tests.support import bulk, schemas
from tests.support.commands import run, start
from tests.support.servers import MYSQL, eventually

on_all = pytest.mark.parametrize("store", ["sqlite", "postgresql", "mariadb", MYSQL])
IDS = "whole", "passed by", "reused", "é\0"


def table_of(backend, kind="tasks"):
    return f"rb_{kind}_{backend.settings.namespace}"


def write_as_an_old_release(backend, task_id, assignments=""):
    """Give the row a new token, and leave the columns that the release does not know."""
    sets = ", ".join(filter(None, [assignments, "token = 1"]))
    bulk.sql(backend, f"UPDATE {table_of(backend)} SET {sets} WHERE task_id = '{task_id}'")


def fill_with_format_2(backend):
    """Leave rows whose fields are valid, partly stale, and those of an expired record."""
    for task_id in IDS:
        backend.mark_as_retry(task_id, OSError(), tags=["a"])
        backend.emit(task_id, "entry")
        backend.mark_as_failure(task_id, KeyError(), extra={"worker": "w", "queue": "q"})
    schemas.as_the_second_release_left_it(backend)
    write_as_an_old_release(backend, "passed by")
    write_as_an_old_release(backend, "reused", "first_token = 1")


def records(backend):
    return {record.task_id: record for record in backend._read(IDS)}


def older_rows(backend):
    older = "format_3 IS NULL OR format_3 <> token"
    return bulk.sql(backend, f"SELECT count(*) FROM {table_of(backend)} WHERE {older}")[0][0]


def migrate(backend):
    schema, cursor = backend.rb_engine.store.schema, None
    schema.migrate(True)
    while cursor := schema.convert(cursor)[1]:
        pass


def check_format_2(backend):
    assert [(r.tags, r.worker, r.error_type) for r in map(records(backend).get, IDS)] == [
        (("a",), "w", "KeyError"),
        (("a",), None, None),
        (None, None, None),
        (("a",), "w", "KeyError"),
    ]
    assert listed(backend, tag="a") == ["é\0", "passed by", "whole"]
    for filters in {"worker": "w"}, {"queue": "q"}, {"error_type": "KeyError"}:
        assert listed(backend, **filters) == ["é\0", "whole"]
        assert backend.count_tasks(**filters) == 2
    assert backend.count_tasks(tag="a") == 3
    assert [entry.value for entry in backend.history("passed by")] == ["entry"]


@on_all
def test_stale_fields_are_ignored_before_and_after_conversion(url, backend, opened):
    fill_with_format_2(backend)
    check_format_2(later := opened(url))
    ends = f"SELECT evict_at FROM {table_of(backend)} ORDER BY task_id"
    before = records(later), bulk.sql(later, ends)
    assert older_rows(later) == len(IDS)
    migrate(later)
    assert older_rows(later) == 0
    check_format_2(later)
    assert (records(later), bulk.sql(later, ends)) == before


@on_all
@pytest.mark.parametrize("batch", [False, True])
def test_a_write_over_an_old_row_keeps_only_its_own_tags(url, backend, opened, batch):
    fill_with_format_2(backend)
    later = opened(url, final_states=["SUCCESS"])
    writes = [Write(task_id, 1, "SUCCESS") for task_id in IDS]
    for some in [writes] if batch else zip(writes):
        assert all(later.store_many(some))
    found = map(records(later).get, IDS)
    assert [(r.tags, r.worker) for r in found] == [
        (None if task_id == "reused" else ("a",), None) for task_id in IDS
    ]


@on_all
def test_an_old_write_ends_a_claim_and_a_provisional_failure(backend):
    with backend.claim("claimed") as running:
        write_as_an_old_release(backend, "claimed")
        assert not running.done(1)
    backend.mark_as_failure("failed", KeyError())
    write_as_an_old_release(backend, "failed", "provisional = 1")
    assert not backend.mark_as_done("failed")
    assert backend.store_many(Write(t, 1, "SUCCESS") for t in ("failed", "new")) == [False, True]


@on_all
def test_migrate_finds_tags_that_were_written_without_their_table(backend, monkeypatch):
    monkeypatch.setattr(upgrading, "_CONVERSION_BATCH", 2)
    backend.store_many(Write(task_id, 1, "SUCCESS", tags=["a"]) for task_id in IDS)
    bulk.sql(backend, f"DELETE FROM {table_of(backend, 'tags')}")
    list(convert_old_records(backend.rb_engine))
    assert sorted(listed(backend, tag="a")) == sorted(IDS)


class Stopped(BackendError):
    pass


class StoppingCursor:
    """Runs statements, and after the n-th that is no query acts as if the process had died."""

    def __init__(self, cursor, changes_left):
        self._cursor, self._changes_left = cursor, changes_left

    def __getattr__(self, name):
        return getattr(self._cursor, name)

    def execute(self, text, *args, **options):
        if not self._changes_left:
            raise Stopped
        result = self._cursor.execute(text, *args, **options)
        if not text.startswith(("SELECT", "SHOW", "PRAGMA", "SET", "BEGIN", "LOCK")):
            self._changes_left.pop()
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "release"), [("sqlite", 2), ("postgresql", 1), ("mariadb", 1), ("mariadb", 2)]
)
def test_a_migration_that_stops_at_any_statement_can_be_run_again(
    store, url_of, release, monkeypatch
):
    monkeypatch.setattr(upgrading, "_CONVERSION_BATCH", 3)
    on_link = Database.on_link

    def is_stopped(backend, after):
        changes_left = [None] * after

        def stopping(database, link, work, args):
            def through(cursor, *rest):
                return work(StoppingCursor(cursor, changes_left), *rest)

            return on_link(database, link, through, args)

        with monkeypatch.context() as patch:
            patch.setattr(Database, "on_link", stopping)
            try:
                migrate(backend)
            except Stopped:
                return True
        return False

    for after in count(1):
        with Backend.from_url(url_of(store)) as backend:
            if release == 1:
                backend.store_many(Write(task_id, task_id, "SUCCESS") for task_id in IDS)
                schemas.as_the_first_release_left_it(backend)
            else:
                fill_with_format_2(backend)
            if not is_stopped(backend, after):
                break
            migrate(backend)
            assert (backend.rb_engine.store.schema.migrate(False), older_rows(backend)) == ([], 0)
            if release == 1:
                assert tuple(meta.result for meta in backend.get_many(IDS).values()) == IDS
            else:
                check_format_2(backend)
    assert after > 5


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
def test_a_killed_migration_is_finished_beside_a_writer(url, backend):
    rows = 20_000
    bulk.fill(backend, rows)
    with start("migrate", "--url", url) as command:
        try:
            eventually(lambda: older_rows(backend) < rows)
        finally:
            command.kill()
    assert older_rows(backend) > 0
    with start("migrate", "--url", url) as command:
        written = 0
        while command.poll() is None:
            written += backend.mark_as_done(f"new {written}", tags=["a"])
    assert (command.returncode, older_rows(backend)) == (0, 0)
    assert (backend.count_tasks(), backend.count_tasks(tag="a")) == (rows + written, written)
    assert run("migrate", "--sql", "--url", url).stdout == ""
