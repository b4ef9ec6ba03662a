"""Runs examples/job_service in processes of its own, for the tests and the benchmark."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import httpx

from result_backends.testing.contract.helpers import eventually
from tests.support import ROOT
from tests.support.servers import free_port

COMMAND = [sys.executable, "-m", "examples.job_service"]


class Service:
    """``settings`` are its environment variables. Its files and log go in ``folder``."""

    def __init__(self, folder, **settings):
        port = free_port()
        ours = ("JOBS_", "CELERY_", "RESULT_BACKEND_")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        settings = {"JOBS_PORT": port, "JOBS_DATA": folder / "job data", **settings}
        self.environment.update((name, str(value)) for name, value in settings.items())
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}/api", timeout=90, trust_env=False
        )
        self.log = folder / "service.log"
        self._processes = []

    def start(self, *role):
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [*COMMAND, *role],
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # The child of a background job starts with Ctrl-C ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self._processes.append(process)
        return process

    def kill(self, process):
        """kill -9, children included."""
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def until_health(self, status):
        """The first report of this status."""

        def report():
            with suppress(httpx.TransportError):
                response = self.http.get("/health")
                return response.json().get("status") == status and response

        return eventually(report, 90)

    def submit(self, **job):
        """The new run's id."""
        return self.http.post("/runs", json=job).raise_for_status().json()["run_id"]

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def runs(self, limit=1000):
        """Every run, newest first."""
        page = self.get("/runs", limit=limit)
        yield from page["runs"]
        while cursor := page["next_cursor"]:
            page = self.get("/runs", limit=limit, cursor=cursor)
            yield from page["runs"]

    def __enter__(self):
        return self

    def __exit__(self, error, *rest):
        self.http.close()
        running = [process for process in self._processes if process.poll() is None]
        for _ in range(2):  # the second request is one that does not wait for running steps
            for process in running:
                process.terminate()
            with suppress(subprocess.TimeoutExpired):
                for process in running:
                    process.wait(10)
        for process in running:
            self.kill(process)
        if error and self.log.exists():
            print(self.log.read_text(errors="replace")[-8000:], file=sys.stderr)
