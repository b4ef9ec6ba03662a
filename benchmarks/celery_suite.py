"""Celery's own integration tests, on a stock backend and on ours.

    python -m benchmarks.celery_suite SOURCE {stock,redis,postgresql,mongodb} [pytest arguments]

SOURCE is Celery's unpacked source distribution. docs/celery.md says what to install.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.servers import SERVERS, Redis

FILES = ["t/integration/test_tasks.py", "t/integration/test_canvas.py"]


class OpenRedis(Redis):
    """Celery's tests cannot give their Redis a password."""

    def __init__(self) -> None:
        super().__init__("--requirepass", "")

    def url(self, port: int | None = None) -> str:
        return f"redis://127.0.0.1:{self.port}/0"


def _without_skips(source: str) -> str:
    """Many tests skip themselves unless the backend is Celery's Redis, or of its base class."""
    by_url = r"result_backend\.startswith\((\('redis', 'rpc'\)|.redis.)\)"
    source = re.sub(by_url, "result_backend.startswith(('redis', 'rb+'))", source)
    return source.replace("isinstance(manager.app.backend, BaseKeyValueStoreBackend)", "True")


def main(source: str, store: str, *arguments: str) -> int:
    with ExitStack() as stack:
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.copytree(Path(source, "t"), copy / "t")
        shutil.copy(Path(source, "pyproject.toml"), copy)
        for name in FILES:
            (copy / name).write_text(_without_skips((copy / name).read_text()))
        redis = stack.enter_context(OpenRedis())
        server = redis if store in ("stock", "redis") else stack.enter_context(SERVERS[store]())
        environment = os.environ | {
            "TEST_BROKER": redis.url(),
            "TEST_BACKEND": server.url() if store == "stock" else f"rb+{server.url()}",
            "REDIS_HOST": "127.0.0.1",
            "REDIS_PORT": str(redis.port),
            "C_FORCE_ROOT": "1",
            "WORKER_LOGLEVEL": "INFO",  # two tests read the worker's log
        }
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "celery.contrib.pytest",
            *FILES,
            *arguments,
        ]
        return subprocess.run(command, cwd=copy, env=environment).returncode


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[2] not in ("stock", "redis", "postgresql", "mongodb"):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
