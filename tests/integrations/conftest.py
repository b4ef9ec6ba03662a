import uuid

import pytest


@pytest.fixture
def configure(shared_server, monkeypatch):
    """``configure(url)``: give this process and its workers that store and an empty queue."""

    def apply(url):
        monkeypatch.setenv("RESULT_BACKEND_URL", url)
        monkeypatch.setenv("TEST_BROKER", shared_server("redis").url())
        monkeypatch.setenv("TEST_QUEUE", uuid.uuid4().hex)

    return apply


@pytest.fixture
def log(tmp_path):
    return tmp_path / "worker.log"
