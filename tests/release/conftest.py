from contextlib import ExitStack

import pytest

from tests.release import releases
from tests.release.databases import DATABASES


@pytest.fixture(scope="package", autouse=True)
def _stay_on_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="session", params=releases.FORMATS)
def release(request, tmp_path_factory):
    """Each earlier release, installed. Mark its tests as slow."""
    return releases.install(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def database_of(shared_server, tmp_path):
    """``database_of(store)``: an empty database."""
    with ExitStack() as stack:
        yield lambda store: DATABASES[store](stack, shared_server, tmp_path)
