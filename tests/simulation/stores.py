"""The stores that the simulation can run on."""

import itertools

from tests.simulation.simulation import MEMORY, Store
from tests.support import servers

SERVERS = {"redis": servers.Redis, "postgresql": servers.PostgreSQL, "mongodb": servers.MongoDB}
NAMES = "memory", "sqlite", *SERVERS


def open_store(name, stack):
    """Return the store with this name. A server runs until the stack is closed."""
    if name == "memory":
        return MEMORY
    if name == "sqlite":
        return Store(lambda folder: f"sqlite:///{folder}/results.db")
    url, numbers = servers.started(stack, SERVERS[name]()).url(), itertools.count()
    return Store(lambda folder: f"{url}{'&' if '?' in url else '?'}namespace=run{next(numbers)}")
