import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from fractions import Fraction
from itertools import compress, groupby

import dramatiq
import pytest
from cryptography.fernet import Fernet
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import ResultFailure, ResultMissing, Results, ResultTimeout

from result_backends import Backend, ConfigurationError, DecodeError, current_task
from result_backends.integrations.dramatiq import DramatiqBackend, TrackStarted
from result_backends.testing import inject_failures
from tests.integrations import dramatiq_app
from tests.support import functions
from tests.support.servers import PASSWORD, SERVERS
from tests.support.workers import PATIENCE, outage, quick_on, until, until_spooled, worker

WAIT = {"block": True, "timeout": PATIENCE * 1000}


@pytest.fixture
def start(configure, own_server, log, monkeypatch):
    """It asks for ``own_server`` so that the backend closes before its server stops."""
    with ExitStack() as stack:

        def start(url):
            configure(url)
            monkeypatch.setenv("dramatiq_worker_timeout", "50")
            target = "tests.integrations.dramatiq_app:broker"
            stack.enter_context(worker(log, "dramatiq", target, "-p", "1", "-t", "4"))
            app = dramatiq_app.build()
            stack.enter_context(app.results.backend)
            return app

        yield start


@pytest.mark.parametrize("store", quick_on("postgresql"))
def test_a_real_worker(start, url):
    app = start(url)
    results, backend = app.results, app.results.backend
    added, declined, unstorable = app.add.send(1, 2), app.decline.send(), app.unstorable.send()
    lucky = app.second_time_lucky.send_with_options(max_retries=1)
    endless = app.endless.send_with_options(time_limit=10)
    piped = dramatiq.pipeline([app.add.message(1, 2), app.add.message(4)], broker=app.broker).run()
    group = dramatiq.group([app.add.message(n, n) for n in range(3)], broker=app.broker).run()

    assert added.get_result(backend=results, **WAIT) == results.get_result(added.message_id) == 3
    assert results.get_result(lucky, **WAIT) == "lucky"
    assert piped.get_result(**WAIT) == 7
    assert list(group.get_results(**WAIT)) == [0, 2, 4]
    errors = {
        "EncodeError": unstorable,
        "TimeLimitExceeded": endless,
        "Exception": app.reject.send(),
    }
    for name, message in errors.items():
        with pytest.raises(ResultFailure) as raised:
            results.get_result(message, **WAIT)
        assert raised.value.orig_exc_type == name
    with pytest.raises(ResultFailure, match="actor raised Declined: visa: expired") as raised:
        results.get_result(declined, **WAIT)
    assert isinstance(raised.value.__cause__, functions.Declined)
    meta = backend.get_task_meta(declined.message_id)
    assert (meta.status, meta.name) == ("FAILURE", "decline")
    assert "in decline" in meta.traceback
    if "listing" in backend.capabilities:
        assert backend.count_by_state() == {"SUCCESS": 7, "FAILURE": 4}

    # A dead letter that is sent again replaces its failure.
    message = app.second_time_lucky.send()
    assert backend.wait(message.message_id, PATIENCE).status == "FAILURE"
    app.broker.enqueue(message.copy(options={"retries": 1}))
    until(lambda: backend.get_task_meta(message.message_id).status == "SUCCESS")


@pytest.mark.parametrize("store", quick_on("redis", among=SERVERS))
def test_a_real_worker_and_a_blocking_get_ride_out_an_outage(start, own_server, store, log):
    server = own_server(SERVERS[store]())
    app = start(server.url() + "?call_timeout=120")
    assert app.results.get_result(app.add.send(0, 0), **WAIT) == 0
    with ThreadPoolExecutor() as pool, outage(server, log):
        messages = [app.add.send(n, 1) for n in range(10)]
        gets = [pool.submit(app.results.get_result, message, **WAIT) for message in messages]
    assert [get.result() for get in gets] == list(range(1, 11))
    assert PASSWORD not in log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb"])
