import gc
import math
import uuid
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from result_backends import Backend
from result_backends._runtime import deadline
from tests.support.cosmos_server import Cosmos, Proxy
from tests.support.rabbitmq import RabbitMQ
from tests.support.servers import SERVERS, STORES, MySQL, started

pytest_plugins = ["pytester"]
pytest.register_assert_rewrite("tests.clusters.chords", "tests.clusters.common")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=20_000)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Going through all that is imported takes the collector over a second on a busy machine.

    To a test with a short timeout, such a pause looks like a silent server.
    """
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A test that uses a backend's own connection must not get an earlier test's deadline."""
    deadline.start(math.inf)


@pytest.fixture(scope="session", autouse=True)
def _state_folder(tmp_path_factory):
    """Keeps the default spool of every process that a test starts out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def shared_server():
    """``shared_server(name)``: the run's one server of that kind. Do not break it."""
    running, kinds = {}, {**SERVERS, MySQL.name: MySQL, RabbitMQ.name: RabbitMQ}
    with ExitStack() as stack:

        def get(name):
            if name not in running:
                running[name] = started(stack, kinds[name]())
            return running[name]

        yield get


@pytest.fixture
def own_server():
    """``own_server(Redis(...))``: a server for this test alone."""
    with ExitStack() as stack:
        yield lambda server: started(stack, server)


@pytest.fixture
def url_of(shared_server, tmp_path):
    """``url_of(store)``: the URL of an empty namespace on a real server."""

    def url(store):
        base = f"sqlite:///{tmp_path}/r.db" if store == "sqlite" else shared_server(store).url()
        return f"{base}?namespace=t{uuid.uuid4().hex[:12]}"

    return url


@pytest.fixture(scope="module")
def cosmos_url():
    with ExitStack() as stack, pytest.MonkeyPatch.context() as environment:
        environment.setenv("no_proxy", "127.0.0.1")
        server = started(stack, Cosmos())
        yield server.url(stack.enter_context(Proxy(server.port)).port)


@pytest.fixture(params=STORES)
def store(request):
    return request.param


@pytest.fixture
def url(store, url_of):
    return url_of(store)


@pytest.fixture
def opened():
    """``Backend.from_url`` that closes its backends after the test."""
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(Backend.from_url(url, **options))


@pytest.fixture
def backend(url, opened):
    return opened(url)
