"""The tasks of the Celery tests. A worker loads ``app``, configured through the environment."""

import json
import os
import signal
import time
import uuid
from pathlib import Path

from celery import Celery, Task, chord, group, shared_task
from celery.contrib.abortable import AbortableTask
from celery.exceptions import Ignore, Reject

from result_backends import current_task
from result_backends._groups import groups
from tests.support import functions


def make_app(**config):
    app = Celery("tests", set_as_current=False)
    app.conf.update(broker_url="memory://", worker_hijack_root_logger=False)
    app.conf.update(config)
    return app


app = make_app(**json.loads(os.environ.get("TEST_CELERY_CONFIG", "{}")))
if app.conf.result_backend:
    app.set_default()  # Flower looks for it there


@shared_task(name="add")
def add(a, b):
    return a + b


@shared_task(name="echo")
def echo(value):
    return value


@shared_task(name="fail")
def fail(*args):
    raise KeyError("boom")


class Quota(Exception):
    def __init__(self, user, limit):
        super().__init__(f"{user} is over {limit}")
        self.limit = limit


@shared_task(name="over_quota")
def over_quota():
    raise Quota("ann", 3)


@shared_task(name="unstorable")
def unstorable(size=None):
    return "x" * size if size else object()


@shared_task(name="once", bind=True)
def once(self, value, tally):
    """Leaves one record for each run, named by ``tally``."""
    self.backend.store.mark_as_done(str(uuid.uuid4()), value, name=tally)
    return value


@shared_task(name="tallied", bind=True)
def tallied(self, value, folder, gate=None):
    self.update_state(state="PROGRESS", meta={"done": 0})
    return functions.tallied(value, folder, self.request.id, gate)


@shared_task(name="gives_up", bind=True)
def gives_up(self, meta):
    self.update_state(state="FAILURE", meta=meta)
    raise Ignore


@shared_task(name="login", bind=True)
def login(self, password=None, retry=False):
    if retry and not self.request.retries:
        raise self.retry(countdown=0)


@shared_task(name="note_error")
def note_error(request, exc, traceback, key):
    app.backend.store.mark_as_done(key, f"{type(exc).__name__}: {exc}")


@shared_task(name="gated", bind=True)
def gated(self, gate, value=None):
    """Reports progress, then runs until the record ``gate`` is ready."""
    self.update_state(state="PROGRESS", meta={"done": 1})
    self.backend.store.wait(gate, 60)
    return value


@shared_task(name="spawn")
def spawn():
    return add.delay(1, 2).id


@shared_task(name="replaced", bind=True)
def replaced(self, kind):
    parts = add.s(1, 1).set(countdown=0.2), add.s(2, 2)  # the first finishes last
    return self.replace(
        {"task": parts[0], "group": group(parts), "chord": chord(parts, echo.s())}[kind]
    )


@shared_task(name="extend", bind=True)
def extend(self):
    self.add_to_chord(echo.s("added"))
    return "adder"


@shared_task(name="flaky", bind=True)
def flaky(self):
    if not self.request.retries:
        raise self.retry(exc=OSError("later"), countdown=0)
    return self.request.retries


@shared_task(name="overrun", soft_time_limit=0.3)
def overrun():
    time.sleep(30)


def _die_holding_the_claim(self, key):
    """On its first delivery, its process is killed just after it has claimed the chord."""
    if self.backend.store.mark_as_done(key):
        groups.LEASE = 1.0
        groups.GroupClaim.payloads = lambda claim: os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


die = shared_task(name="die", bind=True)(_die_holding_the_claim)
die_and_come_again = shared_task(
    name="die_and_come_again", bind=True, acks_late=True, reject_on_worker_lost=True
)(_die_holding_the_claim)


@shared_task(name="until_cancelled")
def until_cancelled(folder):
    return functions.until_cancelled(folder)


@shared_task(name="killed_at", bind=True)
def killed_at(self, gate):
    self.update_state(state="PROGRESS", meta={"done": 0})
    functions.killed_at(gate)


@shared_task(name="abortable", bind=True, base=AbortableTask, track_started=True)
def abortable(self):
    return self.is_aborted()


@shared_task(name="chatty", bind=True)
def chatty(self, count):
    for n in range(count):
        self.update_state(state="PROGRESS", meta=n)
    return "done"


@shared_task(name="progressing")
def progressing(count):
    return all(map(current_task().progress, range(count)))


@shared_task(name="fails_until", bind=True)
def fails_until(self, folder, *args, **kwargs):
    """Leaves a file for each run, and fails until the folder holds one named ``mended``."""
    Path(folder, f"{self.request.id} {uuid.uuid4()}").touch()
    if not Path(folder, "mended").exists():
        raise KeyError("broken")
    request = self.request
    return [args, kwargs, request.delivery_info["routing_key"], request.timelimit, request.headers]


class Counted(Task):
    """Adds a line to the file ``ended`` once a run has made its last write."""

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        with Path(args[0], "ended").open("a") as ended:
            ended.write(f"{task_id}\n")

    on_failure = on_retry


def _raise_if_sent_again(folder):
    if Path(folder, "again").exists():
        raise KeyError("again")


@shared_task(name="retries_then_fails", bind=True, base=Counted)
def retries_then_fails(self, folder, countdown=0, gate=None):
    functions.tallied(None, folder, self.request.id, gate)
    _raise_if_sent_again(folder)
    raise self.retry(exc=KeyError("last"), countdown=countdown, max_retries=1)


@shared_task(name="autoretried", autoretry_for=[KeyError], max_retries=1, default_retry_delay=0)
def autoretried():
    raise KeyError("last")


@shared_task(name="replaced_by_failure", bind=True)
def replaced_by_failure(self):
    return self.replace(fail.s())


@shared_task(name="reports_then_fails", bind=True)
def reports_then_fails(self, how):
    if how == "update_state":
        self.update_state(state="HALFWAY")
    elif how == "store_result":
        self.backend.store_result(self.request.id, None, "HALFWAY")
    else:
        current_task().progress("HALFWAY")
    raise KeyError("last")


@shared_task(name="comes_back", bind=True, acks_late=True)
def comes_back(self, folder):
    """Its second attempt goes back to the broker once its third has failed."""
    _raise_if_sent_again(folder)
    if self.request.retries != 1:
        raise self.retry(exc=KeyError("last"), countdown=0, max_retries=2)
    self.retry(countdown=0, throw=False)
    self.backend.store.wait(self.request.id, 60)
    Path(folder, "again").touch()
    raise Reject(requeue=True)


@shared_task(name="stalls")
def stalls():
    time.sleep(60)


@shared_task(name="lost")
def lost():
    functions.die()


@shared_task(name="lost_once", bind=True, retry_on_worker_lost=True, default_retry_delay=0)
def lost_once(self):
    if not self.request.retries:
        functions.die()
    raise KeyError("last")


@shared_task(name="own_headers", bind=True)
def own_headers(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return self.request.headers


def without_passwords(name, value):
    return {**value, "password": "***"} if name == "extra.kwargs" and "password" in value else value
