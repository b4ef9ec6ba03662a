"""What works on Celery's own backends works on ours, or draws a warning at the start."""

import sqlite3
import subprocess
import uuid
import warnings
from contextlib import closing

import pytest
import sqlalchemy
from celery import chord, exceptions, group, version_info
from celery.app.task import Context
from celery.security.serialization import register_auth
from kombu import serialization
from kombu.utils.json import register_type

from result_backends import Backend, RemoteError
from result_backends.integrations.celery import CeleryBackend
from result_backends.testing.contract.helpers import eventually
from tests.core.test_redaction import SECRET, scrub
from tests.support.celery_tasks import echo, fail, gives_up, login, make_app, note_error
from tests.support.celery_workers import broker_config, celery_command, worker
from tests.support.commands import run, start
from tests.support.servers import program, skipping_if_not_installed

on_one_store = pytest.mark.parametrize("running", ["sqlite"], indirect=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("result_persistent", True),
        ("redis_retry_on_timeout", False),
        ("database_url", "sqlite://"),
        ("database_table_names", {"task": "jobs"}),
        ("database_table_schemas", {"group": "jobs"}),
        ("database_short_lived_sessions", True),
        ("database_engine_options", {"isolation_level": "SERIALIZABLE"}),
        ("cache_backend_options", {"binary": True}),
        ("mongodb_backend_settings", {"taskmeta_collection": "jobs"}),
        ("result_backend_transport_options", {"visibility_timeout": 9}),
        ("result_backend_transport_options", {"additional_connection_errors": [OSError]}),
        ("result_backend_spool", "results"),
    ],
)
def test_a_setting_with_no_meaning_here_warns_once(configured, name, value):
    with pytest.warns(UserWarning, match="has no effect") as seen:
        app = configured(**{name: value}).app
    with warnings.catch_warnings(action="error"):
        CeleryBackend(app, "memory://")
    assert len(seen) == 1


def test_settings_whose_wish_is_met_are_quiet(configured, tmp_path):
    with warnings.catch_warnings(action="error"):
        configured(
            f"sqlite:///{tmp_path}/r.db",
            {"result_chord_ordered": True},
            redis_retry_on_timeout=True,
            database_create_tables_at_setup=True,
        )
    assert (tmp_path / "r.db").exists()


def test_database_table_schemas_and_the_engines_callback(configured, shared_server):
    server, schema = shared_server("postgresql"), f"s{uuid.uuid4().hex[:8]}"
    scheme, rest = server.url().split("://")
    login, place = rest.split("@")
    user, password = login.split(":")

    def with_password(engine):
        @sqlalchemy.event.listens_for(engine, "do_connect")
        def _(dialect, record, args, keywords):
            keywords["password"] = password

    with closing(server.client()) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        configured(
            f"{scheme}://{user}@{place}?namespace={schema}",
            database_table_schemas={"task": schema, "group": schema},
            database_engine_callback=with_password,
        ).mark_as_done("t", 1)
        assert connection.execute(f"SELECT task_id FROM {schema}.rb_tasks_{schema}").fetchone()


def test_additional_connection_errors_are_retried(configured):
    options = {"additional_connection_errors": ["builtins.EOFError"]}
    assert configured("redis://", options).store.exception_safe_to_retry(EOFError())
    assert not configured("redis://").store.exception_safe_to_retry(EOFError())


class Auditing(CeleryBackend):
    def _store_result(self, task_id, result, state, *args, **keywords):
        if state == "FAILURE" and result["exc_type"] == "PermissionError":
            result["exc_message"] = ["withheld"]
        return super()._store_result(task_id, result, state, *args, **keywords)


def test_override_backends_and_store_result_are_obeyed():
    app = make_app(result_backend="rb+memory://")
    app.loader.override_backends = {"rb": f"{__name__}:Auditing"}
    app.backend.mark_as_failure("changed", PermissionError("who"))
    app.backend.mark_as_failure("whole", FileNotFoundError(2, "gone", "a.txt"))
    assert repr(app.AsyncResult("changed").result) == "PermissionError('withheld')"
    assert app.AsyncResult("whole").result.filename == "a.txt"


def test_an_override_that_is_never_called_warns():
    class Encrypting(CeleryBackend):
        def encode(self, data):
            return super().encode(data)[::-1]

    app = make_app()
    app.loader.override_backends = {"redis": "myapp:Backend"}
    with pytest.warns(UserWarning, match="result_backend") as seen:
        Encrypting(app, "memory://")
    assert ["override_backends['redis']" in str(each.message) for each in seen] == [True, False]
    assert "Encrypting.encode is not called" in str(seen[1].message)


def test_an_id_that_is_used_again_gets_a_warning(configured, caplog):
    backend = configured()
    for value in 1, 2:
        backend.mark_as_done("t", value, Context(id="t"))
    assert "SUCCESS of 't' is dropped" in caplog.text
    assert "final_states" in caplog.text


@on_one_store
@pytest.mark.parametrize("meta", ["no stock", None, {"why": "no stock"}])
def test_a_failure_that_a_task_states_itself_carries_its_text(app, meta):
    result = gives_up.delay(meta)
    for again in result, result, app.AsyncResult(result.id), app.ResultSet([result]):
        with pytest.raises(RemoteError, match="no stock" if meta else "FAILURE"):
            again.get(20)
    assert result.info == meta
    if isinstance(meta, dict):
        assert ("why" in result.info, dict(result.info.items())) == (True, meta)


