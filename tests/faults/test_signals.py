"""Exceptions and calls from signal handlers, and crowds of greenlets."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.servers import STORES

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("store", [*STORES, "memory"])]


@pytest.fixture
def url(store, url_of):
    return "memory://" if store == "memory" else url_of(store)


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout)


def test_an_exception_at_any_moment_reaches_the_caller_and_leaks_nothing(url):
    seen = output_of("-m", "tests.support.storm", url, "raise", "2000")
    assert seen.keys() <= {"passed", "dropped by Python"}
    assert seen["passed"] > 1900


def test_a_signal_handler_can_write_while_its_thread_is_in_a_call(url):
    assert output_of("-m", "tests.support.storm", url, "nest", "500") == {"passed": 500}


def test_a_hundred_greenlets_are_all_served_without_a_retry(store, url):
    # MongoDB logs each of them in, which on a busy machine can take a whole attempt.
    seconds = 30 if store == "mongodb" else 5
    program = f"""
from gevent import monkey; monkey.patch_all()
import gevent
from result_backends import Backend
events = []
backend = Backend.from_url({url!r}, on_event=events.append, attempt_timeout={seconds})
backend.mark_as_done("first")
jobs = [
    gevent.spawn(lambda n=n: [backend.mark_as_done(f"{{n}}-{{i}}") for i in range(30)])
    for n in range(100)
]
print([sum(sum(job.get()) for job in jobs), sum(event.kind != "call" for event in events)])
"""
    assert output_of("-c", program) == [3000, 0]
