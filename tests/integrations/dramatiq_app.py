"""Actors for the test and for its worker process."""

import os
import time
from functools import partial
from types import SimpleNamespace

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import CurrentMessage
from dramatiq.results import Results

from result_backends.integrations.dramatiq import DramatiqBackend, TrackStarted
from tests.support import functions


def build():
    broker = RedisBroker(url=os.environ["TEST_BROKER"], namespace=os.environ["TEST_QUEUE"])
    heartbeat = os.environ.get("TEST_HEARTBEAT")
    results = DramatiqBackend(heartbeat=heartbeat)
    broker.add_middleware(CurrentMessage())
    broker.add_middleware(Results(backend=results, store_results=True))
    if heartbeat:
        broker.add_middleware(TrackStarted())
    actor = partial(dramatiq.actor, broker=broker, max_retries=0)
    actor(functions.until_cancelled)
    actor(functions.killed_at)
    actor(functions.in_steps, max_retries=3, min_backoff=1, max_backoff=10)

    @actor
    def add(x, y):
        return x + y

    @actor(max_retries=3, min_backoff=1)
    def tallied(value, folder):
        return functions.tallied(value, folder, CurrentMessage.get_current_message().message_id)

    @actor
    def decline():
        functions.decline()

    @actor
    def unstorable():
        return object()

    @actor
    def second_time_lucky():
        if not CurrentMessage.get_current_message().options.get("retries"):
            raise dramatiq.Retry(delay=1)
        return "lucky"

    @actor
    def reject():
        CurrentMessage.get_current_message().fail()

    @actor
    def endless():
        while True:
            time.sleep(0.01)

    return SimpleNamespace(broker=broker, results=results, **broker.actors)


def broker():
    """The worker calls this."""
    dramatiq.set_broker(build().broker)
