"""Dramatiq's own tests of results, pipelines and groups, on its Redis backend and on ours.

    python -m benchmarks.dramatiq_suite SOURCE [pytest arguments]

SOURCE is Dramatiq's unpacked source distribution. That lacks the fixtures, so this module is
also the plugin that gives them.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.rate_limits.backends import StubBackend
from dramatiq.results.backends import RedisBackend

from result_backends.integrations.dramatiq import DramatiqBackend
from tests.support import ROOT
from tests.support.servers import SERVERS

FILES = "test_results.py", "test_composition.py"
# The package's own plugin has a fixture called result_backend too.
PLUGINS = "-pbenchmarks.dramatiq_suite", "-pno:result_backends"


@pytest.fixture
def stub_broker() -> Iterator[StubBroker]:
    broker = StubBroker()
    broker.emit_after("process_boot")
    dramatiq.set_broker(broker)
    yield broker
    broker.close()


@pytest.fixture
def stub_worker(stub_broker: StubBroker) -> Iterator[dramatiq.Worker]:
    worker = dramatiq.Worker(stub_broker, worker_timeout=100, worker_threads=32)
    worker.start()
    yield worker
    worker.stop()


@pytest.fixture
def result_backend() -> Any:
    url, namespace = os.environ["SUITE_URL"], f"t{uuid.uuid4().hex}"
    cls = RedisBackend if os.environ["SUITE_STORE"] == "stock" else DramatiqBackend
    return cls(url=url, namespace=namespace)


@pytest.fixture
def redis_result_backend(result_backend: Any) -> Any:
    return result_backend


@pytest.fixture
def rate_limiter_backend() -> StubBackend:
    return StubBackend()


def main(source: str, *arguments: str) -> None:
    for store in "stock", "redis", "postgresql", "mongodb":
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            for name in FILES:
                shutil.copy(Path(source, "tests", name), folder)
            url = stack.enter_context(SERVERS["redis" if store == "stock" else store]()).url()
            settings = {"SUITE_STORE": store, "SUITE_URL": url, "PYTHONPATH": str(ROOT)}
            print(store, flush=True)
            command = sys.executable, "-m", "pytest", "-q", *PLUGINS, *arguments
            subprocess.run(command, cwd=folder, env=os.environ | settings)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