@on_one_store
@pytest.mark.parametrize("retry", [False, True])
@pytest.mark.parametrize("shown", ["hidden", "{'password': '***'}"])
def test_what_a_sender_hid_stays_hidden(app, shown, retry):
    hidden = login.apply_async(kwargs={"password": SECRET, "retry": retry}, kwargsrepr=shown)
    plain = login.delay(password=(1, {2: 3}))
    metas = [app.backend.store.wait(result.id, 20) for result in (hidden, plain)]
    assert [meta.extra["kwargs"] for meta in metas] == [shown, {"password": [1, {"2": 3}]}]


@on_one_store
def test_and_in_the_tail_of_a_failed_chain_or_the_body_of_a_chord(app):
    tail = login.si(SECRET).set(argsrepr="('***',)")
    inner = chord([echo.s(1), echo.s(2)], echo.s())
    outer = chord([inner, fail.s()], tail.clone().on_error(tail.clone()))
    results = (fail.s() | tail.clone()).delay(), outer.delay()
    assert {app.backend.store.wait(result.id, 20).status for result in results} == {"FAILURE"}
    with closing(sqlite3.connect(app.backend.store.url.path)) as database:
        assert SECRET.encode().hex().upper() not in "".join(database.iterdump())


def test_redact_sees_arguments_chords_and_the_mirror(configured, tmp_path):
    options = {"redact": scrub, "migrate_from": f"db+sqlite:///{tmp_path}/old.db"}
    backend = configured(f"sqlite:///{tmp_path}/r.db", options, result_extended=True)
    request = Context(id="t", args=[SECRET], kwargs={"a": SECRET}, group="g", chord=echo.s())
    backend.mark_as_done("t", SECRET, request)
    backend.store.close()
    assert backend.old_backend.call("get_task_meta", "t")["args"] == ["***"]
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.iterdir())


@pytest.fixture
def signing(tmp_path):
    with skipping_if_not_installed():
        openssl = program("openssl")

    def sign_as(name):
        folder = tmp_path / name
        folder.mkdir()
        files = "-keyout", folder / "key", "-out", folder / "cert.pem", "-subj", f"/CN={name}"
        command = openssl, "req", "-x509", "-newkey", "rsa:2048", "-nodes", *files
        subprocess.run(command, check=True, capture_output=True)
        key, certificate = (folder / "key").read_text(), (folder / "cert.pem").read_text()
        register_auth(key, None, certificate, f"{folder}/*.pem")

    yield sign_as
    serialization.unregister("auth")


def test_signed_results_are_verified(configured, signing, tmp_path, opened):
    url = f"sqlite:///{tmp_path}/r.db"
    signing("stranger")
    configured(url, result_serializer="auth").mark_as_done("by a stranger", 1)
    opened(url).mark_as_done("unsigned", 1)
    signing("us")
    backend = configured(url, result_serializer="auth")
    backend.mark_as_done("signed", 1)
    assert backend.app.AsyncResult("signed").get(5) == 1
    for task_id in "unsigned", "by a stranger":
        with pytest.raises(exceptions.BackendGetMetaError, match=r"(?i)not signed|certificate"):
            backend.app.AsyncResult(task_id).state  # noqa: B018
        with pytest.raises(exceptions.BackendGetMetaError):
            backend.app.AsyncResult(task_id).get(5)


def test_the_command_line_shows_what_it_can_of_a_failure_with_a_kombu_type(configured, tmp_path):
    class Money:
        pass

    url = f"sqlite:///{tmp_path}/r.db"
    register_type(Money, "tests.money", lambda _: "3 EUR", lambda _: Money())
    request = Context(args=[Money()], kwargs={})
    configured(url, result_extended=True).store_result(
        "t", KeyError(Money()), "FAILURE", "trace!", request
    )
    with start("get", "t", "--url", url) as command:
        shown, error = command.communicate()
    assert all(part in shown for part in ("trace!", "KeyError", "3 EUR"))
    assert "register_type" in error


@pytest.mark.parametrize("body", ["task", "group"])
def test_a_sweep_with_the_app_fails_a_stuck_members_chord(shared_server, tmp_path, body):
    if body == "group" and version_info < (5, 7):
        pytest.skip("this Celery calls no errback of a chord's body that is a group")
    url = f"sqlite:///{tmp_path}/r.db"
    config = {**broker_config(shared_server("redis")), "result_backend": f"rb+{url}"}
    config["result_backend_transport_options"] = {"tracking": False}  # so that no lease is left
    with worker(config, "threads") as app, Backend.from_url(url) as store:
        app.set_current()
        callback = echo.s() if body == "task" else group(echo.s(), echo.s())
        header = [echo.s(1), app.signature("gated", args=["never"])]
        result = chord(header, callback.on_error(note_error.s("errback"))).delay()
        eventually(lambda: store.count_by_state() == {"SUCCESS": 2, "PROGRESS": 1})
        members, first = app.backend.rb_chord(result.parent.id).group, result.parent.results[0]
        eventually(lambda: not members.awaits(first.id))  # it reports after it has stored
    options = "sweep", "--older-than", "0s", "--state", "PROGRESS"
    assert "a sweep with -A yourapp" in run(*options, "--dry-run", "--url", url).stderr
    done = subprocess.run(**celery_command(config, "result-backend", *options), capture_output=True)
    assert done.stderr.endswith(b"Failed 1 task with no update for 0s.\n"), done.stderr
    with Backend.from_url(url) as store:
        assert "no update for" in store.get_task_meta("errback").result
        last = result if body == "task" else result.results[0]
        assert store.get_task_meta(last.id).status == "FAILURE"
