"""A sender's tags reach the record. Celery's are tested with its reruns."""

import asyncio

import dramatiq
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import Results
from taskiq import InMemoryBroker

from result_backends.integrations import dramatiq as for_dramatiq
from result_backends.integrations import taskiq as for_taskiq


def test_dramatiq():
    results, broker = for_dramatiq.DramatiqBackend("memory://"), StubBroker()
    broker.add_middleware(Results(backend=results))
    actor = dramatiq.actor(lambda: 1, actor_name="one", broker=broker, store_results=True)
    worker = dramatiq.Worker(broker, worker_timeout=50)
    worker.start()
    try:
        meta = results.backend.wait(actor.send_with_options(tags=["a:1", "b"]).message_id, 30)
    finally:
        worker.stop()
    assert (meta.tags, meta.queue, meta.attempt) == (["a:1", "b"], "default", 1)


def test_taskiq():
    results = for_taskiq.TaskiqBackend("memory://")
    broker = InMemoryBroker().with_result_backend(results)

    @broker.task("one")
    async def one():
        return 1

    async def main():
        task = await one.kicker().with_labels(tags="a:1, b").kiq()
        return await results.backend.wait(task.task_id, 30)

    assert asyncio.run(main()).tags == ["a:1", "b"]
