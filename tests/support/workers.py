"""Real worker processes, and outages to put them through."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from tests.support import ROOT
from tests.support.servers import STORES

PATIENCE = 60


def quick_on(*quick, among=STORES):
    """Stores as parameters. A worker takes seconds to start, so the other stores are slow."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in among]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


@contextmanager
def worker(log, *arguments):
    """Run ``python -m`` with these arguments, and its children, for the length of the block."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())  # pytest shows it if the test fails


@contextmanager
def outage(server, log):
    """Kill the server, and start it again once the worker has logged that it is down."""
    server.kill()
    yield
    signs = f"on {server.name}: attempt 1 failed", "tasks run without STARTED"
    until(lambda: any(sign in log.read_text() for sign in signs))
    server.start()


def until_spooled(backend, count):
    """Wait until that many results are on disk, and the outage is several call timeouts old."""
    folder, timeout = backend.rb_engine.spool.folder, backend.settings.call_timeout
    until(lambda: (backlog := folder.count()).entries >= count and backlog.age > 3 * timeout)
