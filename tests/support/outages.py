"""A store that a test may stop under a fleet, and a look at what its workers give the broker."""

from contextlib import contextmanager

import pytest

from result_backends.integrations.celery.relay import Relay
from tests.support.servers import SERVERS, Redis


@pytest.fixture
def server(own_server, request):
    store = request.node.callspec.params.get("store") if hasattr(request.node, "callspec") else None
    durable = Redis("--appendonly", "yes", "--appendfsync", "always")
    return own_server(durable if store in (None, "redis") else SERVERS[store]())


def values(fleet, results):
    return [fleet.until(result, "SUCCESS").result for result in results]


def relay_of(fleet):
    return Relay(fleet.app, fleet.app.backend.rb_setup)


@contextmanager
def relay_refused(fleet):
    """Have a Redis broker refuse the relay's messages, and go on with all else."""
    with fleet.app.connection_for_write() as connection:
        client, name = connection.default_channel.client, relay_of(fleet)._queue.name
        client.set(name, "no list")
        yield
        client.delete(name)


def relayed(fleet, kind, remove=False):
    """Return the "entries", "starts" or "ends" of each message that waits in the broker."""
    with fleet.app.connection_for_write() as connection:
        queue = relay_of(fleet)._queue(connection.default_channel)
        queue.declare()
        messages = list(iter(queue.get, None))
        for message in messages:
            (message.ack if remove and kind in message.decode() else message.requeue)()
    return [body[kind] for message in messages if kind in (body := message.decode())]


def in_relay(fleet, kind, remove=False):
    """Count the outcomes or runs of that kind in the broker. A second copy does not count."""
    items = [item for each in relayed(fleet, kind, remove) for item in each]
    return len(set(map(str, items)))
