"""The order of a task's writes, with real workers behind a network that fails or is slow."""

import asyncio
import threading
import time
import uuid
from contextlib import contextmanager

import celery
import pytest
from celery import chain, signals

from result_backends import Backend
from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends.integrations.celery.rerunning import CeleryBroker
from tests.support import celery_tasks as tasks
from tests.support.celery_workers import broker_config, worker
from tests.support.functions import runs
from tests.support.proxy import Proxy
from tests.support.workers import PATIENCE, quick_on, until


class HoldingProxy(Proxy):
    """Can hold one request back, and deliver it after its sender has given up on it."""

    words = ()

    @contextmanager
    def holding(self, *words):
        """Hold the first request with these words. The server has answered it after the block."""
        self.is_held, self._is_answered = threading.Event(), threading.Event()
        self._released = asyncio.Event()
        self.words = [word.encode() for word in words]
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._released.set)
        assert self._is_answered.wait(PATIENCE)

    async def _deliver(self, link, in_flight, upward):
        if not upward:
            await super()._deliver(link, in_flight, upward)
            return
        while piece := await in_flight.get():
            if self.words and all(word in piece[1] for word in self.words):
                self.words, link.dead = (), True
                self.is_held.set()
                await self._released.wait()
                link.server.write(piece[1])
                await link.hang_up()
                self._is_answered.set()
                return
            link.server.write(piece[1])
        link.server.close()


@pytest.fixture(scope="module", params=quick_on("redis", among=["redis", "postgresql", "mongodb"]))
def network(request, shared_server):
    server = shared_server(request.param)
    with HoldingProxy(server.port) as proxy:
        proxy.direct_url, proxy.url = server.url(), server.url(proxy.port)
        yield proxy


@contextmanager
def behind(network, broker, pool, concurrency, options, **settings):
    """Run a worker behind the proxy. The app's ``direct`` reads the store without the proxy."""
    namespace = f"c{uuid.uuid4().hex[:8]}"
    config = {
        **broker_config(broker),
        "result_backend": f"rb+{network.url}",
        "result_backend_transport_options": {"namespace": namespace, **options},
        **settings,
    }
    with (
        worker(config, pool, concurrency) as app,
        Backend.from_url(network.direct_url, namespace=namespace) as app.direct,
    ):
        yield app


@pytest.fixture(scope="module")
def running(network, shared_server):
    options = {"attempt_timeout": 1, "heartbeat": 30}
    broker = shared_server("redis")
    with behind(network, broker, "prefork", 2, options, result_extended=True) as app:
        yield app


@pytest.fixture
def task_id():
    return str(uuid.uuid4())


def until_failed(app, task_id, message):
    def has_failed():
        meta = app.direct.get_task_meta(task_id)
        return meta.status == "FAILURE" and message in repr(meta.result)

    until(has_failed)


def test_a_task_that_retries_and_then_fails_ends_as_a_failure(network, shared_server, tmp_path):
    def send(count, folder, **options):
        folder.mkdir()
        return [tasks.retries_then_fails.delay(str(folder), **options).id for _ in range(count)]

    def last_states(task_ids, folder):
        ended = folder / "ended"
        until(lambda: ended.exists() and len(ended.read_text().split()) == 2 * len(task_ids))
        return {meta.status for meta in app.direct.get_many(task_ids).values()}

    with behind(network, shared_server("redis"), "threads", 16, {}) as app:
        app.set_current()
        task_ids = send(8, folder := tmp_path / "outage", countdown=1, gate="open")
        until(lambda: len(runs(folder)) == 8)
        with network.refusing():
            (folder / "open").touch()
            time.sleep(1.2)  # the length of the outage
        assert last_states(task_ids, folder) == {"FAILURE"}

        task_ids = send(60, folder := tmp_path / "at once")
        assert last_states(task_ids, folder) == {"FAILURE"}


