"""Dramatiq's results in any store. The broker and the worker run in this process.

Usage: python examples/dramatiq_results.py [URL]
"""

import sys

import dramatiq
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import ResultFailure, Results

from result_backends.integrations.dramatiq import DramatiqBackend


def main(url: str) -> None:
    results = DramatiqBackend(url)
    broker = StubBroker()  # RedisBroker or RabbitmqBroker in production
    broker.add_middleware(Results(backend=results))  # type: ignore[no-untyped-call]

    @dramatiq.actor(broker=broker, store_results=True, throws=ZeroDivisionError)
    def divide(x: int, y: int) -> float:
        return x / y

    worker = dramatiq.Worker(broker, worker_timeout=100)
    worker.start()
    try:
        for message in divide.send(6, 3), divide.send(1, 0):
            try:
                print(results.get_result(message.message_id, block=True))
            except ResultFailure as failure:
                print(failure)
            meta = results.backend.get_task_meta(message.message_id)
            print(f"  stored as {meta.status}, named {meta.name}")
    finally:
        worker.stop()
        results.backend.close()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "memory://")
