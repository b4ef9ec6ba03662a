import pytest

from result_backends import TieredBackend
from result_backends.testing import FAKES, BackendContract, fake_backend


class TestRealServers(BackendContract):
    """Takes ``backend`` from conftest.py: SQLite and each real server."""


class TestPsycopg2(BackendContract):
    @pytest.fixture
    def backend(self, url_of, opened):
        pytest.importorskip("psycopg2")
        return opened(url_of("postgresql").replace("postgresql:", "postgresql+psycopg2:"))


class TestFakes(BackendContract):
    @pytest.fixture(params=FAKES)
    def backend(self, request):
        with fake_backend(request.param) as backend:
            yield backend


class TestTiers(BackendContract):
    @pytest.fixture(params=["redis;mongodb", "memcached;postgresql", "sqlite;redis"])
    def backend(self, request, url_of, opened):
        backend = opened(";".join(map(url_of, request.param.split(";"))))
        assert isinstance(backend, TieredBackend)
        return backend
