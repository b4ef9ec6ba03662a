"""A task that is sent with a delay is due after that. Its record lasts until then."""

import asyncio

import dramatiq
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import Results
from taskiq import InMemoryBroker

from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends._workflows.turns import due_at
from result_backends.integrations import dramatiq as for_dramatiq
from result_backends.integrations import taskiq as for_taskiq
from result_backends.testing.contract.helpers import DAY, eventually, lifetime_of
from tests.support.celery_tasks import make_app


def delay_of(backend, task_id):
    engine = backend.rb_engine
    return due_at(engine, eventually(lambda: engine.read(task_id, "get_task_meta")), 0) / 1e6


def outlasts_its_delay(backend, task_id):
    """Its record, its cancellation and what a delete leaves must all be there when it is due."""
    engine = backend.rb_engine
    eventually(lambda: backend.get_task_meta(task_id).exists)
    for action, state in ("cancel", "PENDING"), ("forget", "REVOKED"), (None, "REVOKED"):
        assert backend.get_task_meta(task_id).status == state
        assert lifetime_of(backend, task_id) > 3 * DAY
        if action:
            (result,) = Operator(engine).act(action, targets.named(engine, [task_id]))
            assert result.reason is None


def test_dramatiq():
    results, broker = for_dramatiq.DramatiqBackend("memory://"), StubBroker()
    broker.add_middleware(Results(backend=results))
    broker.add_middleware(for_dramatiq.TrackStarted())
    actor = dramatiq.actor(lambda: 1, actor_name="one", broker=broker, store_results=True)
    assert delay_of(results.backend, actor.send_with_options(delay=90_000).message_id) == 90
    outlasts_its_delay(results.backend, actor.send_with_options(delay=3000 * DAY).message_id)


def test_celery():
    app = make_app(result_backend="rb+memory://", broker_url="memory://")
    with app, app.backend.store as backend:
        outlasts_its_delay(backend, app.send_task("one", countdown=3 * DAY).id)


def test_taskiq():
    class Unserved(InMemoryBroker):
        async def kick(self, message):
            pass

    results = for_taskiq.TaskiqBackend("memory://")
    broker = Unserved().with_result_backend(results).with_middlewares(for_taskiq.TrackStarted())

    @broker.task("one")
    async def one():
        return 1

    task = asyncio.run(one.kicker().with_labels(delay=90).kiq())
    assert delay_of(results.backend.sync, task.task_id) == 90
    later = asyncio.run(one.kicker().with_labels(delay=3 * DAY).kiq())
    outlasts_its_delay(results.backend.sync, later.task_id)
