"""Whose store an entry reaches, where several logins share an address."""

import threading
import uuid
from unittest.mock import patch

import pytest

from result_backends import Backend
from result_backends.testing.contract.helpers import eventually
from tests.support.commands import run, run_json
from tests.support.spools import down, drained, files, left_behind


@pytest.fixture
def postgresql(shared_server):
    return shared_server("postgresql")


@pytest.fixture
def new_role(postgresql):
    """``new_role()`` makes a role with a schema of its own, and ``new_role(of)`` one that acts as
    that role. Each returns the role's name."""
    names = []

    def create(of=None):
        names.append(name := f"r{uuid.uuid4().hex[:12]}")
        admin.execute(f"create role {name} login password 'first'")
        if of:
            admin.execute(f"grant {of} to {name}; alter role {name} set role {of}")
        else:
            admin.execute(f"create schema authorization {name}")
        admin.execute(f"alter role {name} set search_path = {of or name}")
        return name

    with postgresql.client() as admin:
        yield create
        for name in reversed(names):
            admin.execute(f"drop owned by {name} cascade; drop role {name}")


@pytest.fixture
def url_for(postgresql):
    return lambda role, password="first": (
        f"postgresql://{role}:{password}@{postgresql.url().rpartition('@')[2]}"
    )


def knowing_its_store(url, directory):
    backend = Backend.from_url(url, spool=directory)
    eventually(lambda: backend.rb_engine.spool.folder.owner.identity)
    return backend


def spool_with_identity(url, directory, result):
    backend = knowing_its_store(url, directory)
    with down(backend):
        assert backend.mark_as_done("t", result)
        backend.close()


@pytest.mark.parametrize("knew_its_store", [False, True])
def test_each_role_gets_its_own_results(new_role, url_for, tmp_path, knew_its_store):
    one, two = url_for(new_role()), url_for(new_role())
    if knew_its_store:
        spool_with_identity(one, tmp_path, "one's")
    else:
        with left_behind(one.replace(":first@", ":wrong@"), tmp_path) as gone:
            gone.mark_as_done("t", "one's")
    with knowing_its_store(two, tmp_path) as other:
        other.rb_engine.spool.deliver()
        assert (other.get_task_meta("t").exists, other.health().backlog) == (False, 0)
        other.forget("t")
    run("spool", "--drain", "--url", two, "--dir", tmp_path, code=2)
    with Backend.from_url(one, spool=tmp_path) as own:
        assert drained(own).get_task_meta("t").result == "one's"


def test_with_a_known_identity_the_user_name_may_change(new_role, url_for, tmp_path):
    first = new_role()
    spool_with_identity(url_for(first), tmp_path, 1)
    with Backend.from_url(url_for(new_role(of=first)), spool=tmp_path) as renamed:
        assert renamed.wait("t", 30).result == 1


def test_what_a_misspelt_user_spooled_is_drained_by_hand(new_role, url_for, tmp_path, caplog):
    url = url_for(new_role())
    with Backend.from_url(url_for("misspelt"), spool=tmp_path) as misspelt:
        assert misspelt.mark_as_done("t", 1)
    with Backend.from_url(url, spool=tmp_path) as backend:
        eventually(lambda: "--any-login" in caplog.text)
        assert len(files(tmp_path)) == 1
        drain = "spool", "--drain", "--url", url, "--dir", tmp_path
        assert "--any-login" in run(*drain, code=2).stderr
        assert run_json(*drain, "--any-login")["drained"] == {"stored": 1}
        assert backend.get_task_meta("t").result == 1


def test_no_call_waits_for_the_identity(new_role, url_for, tmp_path):
    asked, answer = threading.Event(), threading.Event()

    def slow(store):
        asked.set()
        answer.wait(60)
        return "identity"

    with (
        patch("result_backends._spool.locating.identity_of", slow),
        Backend.from_url(url_for(new_role()), spool=tmp_path) as backend,
    ):
        assert asked.wait(60)
        with down(backend):
            assert backend.mark_as_done("t", 1)
        assert not backend.rb_engine.spool.folder.owner.identity
        answer.set()
        assert backend.wait("t", 30).result == 1


def login(url, **settings):
    return Backend.from_url(url, **settings).rb_engine.store.traits.login


def test_a_login_is_found_wherever_it_is_given(monkeypatch):
    logins = [
        *map(login, ["postgresql://u@a/x", "postgresql://a/x?user=v", "postgresql://a/x"]),
        login("postgresql://a/x", driver_options={"connect_args": {"user": "w"}}),
        *map(login, ["memory://;mysql://m@a/x", "redis://r:pw@a", "mongodb://n:pw@a"]),
    ]
    for variable in "PGUSER", "PGOPTIONS":
        monkeypatch.setenv(variable, "set")
        logins.append(login("postgresql://a/x"))
    assert len(set(filter(None, logins))) == len(logins)
    assert login("redis://:pw@a") == login("redis://pw@a") == login("sqlite:///r.db") == ""
