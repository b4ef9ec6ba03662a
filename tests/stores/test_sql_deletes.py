"""Deletes and purges leave no row behind on a SQL server."""

import pytest

from result_backends import Write
from result_backends._actions import actions, targets
from result_backends._model import digest
from result_backends.testing.contract.helpers import expired
from tests.support import bulk

pytestmark = pytest.mark.parametrize("store", ["sqlite", "postgresql", "mariadb"])


def rows_in(backend, *kinds):
    tables = (f"rb_{kind}_{backend.settings.namespace}" for kind in kinds)
    return [bulk.sql(backend, f"SELECT count(*) FROM {table}")[0][0] for table in tables]


def test_a_delete_does_not_wait_behind_expired_rows(store, url_of, opened):
    backend = opened(url_of(store))
    backend.mark_as_started("t", tags=["private"])
    backend.emit("t", "private")
    backend.store_many(Write(f"old{n}", None, "SUCCESS", expires=0.01) for n in range(3))
    expired(backend, "old2")
    engine = backend.rb_engine
    before = engine.store.expiry.count_expired()
    outcomes = list(actions.Operator(engine).forget(targets.named(engine, ["t"])))
    assert outcomes == [("t", None)]
    assert engine.store.expiry.count_expired() <= before
    assert rows_in(backend, "tags", "journal") == [0, 0]


def test_a_purge_removes_all_of_an_expired_chords_rows(backend):
    backend.mark_as_done("t", expires=0.01)
    backend._group_add(digest("open"), digest("member"), b"", 600)
    rows = ", ".join(f"('expired', '{n}', 1, 1, '')" for n in range(1200))
    bulk.sql(backend, f"INSERT INTO rb_members_{backend.settings.namespace} VALUES {rows}")
    expired(backend, "t")
    records = backend._count_expired()
    assert backend.purge_expired() == records
    assert rows_in(backend, "tasks", "members") == [0, 2]


def test_clearing_the_tables_leaves_nothing(backend):
    backend.mark_as_started("t", tags=["a"])
    backend.emit("t", 1)
    backend._group_add(digest("group"), digest("member"), b"", None)
    backend.clear_tables()
    assert rows_in(backend, "tasks", "members", "tags", "journal") == [0, 0, 0, 0]
