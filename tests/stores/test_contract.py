import uuid

import pytest

from result_backends import ConfigurationError, TieredBackend
from result_backends.testing import FAKES, BackendContract, fake_backend
from result_backends.testing.contract import GuardContract, SearchContract, UpkeepContract
from tests.release.test_custom_store import Indexed, Scanned
from tests.support.servers import PASSWORD


class TestRealServers(BackendContract):
    """Takes its fixtures from conftest.py: SQLite and each real server."""


@pytest.mark.slow
class TestMySQL(BackendContract):
    @pytest.fixture
    def store(self):
        return "mysql"


@pytest.mark.slow
class TestPsycopg2(BackendContract):
    @pytest.fixture
    def url(self, url_of):
        pytest.importorskip("psycopg2")
        return url_of("postgresql").replace("postgresql:", "postgresql+psycopg2:")


@pytest.fixture
def unscripted(url_of, shared_server):
    with shared_server("redis").client() as admin:
        rights = "on", ">pw", "~*", "allchannels", "+@all", "-@scripting"
        admin.execute_command("ACL", "SETUSER", "unscripted", *rights)
    return url_of("redis").replace(f":{PASSWORD}@", "unscripted:pw@")


@pytest.mark.slow
class TestRedisWithoutScripts(BackendContract):
    @pytest.fixture
    def url(self, unscripted):
        return unscripted


@pytest.mark.slow
class TestRedisWithIndex(SearchContract, UpkeepContract, GuardContract):
    @pytest.fixture
    def url(self, url_of):
        return url_of("redis") + "&index=true"


def test_the_index_needs_scripts(unscripted, opened):
    with pytest.raises(ConfigurationError, match="index needs one Redis server that runs scripts"):
        opened(unscripted, index=True).mark_as_done("t")


class TestFakes(BackendContract):
    @pytest.fixture(params=FAKES)
    def backend(self, request):
        with fake_backend(request.param) as backend:
            yield backend

    @pytest.fixture
    def another_backend(self):
        pytest.skip("each fake is a store of its own")


class TestNamedMemory(BackendContract):
    @pytest.fixture
    def url(self):
        return f"memory://{uuid.uuid4().hex}"


@pytest.mark.slow
class TestTiers(BackendContract):
    @pytest.fixture(params=["redis;mongodb", "memcached;postgresql", "sqlite;redis"])
    def url(self, request, url_of):
        hot, durable = map(url_of, request.param.split(";"))
        return f"{hot.partition('?')[0]};{durable}"  # the hot tier takes the other's namespace

    @pytest.fixture
    def backend(self, url, opened):
        backend = opened(url)
        assert isinstance(backend, TieredBackend)
        return backend


class TestOwnStoreWithWholeRecords(BackendContract):
    @pytest.fixture(params=[Scanned, Indexed])
    def backend(self, request):
        class Whole(request.param):
            _whole_records = True

        backend = Whole()
        assert backend.capabilities >= {"tags", "leases"}
        return backend

    @pytest.fixture
    def another_backend(self):
        pytest.skip("each of these is a store of its own")
