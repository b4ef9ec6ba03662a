"""A write that outlasts a real outage: another connection locks the database for a second."""

import sqlite3
import tempfile
import threading

from result_backends import Backend, Event


def show(event: Event) -> None:
    if event.kind == "retry":
        print(f"attempt {event.attempt} failed ({event.cause}); again in {event.delay:.3f} s")


with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/results.db"
    with Backend.from_url(f"sqlite:///{path}", attempt_timeout=0.1, on_event=show) as backend:
        backend.mark_as_started("t1")

        blocker = sqlite3.connect(path, check_same_thread=False)
        blocker.execute("BEGIN EXCLUSIVE")
        threading.Timer(1.0, blocker.close).start()

        print("stored:", backend.mark_as_done("t1", 42))
        print("read back:", backend.get_task_meta("t1").result)
