"""What a worker and a sender store with no setting at all."""

import time

import pytest
from celery import chain, chord, group, xstarmap
from starlette.testclient import TestClient

from result_backends._runs.queued import Queued
from result_backends._runtime import batching
from result_backends.meta import parts_of
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually
from result_backends.web import create_app
from tests.support.fleets import BROKERS, PATIENCE, fleet_of
from tests.support.servers import Redis

__all__ = ["fleet_of"]

SECRET = "hunter2-opensesame"


@pytest.mark.parametrize("broker", BROKERS)
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_a_task_is_queued_then_running_then_timed_and_can_be_run_again(
    fleet_of, url_of, pool, broker
):
    fleet = fleet_of(url_of("redis"), broker)
    result = fleet.step("a", [1], gate="go", then="fail").apply_async(headers={"tags": ["nightly"]})
    queued = fleet.until(result, "PENDING")
    queue = fleet.app.conf.task_default_queue
    assert (queued.name, queued.queue, queued.tags) == ("step", queue, ["nightly"])
    assert not fleet.app.backend.task_result_exists(result.id)

    worker = fleet.worker(pool)
    running = fleet.until(result, "STARTED")
    assert (running.worker, running.attempt, running.created_at) == (
        worker.name,
        1,
        queued.created_at,
    )
    assert (result.state, result.info) == ("PENDING", None)

    fleet.open("go")
    failed = fleet.until(result, "FAILURE")
    assert failed.created_at < failed.run_started_at < failed.date_done
    assert (failed.extra["args"], failed.tags) == ([[1]], ["nightly"])
    assert (result.state, result.args, result.kwargs) == ("FAILURE", None, None)

    fleet.open("mended")
    assert fleet.command("retry", result.id, program="plain -A").returncode == 0
    done = fleet.until(result, "SUCCESS")
    assert (done.result, "args" in done.extra) == ([1], False)
    journal = [entry.state for entry in fleet.store.history(result.id)]
    assert journal == ["FAILURE", "PENDING", "SUCCESS"]


@pytest.fixture
def fleet(fleet_of, url_of):
    return fleet_of(url_of("redis"))


def test_on_every_store_a_quick_task_has_its_times_and_a_long_one_is_started(fleet_of, url):
    fleet = fleet_of(url)
    fleet.worker()
    quick, long = fleet.step("quick").delay(), fleet.step("long", gate="go").delay()
    meta = fleet.until(quick, "SUCCESS")
    assert meta.created_at < meta.started_at == meta.run_started_at < meta.date_done
    assert fleet.until(long, "STARTED").name == "step"
    fleet.open("go")
    assert long.get(PATIENCE) == "long"


def canvases(step):
    a, b, c, d, e, f = map(step, "abcdef")
    yield 3, chain(a, b, c)
    yield 4, chain(a, group(b, c), d)
    yield 3, chord([a, b], c)
    yield 4, chord([a | b], c | d)
    yield 6, chord([a | group(b, c) | d, e], f)
    yield 5, chain(a, chord([b | c, d], e))
    yield 4, group(a | b, c | d)
    yield 3, chain(a, group(b, c))


def test_every_step_is_pending_from_the_sending_and_none_stays_so(fleet):
    total = 0
    for number in range(len(list(canvases(fleet.step)))):
        count, canvas = list(canvases(fleet.step))[number]
        canvas.delay()
        total += count
        eventually(lambda: fleet.store.count_by_state() == {"PENDING": total})  # noqa: B023
    fleet.worker()
    eventually(lambda: fleet.store.count_by_state() == {"SUCCESS": total}, PATIENCE)


def test_no_step_stays_pending_after_the_first_has_failed(fleet):
    def step(label):
        return fleet.step(label, then="fail" if label == "a" else None)

    fleet.worker()
    total = 0
    for number in range(len(list(canvases(step)))):
        count, canvas = list(canvases(step))[number]
        canvas.delay()
        total += count

        def have_ended():
            counts = fleet.store.count_by_state()
            return counts.get("SUCCESS", 0) + counts.get("FAILURE", 0) == total  # noqa: B023

        eventually(have_ended, PATIENCE)
    assert fleet.store.count_by_state().keys() == {"SUCCESS", "FAILURE"}


