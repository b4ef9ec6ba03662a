"""The setting ``retention`` under each task system."""

import dramatiq
import pytest
from celery.app.task import Context
from celery.exceptions import ImproperlyConfigured
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import Results
from taskiq import InMemoryBroker, TaskiqResult

from result_backends import Keep
from result_backends._runs import messages
from result_backends._upkeep import sweeping
from result_backends.integrations import dramatiq as for_dramatiq
from result_backends.integrations import taskiq as for_taskiq
from result_backends.integrations.celery import recipes
from result_backends.testing.contract.helpers import DAY, HOUR, PATIENCE, ago, lifetime_of
from tests.support.celery_tasks import make_app
from tests.support.celery_workers import broker_config, worker
from tests.support.commands import run
from tests.support.spools import worker_run

RULES = [Keep("30d", state="FAILURE"), Keep("5m", name="*.tick")]


def celery_app(rules, url="memory://", **settings):
    options = {"retention": rules}
    return make_app(
        result_backend=f"rb+{url}", result_backend_transport_options=options, **settings
    )


def test_a_real_celery_worker(shared_server, tmp_path):
    rules = [{"expires": "30d", "state": "FAILURE"}, {"expires": "5m", "name": "ad*"}]
    config = {
        **broker_config(shared_server("redis")),
        "result_backend": f"rb+sqlite:///{tmp_path}/r.db",
        "result_backend_transport_options": {"retention": rules},
        "result_expires": HOUR,
        "result_failure_expires": DAY,
    }
    with worker(config, concurrency=1) as app:
        app.set_current()
        store = app.backend.store
        waiting = app.signature("add", args=[1, 2]).apply_async(queue="nobody's")
        sent = [app.signature(name, args=[1]).delay() for name in ("echo", "fail")]
        sent.append(app.signature("add", args=[1, 2]).delay())
        list(store.as_completed([each.id for each in sent], PATIENCE))
        next(meta for meta in store.watch(waiting.id, PATIENCE) if meta.exists)
        lifetimes = [lifetime_of(store, each.id) for each in (*sent, waiting)]
    assert lifetimes == [HOUR, 30 * DAY, 300, HOUR]


def test_result_failure_expires_is_for_failures_that_no_rule_matches():
    backend = celery_app(RULES[1:], result_failure_expires=HOUR).backend
    for name in "a.tick", "other":
        backend.mark_as_failure(name, KeyError(), request=Context(task=name))
        backend.store.mark_as_started(f"started {name}", name=name)
        backend.mark_as_failure(f"started {name}", KeyError())
        with ago(120):
            backend.store.mark_as_started(f"stuck {name}", name=name)
    sweeping.sweep(backend.store.rb_engine, 60, None, expires=backend.rb_setup.failure_expires)
    for prefix in "", "started ", "stuck ":
        assert [lifetime_of(backend.store, prefix + k) for k in ("a.tick", "other")] == [300, HOUR]


def test_a_sweep_without_the_rules_follows_those_of_the_dead_worker(opened, tmp_path):
    app = celery_app(RULES, url := f"sqlite:///{tmp_path}/r.db")
    with app.backend.store as store:
        request, dead = Context(id="t", task="echo", args=[1], kwargs={}), worker_run(store)
        message = recipes.for_sweep(app.backend, app.tasks["echo"], request)
        with ago(120):
            start = dead.prepare("STARTED", None)()
        kept = messages.keeping(store.rb_engine, dead.id, message, 60)
        store.rb_engine.write_many([start, kept], "test")
    plain = opened(url)
    assert (plain.fail_stuck(60), lifetime_of(plain, "t")) == (["t"], 30 * DAY)


def test_a_bad_rule_stops_celery_at_the_start():
    with pytest.raises(ImproperlyConfigured, match=r"retention: rule 1: .* lacks expires"):
        celery_app([{"state": "FAILURE"}]).backend  # noqa: B018


def test_celery_warns_of_offloaded_results_that_beat_would_never_purge(tmp_path):
    app = celery_app(RULES, f"memory://?offload={tmp_path}", result_expires=None)
    with pytest.warns(UserWarning, match="add the task celery.backend_cleanup to beat_schedule"):
        assert not app.backend.supports_autoexpire


def test_import_follows_the_rules_of_its_destination(opened, tmp_path):
    old = make_app(result_backend=f"db+sqlite:///{tmp_path}/old.db", result_extended=True)
    old.backend.mark_as_done("tick", 1, Context(task="a.tick"))
    old.backend.mark_as_done("other", 1, Context(task="other"))
    old.backend.store_result("running", 1, "STARTED", request=Context(task="a.tick"))
    old.backend.mark_as_failure("failed", KeyError())
    url = f"sqlite:///{tmp_path}/new.db"
    rules = '[{"expires":"30d","state":"FAILURE"},{"expires":"5m","name":"*.tick"}]'
    source = old.conf.result_backend
    run("import", source, f"{url}?retention={rules}", "--unpickle", "--expires", "1h")
    lifetimes = [lifetime_of(opened(url), k) for k in ("tick", "other", "running", "failed")]
    assert lifetimes == [300, HOUR, HOUR, 30 * DAY]


@pytest.mark.parametrize("tracks", [False, True])
def test_dramatiq_rules_win_over_the_middlewares_ttl_alone(tracks, monkeypatch):
    broker, results = StubBroker(), for_dramatiq.DramatiqBackend("memory://", retention=RULES)
    broker.add_middleware(Results(backend=results, store_results=True, result_ttl=HOUR * 1000))
    if tracks:
        broker.add_middleware(for_dramatiq.TrackStarted())
    else:
        monkeypatch.setattr("dramatiq.broker.global_broker", broker)

    def actor(name, **options):
        return dramatiq.actor(lambda n: 1 / n, actor_name=name, broker=broker, **options)

    tick, own = actor("a.tick", max_retries=0), actor("own.tick", result_ttl=60_000)
    sent = [tick.send(1), tick.send(0), actor("other").send(1), own.send(1)]
    sent.append(tick.send_with_options(args=(1,), result_ttl=120_000))
    running = dramatiq.Worker(broker, worker_timeout=10, worker_threads=1)
    running.start()
    try:
        list(results.backend.as_completed([each.message_id for each in sent], PATIENCE))
    finally:
        running.stop()
    lifetimes = [lifetime_of(results.backend, each.message_id) for each in sent]
    assert lifetimes == [300, 30 * DAY, HOUR, 60, 120]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_taskiq(anyio_backend):
    results = for_taskiq.TaskiqBackend("memory://", retention=RULES)
    broker, store = InMemoryBroker(await_inplace=True), results.backend.sync
    broker.with_result_backend(results).add_middlewares(for_taskiq.TrackStarted())

    @broker.task("a.tick")
    async def tick(n):
        return lifetime_of(store, "1") // n

    for n in 1, 0:
        await tick.kicker().with_task_id(str(n)).kiq(n)
    # A worker without the middleware knows no name.
    store.store_result("sent", None, "PENDING", name="a.tick")
    await results.set_result("sent", TaskiqResult(is_err=False, return_value=1, execution_time=0))
    assert store.get_task_meta("1").result == DAY
    assert [lifetime_of(store, k) for k in ("1", "0", "sent")] == [300, 30 * DAY, 300]
