"""``result-backends import``, of what Celery's own backends really wrote."""

import pickle
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from celery import version_info
from celery.app.task import Context

from tests.support.celery_tasks import make_app
from tests.support.commands import run, run_json

#: Older versions pickle every result in SQL.
SQL_OPTIONS = () if version_info >= (5, 7) else ("--unpickle",)


class Refused(Exception):
    pass


@pytest.fixture
def old(store, shared_server, tmp_path):
    """``old(**settings)``: an app on Celery's own backend, and the arguments that import it."""
    name = f"c{uuid.uuid4().hex[:8]}"
    settings, options = {}, SQL_OPTIONS
    if store == "sqlite":
        url = f"db+sqlite:///{tmp_path}/old.db"
    elif store == "redis":
        url, options = shared_server(store).url(), ("--key-prefix", name)
        settings = {"result_backend_transport_options": {"global_keyprefix": name}}
    elif store == "mongodb":
        url, options = shared_server(store).url().replace("results", name), ()
    else:
        server = shared_server(store)
        with closing(server.client()) as connection:
            connection.cursor().execute(f"CREATE DATABASE {name}")
        url = (
            server.url()
            .rpartition("/")[0]
            .replace("tester", "admin" if store == "mariadb" else "tester")
        )
        url = url.replace("postgresql", "postgresql+psycopg").replace("mariadb", "mysql+pymysql")
        url = f"db+{url}/{name}"

    def make(**more):
        app = make_app(result_backend=url, result_extended=True, **settings, **more)
        app.set_current()
        return app, ("import", url, f"sqlite:///{tmp_path}/new.db", *options)

    return make


on_each = pytest.mark.parametrize("store", ["redis", "mongodb", "sqlite", "postgresql", "mariadb"])


@on_each
def test_times_names_errors_and_groups_come_along(old, configured, store):
    app, command = old()
    request = Context(task="render", args=[1], kwargs={"a": 2}, hostname="w1")
    app.backend.mark_as_done("done", {"at": datetime(2030, 1, 2, tzinfo=UTC)}, request)
    app.backend.mark_as_failure("missing", KeyError("k"), "trace")
    app.backend.mark_as_failure("refused", Refused("card", 3))
    app.backend.store_result("running", {"done": 1}, "PROGRESS")
    app.GroupResult("g", [app.AsyncResult("done"), app.AsyncResult("missing")]).save()
    finished = app.AsyncResult("done").date_done
    finished = finished if finished.tzinfo else finished.replace(tzinfo=UTC)

    assert run(*command).stdout == "Imported 4 tasks and 1 saved group.\n"
    new = configured(command[2])
    done, missing, refused, running = new.store.get_many(
        ["done", "missing", "refused", "running"]
    ).values()
    assert (done.result["at"].year, done.name, done.date_done) == (2030, "render", finished)
    assert (done.extra["args"], done.extra["kwargs"], done.extra["worker"]) == ([1], {"a": 2}, "w1")
    assert (repr(missing.result), missing.traceback) == ("KeyError('k')", "trace")
    assert repr(refused.result) == "Refused('card', 3)"
    assert (running.status, running.result) == ("PROGRESS", {"done": 1})
    assert [result.id for result in new.restore_group("g")] == ["done", "missing"]
    if store == "redis":
        assert abs(done.expires_at - finished - timedelta(1)) < timedelta(minutes=1)
    else:
        assert done.expires_at is None


@on_each
def test_a_second_run_adds_what_is_new_and_replaces_nothing_newer(old, opened):
    app, command = old()
    for task_id in "rerun", "same":
        app.backend.mark_as_failure(task_id, KeyError())
    app.backend.mark_as_started("ends later")
    run(*command)
    new = opened(command[2], final_states=["SUCCESS"])
    new.mark_as_started("rerun")
    new.mark_as_started("undated", "ours")
    app.backend.mark_as_started("undated")
    app.backend.mark_as_done("ends later", 1)
    tally = run_json(*command)
    assert (tally["copied"], tally["unchanged"], tally["kept"]) == (1, 1, 2)
    metas = new.get_many(["rerun", "undated", "ends later"]).values()
    assert [(m.status, m.result) for m in metas] == [
        ("STARTED", None),
        ("STARTED", "ours"),
        ("SUCCESS", 1),
    ]


@pytest.mark.parametrize("store", ["redis", "mongodb", "sqlite"])
def test_pickles_are_listed_and_left_until_it_is_told(old, opened, monkeypatch):
    app, command = old(result_serializer="pickle", accept_content=["pickle"])
    command = command[: len(command) - (command[-1] == "--unpickle")]
    app.backend.mark_as_done("t", {1, 2})
    with monkeypatch.context() as patch:
        patch.delattr(pickle, "loads")
        assert "t: PermissionError: it is pickled" in run(*command, code=1).stdout
    run(*command, "--unpickle")
    assert opened(command[2]).get_task_meta("t").result == {1, 2}


@pytest.mark.parametrize("store", ["redis"])
def test_many_records_show_progress_and_a_bad_one_stops_no_other(old, monkeypatch):
    monkeypatch.setattr("result_backends.cli.copy._LINE_EVERY", 500)
    app, command = old(result_serializer="msgpack", accept_content=["msgpack"])
    for number in range(1100):
        app.backend.mark_as_done(str(number), number)
    app.backend.set(app.backend.get_key_for_task("bad"), b"\xc1")
    done = run(*command, "--serializer", "msgpack", code=1)
    assert done.stdout.startswith("Imported 1,100 tasks; 1 failed.\nbad: DecodeError")
    assert "1,000 tasks" in done.stderr


@pytest.mark.parametrize("store", ["mongodb", "sqlite"])
def test_copy_says_to_import_and_import_says_when_there_is_nothing(old):
    app, command = old()
    app.backend.mark_as_done("t", 1)
    assert "result-backends import" in run("copy", *command[1:3], code=2).stderr
    assert "holds no results" in run(*command, "--table", "elsewhere", code=1).stderr
