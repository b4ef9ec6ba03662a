from contextlib import ExitStack

import pytest

from tests.support.fault_fixtures import connect, front, retries  # noqa: F401
from tests.support.servers import started


@pytest.fixture(scope="module")
def start():
    """``start(server)``: a server or a group of them, until this module's tests are over."""
    with ExitStack() as stack:
        yield lambda server: started(stack, server)
