"""Real Celery workers."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from result_backends.testing.contract.helpers import eventually
from tests.support import ROOT
from tests.support.celery_tasks import make_app


def broker_config(redis):
    """Settings for a broker of one's own on a Redis server that others share."""
    prefix = {"global_keyprefix": f"{uuid.uuid4().hex}:"}
    return {"broker_url": redis.url(), "broker_transport_options": prefix}


def celery_command(config, *arguments, module="tests.support.celery_tasks"):
    """Keywords for subprocess that run the celery program with this configuration."""
    return {
        "args": [sys.executable, "-m", "celery", "-A", module, *arguments],
        "cwd": ROOT,
        "env": os.environ | {"TEST_CELERY_CONFIG": json.dumps(config), "C_FORCE_ROOT": "1"},
    }


@contextmanager
def worker(config, pool="prefork", concurrency=2, module="tests.support.celery_tasks"):
    """Runs a worker, and yields a client's app. It has the worker's ``worker_log`` and ``pid``."""
    quiet = "--without-gossip", "--without-mingle", "--without-heartbeat"
    arguments = "worker", "-P", pool, "-c", str(concurrency), "-l", "warning", *quiet
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            **celery_command(config, *arguments, module=module),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        app = make_app(**config)
        app.worker_log, app.pid = Path(log.name), process.pid
        try:
            probe = app.signature("echo", args=[1]).delay()
            eventually(lambda: process.poll() is not None or probe.ready(), patience=90)
            assert process.poll() is None, app.worker_log.read_text()
            yield app
        except BaseException:
            print(app.worker_log.read_text())
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            app.close()
            if store := getattr(app.backend, "store", None):
                store.close()