def test_celery_sees_the_last_attempts_error_while_the_next_one_runs(fleet):
    fleet.worker()
    result = fleet.step("a", then="retry").delay()
    eventually(lambda: (fleet.meta(result).status, fleet.meta(result).attempt) == ("STARTED", 2))
    assert (result.state, repr(result.info)) == ("RETRY", "OSError('a')")
    assert "OSError" in result.traceback
    fleet.open("again")
    assert result.get(PATIENCE) == "a"
    history = [(entry.state, entry.attempt) for entry in fleet.store.history(result.id)]
    assert history == [("RETRY", 1), ("SUCCESS", 2)]


def test_on_message_hears_nothing_of_tracking(fleet):
    fleet.worker()
    result, heard = fleet.step("a", gate="go").delay(), []
    fleet.until(result, "STARTED")
    result.get(PATIENCE, on_message=heard.append, on_interval=lambda: fleet.open("go"))
    assert [meta["status"] for meta in heard] == ["SUCCESS"]


@pytest.mark.parametrize("steps", [1, 2])
def test_an_outer_chord_fails_with_an_inner_one_and_its_errback_runs_once(fleet, steps):
    fleet.worker(concurrency=1)
    body = fleet.step("c") if steps == 1 else fleet.step("c") | fleet.step("d")
    inner = chord([fleet.step("a"), fleet.step("b", then="fail")], body)
    outer = chord([fleet.step("e"), inner], fleet.step("f"))
    outer.link_error(fleet.errback())
    assert fleet.until(outer.delay(), "FAILURE").error_type == "ChordError"
    fleet.step("last").delay().get(PATIENCE)
    assert fleet.notes().count("errback ChordError") == 1


def test_what_waits_for_a_task_that_the_worker_lacks_fails(fleet):
    fleet.worker()
    unknown = fleet.step("a", task="nobody knows this")
    chained = (unknown.clone() | fleet.step("b")).delay()
    joined = chord([unknown.clone(), fleet.step("c")], fleet.step("d")).delay()
    assert fleet.until(chained, "FAILURE").error_type == "NotRegistered"
    assert fleet.until(joined, "FAILURE").error_type == "ChordError"


def test_a_chord_takes_the_outcome_that_a_member_stores_before_it_raises_ignore(fleet):
    fleet.worker()
    members = [fleet.step("a", then="store and ignore"), fleet.step("b")]
    assert chord(members, fleet.step("c")).delay().get(PATIENCE) == ["a", "b"]


def test_hidden_arguments_are_not_stored_in_protocol_1(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), task_protocol=1)
    fleet.worker()
    hidden = fleet.app.send_task("pops", [[1]], argsrepr="(…)")
    public = fleet.app.send_task("pops", [[1]])
    assert "args" not in fleet.until(hidden, "FAILURE").extra
    assert fleet.until(public, "FAILURE").extra["args"] == [[1]]


def test_a_task_that_stores_no_outcome_leaves_no_open_record(fleet):
    fleet.worker()
    probe = fleet.step("probe").delay()
    by_name = fleet.app.send_task("only the worker knows this", countdown=3600)
    ignoring = fleet.step("a", then="ignore").delay()
    dropping = (fleet.step("b", then="drop the chain") | fleet.step("c")).delay()
    fleet.step("d", task="quiet step").delay()
    fleet.step("e").set(ignore_result=True).delay()
    fleet.until(by_name, "FAILURE")
    wanted = {"SUCCESS": 2, "FAILURE": 1, "IGNORED": 2}
    eventually(lambda: len(fleet.notes()) == 5 and fleet.store.count_by_state() == wanted)
    assert [each.state for each in (probe, ignoring, dropping)] == ["SUCCESS", "PENDING", "PENDING"]


