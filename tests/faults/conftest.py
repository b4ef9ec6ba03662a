import pytest

from tests.support.fault_fixtures import connect, front, retries  # noqa: F401
from tests.support.servers import started
from tests.support.sites import Sites


@pytest.fixture(scope="session")
def sites():
    with Sites(started) as sites:
        yield sites


@pytest.fixture
def site(sites, store):
    """A server that the test may break, so long as it ends each fault."""
    with sites.site(store) as site:
        yield site
