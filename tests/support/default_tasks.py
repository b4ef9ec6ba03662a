"""Tasks for workers on default settings. They speak through files, which no outage can hide.

A worker's environment may shorten its usual lease, put it on a machine of its own, and make its
monitor wait longer for the store.
"""

import ctypes
import functools
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from celery import Task, shared_task
from celery.exceptions import Ignore

from result_backends import current_task
from result_backends._engine.options import CallOptions
from result_backends.integrations.celery import config, monitor, sweeper
from tests.support import tasks_in_steps
from tests.support.celery_tasks import app

__all__ = ["app", "tasks_in_steps"]

if lease := os.environ.get("TEST_USUAL_LEASE"):
    config.USUAL_LEASE = sweeper.USUAL_LEASE = sweeper.IN_FLIGHT = float(lease)
if os.environ.get("TEST_OWN_MACHINE"):
    monitor.process_mark = str
if seconds := os.environ.get("TEST_MONITORS_PATIENCE"):
    monitor.BRIEF = CallOptions({"call_timeout": float(seconds), "max_retries": 10**6})


@dataclass(frozen=True)
class FrozenError(Exception):
    code: int


def _note(folder, text):
    with Path(folder, "notes").open("a") as notes:
        notes.write(f"{text}\n")


def _until(folder, gate):
    while gate and not Path(folder, gate).exists():
        time.sleep(0.01)


def _step(self, value=None, *, folder, label, gate=None, then=None):
    """Note that it runs, wait for the gate, and then do as told. The gate "first" holds one run."""
    is_first = not Path(folder, f"{label}.pid").exists()
    Path(folder, f"{label}.pid").write_text(str(os.getpid()))
    _note(folder, label)
    if then == "hold the lock":
        ctypes.PyDLL(None).sleep(value)
    while str(then).startswith("look") and not current_task().cancelled:
        time.sleep(0.01)
    _until(folder, gate if is_first or gate != "first" else None)
    is_mended = any(Path(folder, name).exists() for name in ("mended", f"mended {label}"))
    if then in ("fail", "look and fail") and not is_mended:
        raise KeyError(label)
    if then == "fail, then tell headers":
        if not is_mended:
            raise KeyError(label)
        return self.request.headers
    if then == "die once" and not is_mended:
        os.kill(os.getpid(), signal.SIGKILL)
    if then == "retry" and not self.request.retries:
        raise self.retry(
            exc=OSError(label), countdown=0, kwargs={**self.request.kwargs, "gate": "again"}
        )
    if then == "retry later" and not self.request.retries:
        raise self.retry(countdown=value)
    if then == "fail, then retry for ever":
        if not Path(folder, "mended").exists():
            raise KeyError(label)
        raise self.retry(countdown=0.2, max_retries=1000)
    if then == "look and ignore":
        raise Ignore
    if then == "retry and die":
        self.retry(countdown=0, queue="retries", throw=False)
    if then in ("die", "retry and die"):
        os.kill(os.getpid(), signal.SIGKILL)
    if then == "ignore":
        raise Ignore
    if then == "store and ignore":
        self.update_state(state="SUCCESS", meta=label)
        raise Ignore
    if then == "replace":
        raise self.replace(app.signature(value))
    if then == "report, unless redelivered":
        if self.request.delivery_info["redelivered"]:
            raise KeyError(label)
        _until(folder, "report")
        self.update_state(state="PROGRESS")
        _note(folder, "reported")
        _until(folder, "end")
    if then == "send":
        return app.signature(value).delay().id
    if then == "send and fail":
        app.signature(value).delay()
        if not is_mended:
            raise KeyError(label)
    if then == "return random bytes":
        return random.Random(0).randbytes(value)
    if then == "return an object":
        return object()
    if then == "return a pair":
        return label, 1
    if then == "return an object, until mended" and not is_mended:
        return object()
    if then == "die before its result" and not is_mended:
        self.backend.mark_as_done = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    if then == "die before its report":
        self.backend.on_chord_part_return = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    if then == "fail the first time" and is_first:
        raise KeyError(label)
    if then == "return more than is stored":
        return "x" * 5000
    if then == "fail with a frozen error":
        raise FrozenError(3)
    if then == "drop the chain":
        self.request.chain = None
    return label if value is None else value


class _Step(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        """A worker cannot send a step with the label "unsendable", until that is mended."""
        is_refused = kwargs and kwargs.get("label") == "unsendable"
        if is_refused and not Path(kwargs["folder"], "mended").exists():
            raise ConnectionError("the broker is down")
        return super().apply_async(args, kwargs, **options)


step = shared_task(name="step", bind=True, base=_Step)(_step)
late_step = shared_task(name="late step", bind=True, acks_late=True)(_step)
silent_step = shared_task(name="silent step", bind=True, ignore_result=True)(_step)
quiet_step = shared_task(
    name="quiet step", bind=True, ignore_result=True, store_errors_even_if_ignored=True
)(_step)


@shared_task(name="errback")
def errback(request, exc, traceback, folder, gate=None):
    _note(folder, f"errback {type(exc).__name__}")
    _until(folder, gate)


@shared_task(name="sign_in")
def sign_in(folder, user=None, password=None, options=None):
    _until(folder, "open")
    raise PermissionError(f"{user} may not sign in with {password or options}")


def _with_session(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function("session", *args)

    return wrapper


@shared_task(name="decorated", typing=False)
@_with_session
def decorated(connection, user, password):
    raise PermissionError(user)


@shared_task(name="pops")
def pops(items, folder=None):
    if folder and Path(folder, "mended").exists():
        return items
    raise KeyError(items.pop())


@shared_task(name="sized")
def sized(value):
    return "x" * value if isinstance(value, int) else list(map(len, value))
