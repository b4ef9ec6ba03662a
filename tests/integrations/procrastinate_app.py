"""Tasks for the test and for its worker process."""

import asyncio
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import procrastinate
from procrastinate.exceptions import JobAborted

from result_backends import current_task
from result_backends.integrations.procrastinate import ProcrastinateBackend

STEPS = "reserve", "charge", "ship"


def build(jobs_url, url=None, **options):
    app = procrastinate.App(
        connector=procrastinate.PsycopgConnector(conninfo=jobs_url, min_size=1),
        worker_defaults={"fetch_job_polling_interval": 0.05},
    )
    results = ProcrastinateBackend(app, url, **options)

    @app.task(name="add", queue="sums")
    def add(x, y):
        return x + y

    @app.task(name="gated")
    async def gated(gate):
        await current_task().progress_async("waiting")
        while not Path(gate).exists():
            await asyncio.sleep(0.01)
        return current_task().task_id

    @app.task(name="gated_sync", pass_context=True)
    def gated_sync(context, gate, obeys=True):
        current_task().progress("waiting")
        while not Path(gate).exists():
            if obeys and context.should_abort():
                raise JobAborted
            time.sleep(0.01)
        return current_task().task_id

    app.task(name="gated_retrying", retry=3)(gated.func)

    @app.task(name="flaky", retry=2)
    def flaky(failures, **others):
        if (attempt := current_task().attempt) <= failures:
            raise KeyError(f"attempt {attempt}")
        return attempt

    @app.task(name="unstorable")
    def unstorable():
        return object()

    @app.task(name="order")
    def order(folder, dies=False):
        """Fail, or die, once after each step for which the folder has a file."""
        folder, values = Path(folder), []

        def call(name):
            with (folder / "calls").open("a") as calls:
                print(name, file=calls)
            return name.upper()

        for name in STEPS:
            values.append(current_task().step(name, call, name))
            if (broken := folder / f"broken after {name}").exists():
                broken.unlink()
                if dies:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise ConnectionError(name)
        return values

    app.task(name="order_retrying", retry=3)(order.func)
    return SimpleNamespace(app=app, results=results, backend=results.backend, **app.tasks)


def __getattr__(name):
    """Give a worker or a command the app that its environment describes."""
    if name != "app":
        raise AttributeError(name)
    return build(os.environ["TEST_JOBS"], os.environ["TEST_STORE"]).app