def test_results_outlast_an_outage_far_longer_than_call_timeout(start, own_server, store, tmp_path):
    server = own_server(SERVERS[store]())
    app = start(server.url() + "?call_timeout=1&attempt_timeout=1&spool=true")
    assert app.results.get_result(app.add.send(0, 0), **WAIT) == 0
    with server.killed():
        messages = [app.tallied.send(n, str(tmp_path)) for n in range(30)]
        declined = app.decline.send()
        piped = dramatiq.pipeline([app.add.message(1, 2), app.add.message(4)], broker=app.broker)
        piped.run()
        until_spooled(app.results.backend, 33)
    assert [app.results.get_result(message, **WAIT) for message in messages] == list(range(30))
    assert piped.get_result(**WAIT) == 7
    with pytest.raises(ResultFailure, match="Declined"):
        app.results.get_result(declined, **WAIT)
    assert functions.runs(tmp_path) == {message.message_id: 1 for message in messages}


def message():
    return dramatiq.Message("default", "job", (), {}, {})


def test_missing_differs_from_none():
    results, sent = DramatiqBackend("memory://"), message()
    with pytest.raises(ResultMissing):
        results.get_result(sent)
    with pytest.raises(ResultTimeout):
        results.get_result(sent, block=True, timeout=1)
    results.store_result(sent, None, 60_000)
    assert results.get_result(sent, block=True, timeout=0) is None


def test_a_duplicates_failure_does_not_replace_success():
    results, sent = DramatiqBackend("memory://"), message()
    results.store_result(sent, 1, 60_000)
    results.store_exception(sent, KeyError(), 60_000)
    assert results.get_result(sent) == 1


def test_a_revoked_message_is_a_failure():
    results = DramatiqBackend("memory://")
    results.backend.mark_as_revoked("t")
    with pytest.raises(ResultFailure, match="TaskRevoked"):
        results.get_result("t")


def test_an_unreadable_result_is_not_blamed_on_the_actor():
    Backend.from_url("memory://unreadable", serializer="pickle").mark_as_done("t", 1)
    with pytest.raises(DecodeError):
        DramatiqBackend("memory://unreadable").get_result("t")


@pytest.mark.parametrize(("ttl", "seconds"), [(None, 7200), (5_000, 5), (600_000, 600)])
def test_result_ttl_wins_where_it_is_set(ttl, seconds):
    results, broker = DramatiqBackend("memory://?expires=2h"), StubBroker()
    sent = dramatiq.actor(print, actor_name="job", broker=broker).message()
    middleware = Results(backend=results, store_results=True, result_ttl=ttl)
    middleware.after_process_message(broker, sent, result=1)
    meta = results.backend.get_task_meta(sent.message_id)
    assert meta.expires_at - meta.updated_at == timedelta(seconds=seconds)


def test_final_states_are_the_users_to_choose():
    tiered = DramatiqBackend("memory://hot;memory://durable?final_states=SUCCESS,FAILURE")
    assert tiered.backend.settings.final_states == {"SUCCESS", "FAILURE"}
    backend = Backend.from_url("memory://", final_states="SUCCESS")
    assert DramatiqBackend(backend).backend is backend
    with pytest.raises(ConfigurationError, match="give expires to the backend"):
        DramatiqBackend(backend, expires=1)
    with pytest.raises(ConfigurationError, match="no retry could replace it"):
        DramatiqBackend(Backend.from_url("memory://"))


def test_an_encoder_that_is_passed_writes_every_result():
    class Reversing(dramatiq.JSONEncoder):
        def encode(self, data):
            return super().encode(data)[::-1]

        def decode(self, data):
            return super().decode(data[::-1])

    results, done, failed = DramatiqBackend("memory://", encoder=Reversing()), message(), message()
    results.store_result(done, {"card": "4111"}, 60_000)
    results.store_exception(failed, KeyError("k"), 60_000)
    assert results.get_result(done) == {"card": "4111"}
    assert b"1114" in results.backend._read([done.message_id])[0].payload
    with pytest.raises(ResultFailure, match="KeyError: 'k'"):
        results.get_result(failed)


def test_the_global_encoder_takes_what_our_serializer_cannot(monkeypatch):
    monkeypatch.setattr("dramatiq.message.global_encoder", dramatiq.PickleEncoder())
    results, sent = DramatiqBackend("memory://"), message()
    results.store_result(sent, Fraction(1, 3), 60_000)
    assert results.get_result(sent, block=True) == Fraction(1, 3)


class Encrypting(dramatiq.JSONEncoder):
    cipher = Fernet(Fernet.generate_key())

    def encode(self, data):
        return self.cipher.encrypt(super().encode(data))

    def decode(self, data):
        return super().decode(self.cipher.decrypt(data))