@pytest.mark.parametrize("options", [None, {"record_pending": True}])
def test_an_ignored_result_leaves_no_record_when_sent_by_name_or_again(fleet_of, url_of, options):
    fleet = fleet_of(url_of("redis"), options=options)
    signature = fleet.step("a", task="quiet step", then="fail")
    fleet.app.tasks.pop("quiet step", None)  # so that its sender does not know its options
    results = [fleet.app.send_task("quiet step", kwargs=signature.kwargs)]
    fleet.until(results[0], "PENDING")
    fleet.worker()
    fleet.until(results[0], "FAILURE")
    fleet.open("mended")
    assert fleet.command("retry", results[0].id, program="celery").returncode == 0
    results += [fleet.app.send_task("quiet step", kwargs=signature.kwargs) for _ in range(20)]
    eventually(lambda: len(fleet.notes()) == 22)
    fleet.store.close()  # which stores any PENDING that still waits
    eventually(lambda: not fleet.store.count_by_state())


@pytest.mark.parametrize(("task", "then"), [("step", "ignore"), ("quiet step", None)])
def test_tracking_replaces_nothing_that_the_program_has_stored(fleet, task, then):
    fleet.store.store_result("t", {"own": 1}, "SENT", extra={"user": "ann"})
    fleet.worker(concurrency=1)
    result = fleet.step("a", task=task, gate="go", then=then).apply_async(task_id="t")
    eventually(lambda: fleet.notes() and (then is None or parts_of(fleet.meta(result))[1].run))
    fleet.open("go")
    fleet.step("last").delay().get(PATIENCE)
    meta = fleet.meta(result)
    assert (meta.status, meta.result, meta.extra) == ("SENT", {"own": 1}, {"user": "ann"})


def test_without_tracking_only_outcomes_are_stored(fleet_of, url_of):
    fleet = fleet_of(url_of("redis"), options={"tracking": False})
    fleet.worker()
    result = fleet.step("a", [1], gate="go", then="fail").delay()
    eventually(fleet.notes)
    started = time.monotonic()
    while time.monotonic() < started + 1:
        assert not fleet.meta(result).exists
    fleet.open("go")
    meta = fleet.until(result, "FAILURE")
    assert (meta.started_at, "args" in meta.extra) == (None, False)


def test_a_failure_keeps_its_arguments_as_they_were_sent(fleet):
    fleet.worker("threads")
    result = fleet.app.signature("pops", args=[[1, 2]]).delay()
    assert fleet.until(result, "FAILURE").extra["args"] == [[1, 2]]


def dump_of(server):
    with server.client() as client:
        return b" ".join(
            b" ".join(client.hvals(key)) if client.type(key) == b"hash" else client.get(key) or b""
            for key in client.scan_iter()
        )


def private_messages(folder):
    return [
        {"args": [folder, "ann", SECRET]},
        {"args": [folder], "kwargs": {"password": SECRET}},
        {"args": [folder], "kwargs": {"options": {"login": [{"api_key": SECRET}]}}},
        {"args": [folder], "kwargs": {"options": f"postgres://ann:{SECRET}@db/orders"}},
    ]


def page_of(fleet, result):
    client = TestClient(create_app(fleet.store, authorize=lambda request: True))
    page = client.get("/task", params={"id": result.id})
    assert page.status_code == 200
    return page.text


def test_a_password_in_an_argument_reaches_neither_the_store_nor_a_page(fleet_of, own_server):
    server = own_server(Redis())
    fleet = fleet_of(server.url())
    fleet.worker("threads", 8)
    folder = str(fleet.folder)
    messages = [*private_messages(folder), {"args": [folder], "headers": {"x-api-key": SECRET}}]
    results = [fleet.app.send_task("sign_in", **message) for message in messages]
    hidden = fleet.app.send_task("sign_in", [folder, "hidden-ann"], argsrepr="(…)")
    public = fleet.app.send_task("sign_in", [folder, "public-bob"])
    for result in *results, hidden, public:
        fleet.until(result, "STARTED")
    assert b"public-bob" in dump_of(server)
    assert "public-bob" in page_of(fleet, public)
    assert not any(text.encode() in dump_of(server) for text in (SECRET, "hidden-ann"))
    fleet.open("open")
    results.append(xstarmap(fleet.app.signature("echo"), [("ann", SECRET)]).delay())
    calls = [(folder, "ann", SECRET)]
    results.append(xstarmap(fleet.app.signature("sign_in"), calls).delay())
    results.append(fleet.app.send_task("decorated", ["ann", SECRET]))
    for result in *results, hidden:
        assert "args" not in fleet.until(result, "FAILURE").extra
        assert SECRET not in page_of(fleet, result)
    assert SECRET.encode() not in dump_of(server)
    left = fleet.command("retry", results[0].id, program="celery").stdout
    assert "may be a credential" in left


