"""The sample of data that a release stores, and what a reader sees of it.

This is also a program that a release's own Python runs, so it imports nothing from the tests:
``sample.py write|read FORMAT URL FOLDER``.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import ExitStack
from datetime import date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from celery import Celery
from celery.app.task import Context

from result_backends import Backend

VALUE = [
    *(None, 1.5, "é\udc80", b"\xff", 2**80, (1,), {2}, frozenset({3}), {4: "x"}, Decimal("1.10")),
    *(datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")), date(2026, 1, 2)),
    *(time_of_day(3, 4), timedelta(-1, 2, 3), UUID(int=7)),
]
ARRAYS = [np.arange(3, dtype="<i2"), np.array(["é"]), np.int8(1)]
FRAME = pd.DataFrame(
    {"n": [1, 2], "kind": pd.Categorical(["a", None]), "count": pd.array([1, None], "Int64")},
    index=pd.date_range("2026-01-02", periods=2, tz="Europe/Berlin", unit="s"),
)
LARGE = "ab" * 600
ODD_ID = "作业 1\x00\ud800"
ENCODINGS = {
    "json": {"serializer": "json", "compression": "zlib"},
    "pickle": {"serializer": "pickle", "compression": "bz2"},
    "lzma": {"compression": "lzma"},
}
#: Seconds that outlast the golden files.
DECADES = 50 * 365 * 86400
#: The lease of the runs that are left to lapse.
SHORT_LEASE = 0.3
#: MongoDB moves a journal's entries out of their document 16 at a time.
LONG_JOURNAL = 20

IDS = {1: ["done", "failed", ODD_ID, *ENCODINGS, "expiring", "expired", "of-a-worker"]}
IDS[2] = [
    *IDS[1],
    *("retried", "passed-by", "reused", "tagged-when-sent", "queued", "running", "{braces}"),
    *("claimed", "live-claim", "lapsed-claim", "to-take-over", "lapsed-heartbeat"),
    *("offloaded", "to-forget", "spooled-success", "spooled-failure"),
]
FIELDS = {
    1: [
        *("exists", "status", "name", "result", "traceback", "extra"),
        *("created_at", "started_at", "updated_at", "date_done", "expires_at"),
    ]
}
FIELDS[2] = [*FIELDS[1], "tags", "worker", "queue", "attempt", "error_type", "run_started_at"]
SEARCHES = {1: [{}, {"state": "FAILURE"}, {"state": "进度"}, {"name": "render"}]}
SEARCHES[2] = [
    *SEARCHES[1],
    *({"tag": tag} for tag in ("a:1", "é", "gone", "dropped")),
    *({"worker": worker} for worker in ("w1", "w2", "stale")),
    *({"queue": queue} for queue in ("é", "stale")),
    *({"error_type": name} for name in ("KeyError", "OSError", "FileNotFoundError")),
]


def settings(format_number, folder):
    """Return the settings that read all of a sample."""
    offload = {"offload": Path(folder, "objects"), "offload_over": 1000}
    return {"expires": None, "accept": ["pickle"], **(offload if format_number > 1 else {})}


def celery_app(url, **transport_options):
    app = Celery(broker="memory://", backend=f"rb+{url}", set_as_current=False)
    app.conf.update(result_expires=None, result_backend_transport_options=transport_options)
    return app


def report(app, index, value):
    """Finish one of the two members of the sample's chord."""
    callback = app.signature("callback")
    request = Context(id=f"member-{index}", group="chord", group_index=index, chord=callback)
    app.backend.on_chord_part_return(request, "SUCCESS", value)


def tags(backend, *names):
    """Return these tags, or None for a store that keeps none."""
    return list(names) if "tags" in backend.capabilities else None


def _expire(backend, task_id):
    while backend.get_task_meta(task_id).exists:
        time.sleep(0.02)


def _write_format_1(url):
    backend = Backend.from_url(url, expires=None)
    backend.mark_as_started("done", name="render")
    backend.mark_as_done("done", VALUE, extra={"user": 7})
    backend.mark_as_failure("failed", FileNotFoundError(2, "gone", "a.txt"), "the traceback")
    backend.store_result(ODD_ID, 50, "进度")
    for task_id, encoding in ENCODINGS.items():
        Backend.from_url(url, expires=None, **encoding).mark_as_done(task_id, "ab" * 500)
    backend.mark_as_done("expiring", 1, expires=DECADES)
    backend.mark_as_done("expired", 1, expires=0.05)
    _expire(backend, "expired")
    about = {"worker": "w1", "queue": "é", "attempt": 3}
    backend.mark_as_failure("of-a-worker", KeyError("page"), "the traceback", extra=about)

    app = celery_app(url)
    members = [app.AsyncResult(f"member-{index}") for index in range(2)]
    app.GroupResult("saved", members).save(backend=app.backend)
    if "groups" in backend.capabilities:
        app.backend.apply_chord(("chord", members), app.signature("callback"))
        app.backend.set_chord_size("chord", 2)
        report(app, 1, ("second", 2))


def _emit(backend, task_id, count):
    if "journal" in backend.capabilities:
        assert all(backend.emit(task_id, n) for n in range(count))