CARD = "card 4111"


def test_no_pickle_holds_an_encoder_or_writes_without_it(tmp_path):
    with DramatiqBackend(f"sqlite:///{tmp_path}/r.db", encoder=Encrypting()).backend as backend:
        backend.mark_as_done("t", CARD)
        with pytest.raises(TypeError, match="without its task system's encoder"):
            pickle.dumps(backend)
        meta = pickle.loads(pickle.dumps(backend.get_task_meta("t")))
    assert meta.status == "SUCCESS"
    with pytest.raises(DecodeError, match="call register_serializer"):
        meta.unwrap()


@pytest.mark.parametrize("set_first", [True, False])
def test_a_global_encoder_writes_all_that_an_actor_gives(monkeypatch, tmp_path, set_first):
    url = f"sqlite:///{tmp_path}/r.db?history=true"
    plain = Backend.from_url(url)
    plain.mark_as_done("old", 1)
    if set_first:
        monkeypatch.setattr("dramatiq.message.global_encoder", Encrypting())
    broker, results = StubBroker(), DramatiqBackend(url)
    monkeypatch.setattr("dramatiq.message.global_encoder", Encrypting())
    broker.add_middleware(Results(backend=results))
    broker.add_middleware(TrackStarted())
    starts = []

    @dramatiq.actor(broker=broker, store_results=True, max_retries=1, min_backoff=1, max_backoff=1)
    def charge(fails):
        starts.append(plain.get_task_meta(current_task().task_id).extra["queue"])
        current_task().progress(CARD)
        current_task().emit(CARD)
        if fails:
            raise ValueError(CARD)
        return CARD

    done, failed = charge.send(False), charge.send(True)
    assert plain.get_task_meta(done.message_id).extra == {"queue": "default"}  # so it can cancel
    running = dramatiq.Worker(broker, worker_timeout=10, worker_threads=1)
    running.start()
    try:
        assert (results.get_result(done, **WAIT), results.get_result("old")) == (CARD, 1)
        with pytest.raises(ResultFailure, match=CARD):
            results.get_result(failed, **WAIT)
    finally:
        running.stop()
    with plain, results.backend as backend:
        assert CARD in backend.get_task_meta(failed.message_id).traceback
        assert CARD in [entry.value for entry in backend.history(done.message_id)]
        assert not any(CARD.encode() in path.read_bytes() for path in tmp_path.glob("r.db*"))
    assert starts == ["default"] * 3


def test_and_what_waits_in_the_spool(monkeypatch, tmp_path):
    monkeypatch.setattr("dramatiq.message.global_encoder", Encrypting())
    results, sent = DramatiqBackend("memory://", spool=tmp_path, call_timeout=0.1), message()
    with results.backend as backend:
        with inject_failures(backend, times=None):
            results.store_result(sent, CARD, 60_000)
            (entry,) = tmp_path.glob("*/*.entry")
            assert CARD.encode() not in entry.read_bytes()
        assert results.get_result(sent, **WAIT) == CARD


def test_a_keyword_of_dramatiqs_own_backend_is_refused_with_its_mend():
    with pytest.raises(ConfigurationError, match="put the address in the URL"):
        DramatiqBackend(host="cache")


def test_an_id_that_is_used_again_gets_a_warning(caplog):
    results, sent = DramatiqBackend("memory://"), message()
    results.store_result(sent, 1, 60_000)
    results.store_result(sent, 2, 60_000)
    assert "final_states" in caplog.text


def test_the_middleware_records_each_state_of_a_message_whose_result_is_stored():
    broker, results, seen = StubBroker(), DramatiqBackend("memory://"), []
    broker.add_middleware(Results(backend=results))
    broker.add_middleware(TrackStarted())
    write = results.backend._write

    def recording(changes):
        accepted = write(changes)
        seen.extend(change.record.state for change in compress(changes, accepted))
        return accepted

    results.backend._write = recording

    @dramatiq.actor(broker=broker, store_results=True, min_backoff=1, max_backoff=1)
    def second_time_lucky():
        assert "RETRY" in seen

    unstored = dramatiq.actor(lambda: None, actor_name="unstored", broker=broker).send()
    sent = second_time_lucky.send()
    assert results.backend.get_task_meta(sent.message_id).name == "second_time_lucky"
    running = dramatiq.Worker(broker, worker_timeout=10)
    running.start()
    results.get_result(sent, **WAIT)
    broker.join("default")
    running.stop()
    assert [state for state, _ in groupby(state for state in seen if state != " alive")] == [
        "PENDING",
        "STARTED",
        "RETRY",
        "STARTED",
        "SUCCESS",
    ]
    assert not results.backend.get_task_meta(unstored.message_id).exists


