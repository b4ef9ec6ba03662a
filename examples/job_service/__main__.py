"""Runs one of the service's processes, or with no argument all three."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress

import uvicorn
from celery.exceptions import ImproperlyConfigured
from celery.signals import worker_ready

from . import config, heartbeat
from .api import api
from .app import JOBS_QUEUE, UPKEEP_QUEUE, app, store


def _celery(role: str, queue: str, *options: str) -> None:
    quiet = "--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=WARNING"
    name = f"{role}-{os.getpid()}@%h"
    app.start(["--quiet", "worker", f"--hostname={name}", f"--queues={queue}", *quiet, *options])


def run_api() -> None:
    uvicorn.run(api, host=config.HOST, port=config.PORT, access_log=False)


def run_worker() -> None:
    worker_ready.connect(heartbeat.start)
    _celery("worker", JOBS_QUEUE, f"--concurrency={config.CONCURRENCY}")


def run_beat() -> None:
    # With a small worker of its own, so that the sweep runs when all others are busy or dead.
    _celery("beat", UPKEEP_QUEUE, "--pool=solo", "--beat")


ROLES = {"api": run_api, "worker": run_worker, "beat": run_beat}


def run_all() -> None:
    """Until interrupted, or until one of them ends."""
    if config.EMBEDDED_BROKER:
        # Three processes that each made its tables at once would collide.
        with app.connection_for_write() as connection:
            for name in JOBS_QUEUE, UPKEEP_QUEUE:
                app.amqp.queues[name](connection.default_channel).declare()
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    # In sessions of their own, so that Ctrl-C reaches each of them once, from here.
    command = [sys.executable, "-m", __package__]
    children = {r: subprocess.Popen([*command, r], start_new_session=True) for r in ROLES}
    try:
        with suppress(KeyboardInterrupt):
            pid, _ = os.wait()
            ended = next(role for role, child in children.items() if child.pid == pid)
            sys.exit(f"the {ended} process ended, so the others are stopped")
    finally:
        _stop(list(children.values()))


def _stop(children: list[subprocess.Popen[bytes]]) -> None:
    """Running steps may finish, unless a second interrupt comes."""
    try:
        for child in children:
            child.terminate()
        for child in children:
            child.wait()
    except KeyboardInterrupt:
        for child in children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("role", nargs="?", choices=ROLES)
    role = parser.parse_args().role
    try:
        if "listing" not in store().capabilities:
            sys.exit("RESULT_BACKEND_URL: the service needs a store that can list its records")
        if config.USES_DATA:
            config.DATA.mkdir(parents=True, exist_ok=True)
    except ImproperlyConfigured as exc:
        sys.exit(f"RESULT_BACKEND_URL: {str(exc).removeprefix('result_backend: ')}")
    except OSError as exc:
        sys.exit(f"JOBS_DATA: {exc}")
    try:
        app.connection_for_write().get_transport_cls()
    except (ImportError, KeyError, ValueError):  # whose message may hold the password
        sys.exit("JOBS_BROKER_URL: Celery cannot read this URL, or lacks its driver")
    ROLES.get(role, run_all)()


if __name__ == "__main__":
    main()