@pytest.mark.parametrize(
    ("signature", "held", "error"),
    [
        (tasks.fail.s(), "STARTED", "boom"),
        (tasks.autoretried.s(), "RETRY", "last"),
        (tasks.replaced_by_failure.s(), "STARTED", "boom"),
        (tasks.reports_then_fails.s("update_state"), "HALFWAY", "last"),
        (tasks.reports_then_fails.s("store_result"), "HALFWAY", "last"),
        (tasks.reports_then_fails.s("current_task"), "HALFWAY", "last"),
        (tasks.stalls.s().set(time_limit=0.5), "STARTED", "TimeLimitExceeded"),
        pytest.param(tasks.lost.s(), "STARTED", "WorkerLostError", marks=pytest.mark.slow),
        pytest.param(
            *(tasks.lost_once.s(), "RETRY", "last"),
            marks=[
                pytest.mark.slow,
                pytest.mark.skipif(celery.VERSION < (5, 7), reason="needs Celery 5.7"),
            ],
        ),
    ],
    ids=lambda value: getattr(value, "task", value),
)
def test_a_write_that_is_held_back_does_not_replace_the_failure(
    app, network, task_id, signature, held, error
):
    with network.holding(task_id, held):
        app.signature(dict(signature)).apply_async(task_id=task_id)
        until_failed(app, task_id, error)
    assert app.direct.get_task_meta(task_id).status == "FAILURE"


def test_a_start_that_is_held_back_does_not_replace_a_termination(app, network, task_id):
    with network.holding(task_id, "STARTED"):
        result = tasks.stalls.apply_async(task_id=task_id)
        assert network.is_held.wait(PATIENCE)
        until(lambda: app.direct.get_task_meta(task_id).status == "STARTED")  # its second try
        result.revoke(terminate=True)
        until(lambda: "terminated" in str(app.direct.get_task_meta(task_id).result))
    assert app.direct.get_task_meta(task_id).status == "REVOKED"


def test_a_redelivery_replaces_the_failure_of_a_later_attempt(app, tmp_path):
    task_id = tasks.comes_back.delay(str(tmp_path)).id
    until_failed(app, task_id, "again")
    assert app.direct.get_task_meta(task_id).attempt == 2


def test_a_rerun_replaces_the_failure_of_a_later_attempt(app, tmp_path):
    task_id = tasks.retries_then_fails.delay(str(tmp_path)).id
    until_failed(app, task_id, "last")
    (tmp_path / "again").touch()
    engine = app.backend.store.rb_engine
    outcomes = Operator(engine, CeleryBroker(app)).retry(targets.named(engine, [task_id]))
    assert [reason for _, reason in outcomes] == [None]
    until_failed(app, task_id, "again")
    assert app.direct.get_task_meta(task_id).attempt == 3


@pytest.fixture
def recording(app):
    """A second client of the worker, with ``record_pending``."""
    options = {**app.conf.result_backend_transport_options, "record_pending": True}
    names = "broker_url", "broker_transport_options", "result_backend"
    settings = {name: app.conf[name] for name in names}
    with tasks.make_app(**settings, result_backend_transport_options=options) as sender:
        yield sender
        sender.backend.store.close()


@pytest.mark.parametrize("records_pending", [False, True])
def test_an_id_that_is_sent_anew_with_copied_headers_replaces_a_later_attempt(
    app, recording, tmp_path, task_id, records_pending
):
    copied = {}

    def copy_headers(headers, **_):
        copied.update(headers)

    signals.after_task_publish.connect(copy_headers)
    recording.send_task("retries_then_fails", [str(tmp_path)], task_id=task_id)
    signals.after_task_publish.disconnect(copy_headers)
    until_failed(app, task_id, "last")
    (tmp_path / "again").touch()
    sender = recording if records_pending else app
    sender.send_task("retries_then_fails", [str(tmp_path)], task_id=task_id, headers=copied)
    until_failed(app, task_id, "again")


def test_a_recorded_pending_comes_first_in_its_messages_series(app, recording, task_id):
    def stored_run():
        return app.direct.rb_engine.read(task_id, "get_task_meta").run

    with app.connection_for_write() as connection:
        recording.send_task("autoretried", task_id=task_id, queue="unserved")
        pending = stored_run()
        app.control.add_consumer("unserved", connection=connection)
    until_failed(app, task_id, "last")
    assert (pending.attempt, stored_run().attempt, stored_run().series) == (0, 2, pending.series)


def test_a_task_sees_only_its_senders_headers(app, recording):
    result = recording.send_task("own_headers", headers={"tenant": "acme"})
    assert result.get(PATIENCE) == {"tenant": "acme"}


def test_a_record_names_its_root_and_parent_where_they_are_other_tasks(app):
    last = chain(tasks.echo.s(1), tasks.echo.s(), tasks.echo.s()).delay()
    first, second = last.parent.parent, last.parent
    records = [
        result.get(PATIENCE) and app.direct.rb_engine.read(result.id, "get_task_meta")
        for result in (first, second, last)
    ]
    assert [(record.root_id, record.parent_id) for record in records] == [
        (None, None),
        (first.id, first.id),
        (first.id, second.id),
    ]