@pytest.mark.parametrize("extended", [True, False])
def test_result_extended_decides_what_is_stored_and_pages_mask_it(fleet_of, url_of, extended):
    fleet = fleet_of(url_of("redis"), result_extended=extended)
    fleet.worker("threads")
    fleet.open("open")
    messages = private_messages(str(fleet.folder))
    for message in *messages, {"args": [str(fleet.folder), "bob"]}:
        result = fleet.app.send_task("sign_in", **message)
        assert ("args" in fleet.until(result, "FAILURE").extra) == extended
        assert SECRET not in page_of(fleet, result) + fleet.meta(result).to_json()


def test_a_message_is_gone_once_its_task_has_succeeded(fleet_of, own_server):
    server = own_server(Redis())
    fleet = fleet_of(server.url())
    fleet.worker()
    result = fleet.step("label", "value", gate="a-long-gate", then="retry").delay()
    eventually(lambda: b"a-long-gate" in dump_of(server))
    fleet.open("a-long-gate")
    fleet.open("again")
    assert result.get(PATIENCE) == "value"
    eventually(lambda: str(fleet.folder).encode() not in dump_of(server))


@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb", "sqlite"])
def test_progress_streams_alike_and_takes_little_room_once_its_task_has_ended(fleet_of, url):
    fleet = fleet_of(url)
    fleet.worker()
    result = fleet.app.signature("chatty", args=[3]).delay()
    streamed = [
        (each.state, each.value) for each in fleet.store.stream(result.id, timeout=PATIENCE)
    ]
    assert streamed == [("PROGRESS", 0), ("PROGRESS", 1), ("PROGRESS", 2), ("SUCCESS", None)]

    result, heard = fleet.app.signature("chatty", args=[200]).delay(), []
    result.get(PATIENCE, on_message=lambda meta: heard.append(meta["result"]))
    assert heard == [*range(200), "done"]
    eventually(lambda: [each.seq for each in fleet.store.history(result.id)] == [*range(186, 202)])


def test_two_thousand_updates_leave_a_few_kilobytes_on_redis(fleet_of, own_server):
    server = own_server(Redis())
    fleet = fleet_of(server.url())
    fleet.worker()
    result = fleet.app.signature("chatty", args=[2000]).delay()
    assert result.get(PATIENCE) == "done"
    with server.client() as client:
        keys = list(client.scan_iter(f"*{result.id}*"))
        eventually(lambda: 0 < sum(client.memory_usage(key, samples=0) for key in keys) < 8000)


def test_pending_goes_by_the_tasks_id_and_ends_soon_after_its_message_expires(configured):
    backend = configured()
    sent = backend.app.send_task("echo", [1], correlation_id="request 1", expires=30)
    backend.store.close()
    meta = backend.store.get_task_meta(sent.id)
    assert (meta.expires_at - meta.created_at).total_seconds() == pytest.approx(90, abs=5)


def test_a_sender_never_waits_for_the_store_and_keeps_a_bounded_number(configured, monkeypatch):
    monkeypatch.setattr(batching, "MOST_WAITING", 50)
    backend = configured()
    store, sleeps = backend.store, []
    monkeypatch.setattr(store.rb_engine, "sleep", sleeps.append)
    with inject_failures(store, times=None):
        sent = [backend.app.send_task("echo", [n]).id for n in range(200)]
        assert len(store.rb_engine.service(Queued).get()._batcher) <= 50
    eventually(lambda: all(store.get_task_meta(each).exists for each in sent[:50]))
    assert store.count_by_state()["PENDING"] == 50


def test_a_task_that_is_forgotten_or_never_reaches_the_broker_gets_no_record(configured):
    backend = configured()
    backend.app.send_task("echo", [1]).forget()
    with pytest.raises(Exception, match="not JSON serializable"):
        backend.app.send_task("echo", [object()])
    kept = backend.app.send_task("echo", [2])
    backend.store.close()
    assert [meta.task_id for meta in backend.store.list_tasks().items] == [kept.id]