def test_a_late_write_of_the_first_attempt_does_not_replace_the_last_ones_failure():
    broker, results, sent = StubBroker(), DramatiqBackend("memory://"), []
    broker.add_middleware(Results(backend=results))
    broker.add_middleware(TrackStarted())
    write = results.backend._write
    results.backend._write = lambda changes: sent.extend(changes) or write(changes)

    @dramatiq.actor(broker=broker, store_results=True, max_backoff=1, min_backoff=1, max_retries=1)
    def failing():
        raise KeyError

    message = failing.send()
    running = dramatiq.Worker(broker, worker_timeout=10)
    running.start()
    with pytest.raises(ResultFailure):
        results.get_result(message, **WAIT)
    running.stop()
    sent = [change for change in sent if change.record.task_id == message.message_id]
    assert {change.record.state for change in sent} == {"PENDING", "STARTED", "RETRY", "FAILURE"}
    assert not any(write([change])[0] for change in sent)
    broker.enqueue(message.copy(options={"retries": 1, "traceback": ""}))  # as a dead letter is
    assert results.backend.get_task_meta(message.message_id).status == "RETRY"


def stub_app(url="memory://", middleware=True, **settings):
    broker, results = StubBroker(), DramatiqBackend(url, **settings)
    broker.add_middleware(Results(backend=results, store_results=True))
    if middleware:
        broker.add_middleware(TrackStarted())
    return broker, results


@contextmanager
def working(broker):
    running = dramatiq.Worker(broker, worker_timeout=10)
    running.start()
    try:
        yield
    finally:
        running.stop()


@pytest.mark.parametrize("middleware", [False, True])
def test_a_failure_has_its_times_and_its_arguments_unless_they_are_private(monkeypatch, middleware):
    broker, results = stub_app(middleware=middleware)
    monkeypatch.setattr(dramatiq.broker, "global_broker", broker)

    @dramatiq.actor(broker=broker, max_retries=1, min_backoff=1, max_backoff=1)
    def sign_in(user, password=None):
        raise KeyError

    public, private = sign_in.send("ann"), sign_in.send("ann", "hunter2")
    with working(broker):
        metas = [results.backend.wait(each.message_id, PATIENCE) for each in (public, private)]
    assert [meta.extra.get("args") for meta in metas] == [["ann"], None]
    assert round(metas[0].created_at.timestamp() * 1000) - public.message_timestamp in range(1000)
    assert (metas[0].run_started_at is not None) == middleware
    errors = [type(entry.value) for entry in results.backend.history(public.message_id)]
    assert errors == [KeyError] * middleware


def test_a_message_is_not_acknowledged_while_only_a_default_spool_has_its_result(tmp_path):
    broker, results = stub_app(f"sqlite:///{tmp_path}/r.db", middleware=False, call_timeout=0.1)
    three = dramatiq.actor(lambda: 3, actor_name="three", broker=broker)
    with working(broker), results.backend:
        with inject_failures(results.backend, times=None):
            message = three.send()
            until(results.backend.rb_engine.spool.has_entries)
            with pytest.raises(dramatiq.QueueJoinTimeout):
                broker.join("default", timeout=300)
        broker.join("default", timeout=PATIENCE * 1000)
        assert results.get_result(message) == 3


def test_the_pipeline_of_a_cancelled_message_ends():
    (broker, results), ran = stub_app(), []

    @dramatiq.actor(broker=broker)
    def step(name, *earlier):
        ran.append(name)
        results.backend.mark_as_revoked(current_task().task_id)

    dramatiq.pipeline([step.message("a"), step.message("b")], broker=broker).run()
    with working(broker):
        broker.join("default", timeout=PATIENCE * 1000)
    assert ran == ["a"]
