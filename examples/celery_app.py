"""A Celery app on our backend. It starts a worker on a thread, and runs a chord.

python examples/celery_app.py [URL]
"""

import asyncio
import sys

from celery import Celery, chord
from celery.contrib.testing.worker import start_worker

from result_backends.integrations.celery import get_async

url = sys.argv[1] if __name__ == "__main__" and len(sys.argv) > 1 else "sqlite:///results.db"
app = Celery("example", broker="memory://", backend=f"rb+{url}")
app.conf.broker_transport_options = {"polling_interval": 0.01}
app.conf.result_backend_transport_options = {"record_pending": True}


@app.task(name="square")
def square(n: int) -> int:
    return n * n


@app.task(name="total")
def total(squares: list[int]) -> int:
    return sum(squares)


if __name__ == "__main__":
    queued = square.delay(12)
    print("before any worker runs:", queued.state, app.backend.task_result_exists(queued.id))
    with start_worker(app, perform_ping_check=False):
        print("awaited:", asyncio.run(get_async(queued, timeout=30)))
        print("chord:", chord([square.s(n) for n in range(1, 4)], total.s())().get(timeout=30))