def _write_tagged_records(plain, backend):
    """Write tags and journals with ``backend``, and pass some by with ``plain``."""
    about = {"worker": "w2", "queue": "é", "attempt": 2}
    backend.mark_as_started(
        "retried", name="render", tags=tags(backend, "a:1", "é"), extra={"worker": "w1"}
    )
    backend.mark_as_retry("retried", OSError("busy"), "the first traceback")
    backend.mark_as_started("retried", extra=about)
    backend.mark_as_failure("retried", KeyError("page"), "the traceback", extra=about)

    stale = {"worker": "stale", "queue": "stale", "attempt": 9}
    backend.mark_as_started("passed-by", tags=tags(backend, "a:1"), extra=stale)
    plain.mark_as_failure("passed-by", OSError("full"), "the traceback")

    backend.mark_as_started("reused", name="old", tags=tags(backend, "gone"), extra=stale)
    _emit(backend, "reused", LONG_JOURNAL)
    plain.mark_as_started("reused", expires=0.05)
    _expire(plain, "reused")
    plain.mark_as_started("reused")

    backend.store_result(
        "tagged-when-sent", None, "PENDING", name="render", tags=tags(backend, "é")
    )
    plain.mark_as_done("tagged-when-sent", 1)

    backend.store_result("queued", None, "PENDING", name="render", tags=tags(backend, "a:1"))
    for task_id, items in ("running", LONG_JOURNAL), ("{braces}", 2):
        backend.mark_as_started(task_id, name="render", tags=tags(backend, "a:1"), extra=about)
        _emit(backend, task_id, items)

    backend.mark_as_started("to-forget", tags=tags(backend, "dropped"), extra=about)
    _emit(backend, "to-forget", LONG_JOURNAL)
    backend.mark_as_done("to-forget", LARGE)
    backend.mark_as_done("offloaded", LARGE, tags=tags(backend, "é"))
    plain.mark_as_done("arrays", ARRAYS)
    plain.mark_as_done("frame", FRAME)


def _start_runs(backend, url, never_left):
    from celery.contrib.testing.worker import start_worker
    from result_backends._services.leases import markers

    backend.store_result("claimed", None, "PENDING", tags=tags(backend, "é"), extra={"user": 7})
    backend.mark_as_started("claimed", extra={"user": 7})  # so the last run is not the first
    with backend.claim("claimed", name="render") as run:
        assert run.progress(50)
        assert run.done("out.pdf")

    markers._LONGEST = DECADES  # or the live claim would lapse after 30 days
    leases = {"live-claim": DECADES, "lapsed-claim": SHORT_LEASE, "to-take-over": SHORT_LEASE}
    for task_id, lease in leases.items():
        backend.store_result(task_id, None, "PENDING", tags=tags(backend, "a:1"))
        never_left.enter_context(backend.claim(task_id, lease=lease, name="render"))
        _emit(backend, task_id, 2)

    app, running = celery_app(url, heartbeat=SHORT_LEASE, spool=False), threading.Event()

    @app.task(name="hang")
    def hang():
        running.set()
        threading.Event().wait()

    app.conf.broker_transport_options = {"polling_interval": 0.02}
    never_left.enter_context(start_worker(app, perform_ping_check=False, hostname="celery@host"))
    hang.apply_async(task_id="lapsed-heartbeat")
    assert running.wait(60)


def _spool(backend, url, folder, never_left):
    from result_backends.testing import inject_failures

    backend.mark_as_started("spooled-success", name="render", tags=tags(backend, "é"))
    cut_off = Backend.from_url(url, expires=None, spool=Path(folder, "spool"), call_timeout=0.2)
    never_left.enter_context(inject_failures(cut_off, times=None))
    assert cut_off.mark_as_done("spooled-success", VALUE)
    about = {"worker": "w3", "queue": "q", "attempt": 4}
    assert cut_off.mark_as_failure(
        "spooled-failure",
        ValueError("bad"),
        "the traceback",
        tags=tags(backend, "late"),
        extra=about,
    )


def write(format_number, url, folder):
    """Store the sample, and die as a killed worker does: with runs open and outcomes spooled."""
    socket.gethostname = lambda: "host"
    _write_format_1(url)
    if format_number > 1:
        plain, never_left = Backend.from_url(url, expires=None), ExitStack()
        history = "journal" in plain.capabilities
        backend = Backend.from_url(url, history=history, **settings(format_number, folder))
        _write_tagged_records(plain, backend)
        _start_runs(backend, url, never_left)
        _spool(backend, url, folder, never_left)
    os._exit(0)


def journal(backend, task_id):
    return [
        f"{e.seq} {e.at.isoformat()} {e.kind} {e.state} {e.value!r} {e.worker} {e.attempt}"
        for e in backend.history(task_id)
    ]


def _text(value):
    return value.isoformat() if isinstance(value, datetime) else repr(value)


def read(format_number, backend):
    """Return all that the release of that format shows of its sample, as JSON data."""
    seen = {}
    for task_id, meta in backend.get_many(IDS[format_number]).items():
        seen[f"task {task_id}"] = {f: _text(getattr(meta, f)) for f in FIELDS[format_number]}
        if format_number > 1 and "journal" in backend.capabilities:
            seen[f"journal {task_id}"] = journal(backend, task_id)
    if "listing" in backend.capabilities:
        seen["counts"] = dict(backend.count_by_state())
        for filters in SEARCHES[format_number]:
            seen[f"search {filters}"] = [m.task_id for m in backend.list_tasks(**filters).items]
    return seen


def main(action, format_number, url, folder):
    if action == "write":
        write(int(format_number), url, folder)
    with Backend.from_url(url, **settings(int(format_number), folder)) as backend:
        print(json.dumps(read(int(format_number), backend)))


if __name__ == "__main__":
    main(*sys.argv[1:])
