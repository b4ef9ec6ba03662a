"""A task that is sent with a delay is due after that. Celery's are tested with its workflows."""

import asyncio

import dramatiq
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import Results
from taskiq import InMemoryBroker

from result_backends._workflows.turns import due_at
from result_backends.integrations import dramatiq as for_dramatiq
from result_backends.integrations import taskiq as for_taskiq
from result_backends.testing.contract.helpers import eventually


def delay_of(backend, task_id):
    engine = backend.rb_engine
    return due_at(engine, eventually(lambda: engine.read(task_id, "get_task_meta")), 0) / 1e6


def test_dramatiq():
    results, broker = for_dramatiq.DramatiqBackend("memory://"), StubBroker()
    broker.add_middleware(Results(backend=results))
    broker.add_middleware(for_dramatiq.TrackStarted())
    actor = dramatiq.actor(lambda: 1, actor_name="one", broker=broker, store_results=True)
    assert delay_of(results.backend, actor.send_with_options(delay=90_000).message_id) == 90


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
