"""Hidden arguments and the credentials in errors stay out of whatever Celery's backend writes."""

from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from celery import Celery, chord, shared_task

from result_backends import Backend
from tests.support import celery_tasks
from tests.support.celery_workers import broker_config, worker
from tests.support.commands import run

# For the worker, which runs this module.
celery = celery_tasks.app
SECRET = "hunter2-9f8a7b"


class Denied(Exception):
    def __init__(self, *, api_key):
        super().__init__(f"denied with {api_key}")
        self.api_key = api_key


@shared_task(name="meddles", bind=True)
def meddles(self, *args, retry=False, **kwargs):
    for value in args:
        if isinstance(value, list):
            value.append("added")
    if retry and not self.request.retries:
        raise self.retry(countdown=0)


@shared_task(name="is_denied")
def is_denied():
    raise Denied(api_key=SECRET)  # which Celery cannot unpickle, and so replaces


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hiding")


@pytest.fixture(scope="module")
def client(shared_server, folder):
    config = {
        **broker_config(shared_server("redis")),
        "result_backend": f"rb+sqlite:///{folder}/r.db",
        "result_backend_transport_options": {"migrate_from": f"db+sqlite:///{folder}/old.db"},
        "result_extended": True,
    }
    with worker(config, concurrency=1, module=__name__) as app:
        yield app


@pytest.fixture
def stranger(client):
    """Return a function that sends a task as plain Celery does, and waits for its record."""
    names = "broker_url", "broker_transport_options"
    with Celery(set_as_current=False) as sender:
        sender.conf.update({name: client.conf[name] for name in names})
        yield lambda name, *args, **options: client.backend.store.wait(
            sender.send_task(name, *args, **options).id, 60
        )


def is_stored(folder):
    for path in folder.glob("*.db*"):
        with suppress(FileNotFoundError):  # a journal goes when its transaction ends
            if SECRET.encode() in path.read_bytes():
                return True
    return False


LONG = "word " * 400
HIDDEN = [
    ({"password": SECRET}, "{'password': '***'}"),
    ({"user": "ada", "pin": SECRET}, "{'user': 'ada'}"),
    ({"pin": SECRET, "retry": True}, "{'pin': 'xxx', 'retry': True}"),
    ({"pin": SECRET}, "{'pin': <hidden>}"),
    ({"pin": SECRET * 500}, "{...}"),
    ({"pin": SECRET}, f"{{'pin': '{SECRET[:4]}...'}}"),
    ({"a": {"b": {"c": {"pin": SECRET}}}}, "{'a': {'b': {'c': {'pin': ''}}}}"),
    ({"text": LONG, "pin": SECRET}, repr({"text": LONG, "pin": "x"})),
]


def test_what_a_sender_without_this_library_hid_stays_hidden(stranger, folder):
    for kwargs, shown in HIDDEN:
        extra = stranger("meddles", ["ada"], kwargs, kwargsrepr=shown).extra
        assert (extra["args"], extra["kwargs"]) == (["ada"], shown)
    assert stranger("meddles", [SECRET], argsrepr="('?',)").extra["args"] == "('?',)"
    assert not is_stored(folder)


ORDINARY = [
    [1, 2.5, None, "it's", 'a "b"\n', "é", "***", b"bytes"],
    [(1,), {2: (3,), None: True}, ["mine"]],
    [datetime(2020, 1, 2, tzinfo=UTC), Decimal("1.50"), UUID(int=7)],
    [(1,), LONG, "after"],
    [(1,), "x" * 5000],
    [[(n,) for n in range(1000)]],
    [{n: n for n in range(1000)}],
    [(1,), [[[["deep"]]]]],
]


def test_and_its_ordinary_arguments_are_stored_and_can_be_rerun(stranger):
    for args in ORDINARY:
        stored = stranger("meddles", tuple(args)).extra["args"]
        assert (type(stored), len(stored)) == (list, len(args))
    failed = stranger("echo", ((1,), {2: 3}, "too many"), {"unknown": (4,)})
    assert (failed.status, type(failed.extra["rerun"])) == ("FAILURE", dict)


class Money:
    def __json__(self):
        return {"cents": 5}


def test_an_object_that_arrives_as_other_data_is_not_taken_for_hidden(client):
    sent = client.send_task("meddles", [Money()])
    assert client.backend.store.wait(sent.id, 60).extra["args"] == [{"cents": 5}]


@pytest.mark.parametrize("retry", [False, True])
def test_an_eager_task(configured, retry):
    eager = {"task_always_eager": True, "task_store_eager_result": True}
    backend = configured(result_extended=True, options={"final_states": ()}, **eager)
    task = backend.app.task(meddles.run.__func__, name="eager", bind=True, shared=False)
    task.store_eager_result = True
    sent = task.apply_async(["ada"], {"pin": SECRET, "retry": retry}, kwargsrepr="{'pin': '?'}")
    extra = backend.store.get_task_meta(sent.id).extra
    assert (list(extra["args"]), extra["kwargs"]) == (["ada"], "{'pin': '?'}")


def test_an_errors_credentials_reach_no_chord_and_no_mirror(client, folder):
    client.set_current()
    member = client.signature("is_denied")
    body = chord([member], client.signature("echo"), app=client).delay()
    failed = client.backend.store.wait(body.id, 60)
    assert "denied with ***" in str(failed.result)
    mirrored = client.backend.old_backend.call("get_task_meta", body.parent.results[0].id)
    assert mirrored["status"] == "FAILURE"
    assert "denied with ***" in mirrored["traceback"]
    assert not is_stored(folder)


def test_a_chord_keeps_no_errback_that_is_given_a_credential(configured, tmp_path):
    backend = configured(f"sqlite:///{tmp_path}/r.db")
    body = celery_tasks.echo.s().on_error(celery_tasks.login.si(password=SECRET))
    backend.apply_chord(("g", []), body.on_error(celery_tasks.echo.si("is kept")))
    assert any(b"is kept" in path.read_bytes() for path in tmp_path.iterdir())
    assert not is_stored(tmp_path)


def test_an_import_masks_errors(tmp_path):
    old = celery_tasks.make_app(result_backend=f"db+sqlite:///{tmp_path}/old.db").backend
    old.mark_as_failure("t", OSError(f"cannot get https://h/?token={SECRET}"), f"saw {SECRET}")
    source, destination = (f"sqlite:///{tmp_path}/{name}.db" for name in ("old", "new"))
    run("import", f"db+{source}", destination, "--unpickle")
    with Backend.from_url(destination) as backend:
        meta = backend.get_task_meta("t")
        assert (str(meta.result), meta.traceback) == ("cannot get https://h/?token=***", "saw ***")
