"""What a confirmation carries, and what the dashboard does with it, without a browser."""

import base64
import io
import socket
import time
import tracemalloc
import uuid
import zlib
from contextlib import ExitStack
from unittest.mock import patch

import msgpack
import pytest

from result_backends import Write
from result_backends.integrations.celery import connections
from tests.support.celery_tasks import make_app
from tests.support.commands import run
from tests.support.servers import Redis
from tests.web.dashboards import client_for, hidden_fields, post

RERUN = {"args": [1], "kwargs": {}, "rerun": {}}


def confirmation(client, action, **fields):
    return hidden_fields(post(client, "/confirm", action=action, **fields))


def field_of(data):
    return base64.urlsafe_b64encode(zlib.compress(data, 1)).decode()


def field_with(values):
    return field_of(b"".join(map(msgpack.packb, values)))


def values_in(field):
    return list(msgpack.Unpacker(io.BytesIO(zlib.decompress(base64.urlsafe_b64decode(field)))))


@pytest.fixture
def backend(url, opened):
    return opened(url, final_states="SUCCESS")


def test_another_process_takes_a_confirmation_but_not_another_store(backend, url, url_of, opened):
    backend.mark_as_done("t")
    form = confirmation(client_for(backend), "forget", id="t")
    run("copy", url, elsewhere := url_of("sqlite"))  # so even the tokens are the same
    refused = post(client_for(other := opened(elsewhere)), "/act", **form)
    assert (refused.status_code, "made for another store" in refused.text) == (400, True)
    assert other.get_task_meta("t").exists
    assert "Deleted 1 task" in post(client_for(opened(url)), "/act", **form).text


def test_a_confirmation_that_is_old_damaged_or_for_another_action_is_refused(backend):
    backend.mark_as_started("t")
    form = confirmation(client := client_for(backend), "cancel", id="t")
    whole = values_in(form["seen"])
    head, row = whole[:4], whole[4:]
    rows = [], row[:5], ["t", None, *row[2:]], [*row[:2], "1", *row[3:]], [{"t": 1}], [row]
    junk = [field_of(bytes(10**8)), *(field_with(head + each) for each in rows)]
    changes = [{"seen": each} for each in ("é", form["seen"][:20], *junk)] + [{"action": "forget"}]
    for change in changes:
        assert "has not been confirmed" in post(client, "/act", **form | change).text
    with patch("result_backends._display.confirmation.time") as clock:
        clock.time.return_value = time.time() + 3601
        assert "over an hour old" in post(client, "/act", **form).text
    assert backend.get_task_meta("t").status == "STARTED"


@pytest.mark.parametrize("start", [b"", b"\xdd" + (3 * 10**6).to_bytes(4)])
def test_a_small_field_does_not_unpack_to_millions_of_values(backend, start):
    client, field = client_for(backend), field_of(start + b"\x90" * 3 * 10**6)
    tracemalloc.start()
    try:
        answer = post(client, "/act", action="forget", seen=field)
        _, most_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (answer.status_code, "has not been confirmed" in answer.text) == (400, True)
    assert most_bytes < 50 * 10**6


@pytest.mark.slow
def test_ten_thousand_tasks_fit_in_a_form_and_one_more_names_the_command(backend):
    backend.store_many(Write(str(uuid.uuid4()), None, "STARTED", name="n") for _ in range(10_000))
    asked = post(client := client_for(backend), "/confirm", action="forget", scope="filter")
    assert ("Delete 10,000 tasks?" in asked.text, "n, STARTED" in asked.text) == (True, True)
    backend.mark_as_started("one more")
    refused = post(client, "/confirm", action="forget", scope="filter")
    assert (refused.status_code, "result-backends forget" in refused.text) == (400, True)
    assert "Deleted 10,000 tasks" in client.post("/act", data=hidden_fields(asked)).text
    assert backend.count_by_state() == {"STARTED": 1, "REVOKED": 10_000}


def test_a_filters_newcomers_do_not_take_the_places_of_tasks_that_left_it(backend):
    for task_id in "abcd":
        backend.store_result(task_id, None, "STARTED" if task_id in "ab" else "PENDING")
    form = confirmation(client := client_for(backend), "cancel", scope="filter", state="STARTED")
    for task_id in "abcd":
        backend.store_result(task_id, None, "SUCCESS" if task_id in "ab" else "STARTED")
    report = post(client, "/act", **form).text
    assert ("Cancelled 0 of 2 tasks" in report, report.count("to SUCCESS")) == (True, 2)
    assert backend.count_by_state() == {"STARTED": 2, "SUCCESS": 2}


def test_what_cannot_be_retried_is_said_beforehand(backend):
    backend.mark_as_failure("bare", KeyError(), name="echo")
    backend.mark_as_failure("unfit", KeyError(), name="echo", extra=RERUN | {"args": [1, 2, 3]})
    client = client_for(backend, celery=make_app())
    asked = post(client, "/confirm", action="retry", scope="filter").text
    for text in "No task to retry", "arguments were not stored", "no longer fit":
        assert text in asked
    page = client.get("/task?id=bare").text
    assert 'value="retry" disabled' in page
    assert "It cannot be retried: its arguments were not stored" in page


def test_a_page_cancels_no_id_that_the_store_lacks(backend):
    client = client_for(backend, celery=make_app())
    assert "No task to cancel" in post(client, "/confirm", action="cancel", id="other").text


@pytest.fixture
def impatient():
    with patch.object(connections, "PATIENCE", 1):
        yield


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_a_silent_broker_is_an_error(backend, scheme):
    backend.store_result("t", None, "FAILURE", name="echo", extra=RERUN)
    before = backend.get_task_meta("t")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        app = make_app(broker_url=f"{scheme}://127.0.0.1:{silent.getsockname()[1]}")
        client = client_for(backend, celery=app)
        report = post(client, "/act", **confirmation(client, "retry", id="t")).text
    assert "It stopped with 1 to go. Cannot use the broker" in report
    assert backend.get_task_meta("t") == before


@pytest.mark.usefixtures("impatient")
def test_so_is_a_broker_that_falls_silent_during_a_retry(backend, own_server):
    server, state = own_server(Redis()), "FAILURE"
    backend.store_result("t", None, state, name="echo", extra=RERUN)
    client = client_for(backend, celery=make_app(broker_url=server.url()))
    form = confirmation(client, "retry", id="t")
    with ExitStack() as silence:
        was_paused = []

        def write(changes, real=backend._write):
            if changes[0].record.state == " sending" and not was_paused:
                was_paused.append(True)
                silence.enter_context(server.paused())
            return real(changes)

        with patch.object(backend, "_write", write):
            report = post(client, "/act", **form).text
    assert ("0 of 1 task" in report, "Cannot use the broker" in report) == (True, True)
    assert backend.get_task_meta("t").status == "FAILURE"


def test_behind_a_proxy_a_mounted_dashboard_works_or_says_what_it_needs(backend):
    backend.mark_as_done("t")
    (client := client_for(backend)).get("/tasks")
    form = {"action": "forget", "id": "t", "csrf": client.cookies["rb_csrf"]}
    proxied = {"Origin": "http://ops.test:8080"}
    refused = client.post("/confirm", data=form, headers=proxied)
    assert (refused.status_code, "X-Forwarded-Host" in refused.text) == (403, True)
    proxied["X-Forwarded-Host"] = "ops.test:8080, inner.test"
    assert "Delete 1 task?" in client.post("/confirm", data=form, headers=proxied).text
