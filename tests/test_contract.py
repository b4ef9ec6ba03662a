import pytest

from result_backends.testing import FAKES, BackendContract, fake_backend


class TestRealServers(BackendContract):
    """Takes ``backend`` from conftest.py: SQLite and each real server."""


class TestFakes(BackendContract):
    @pytest.fixture(params=FAKES)
    def backend(self, request):
        with fake_backend(request.param) as backend:
            yield backend
