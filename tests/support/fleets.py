"""A client and its real workers, each with a disk of its own, which a test may stop or kill."""

import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress

import kombu
import pytest

from result_backends.testing.contract.helpers import eventually
from tests.support.celery_tasks import make_app
from tests.support.celery_workers import broker_config, celery_command

MODULE = "tests.support.default_tasks"
BROKERS = ["redis", pytest.param("rabbitmq", marks=pytest.mark.slow)]
PATIENCE = 60
_WITH_ANOTHER_CLOCK = """
import runpy, time
real = time.time_ns
time.time_ns = lambda: real() + {} * 10**9
time.time = lambda: time.time_ns() / 1e9
runpy.run_module("celery", run_name="__main__")
"""


class Worker:
    def __init__(self, fleet, pool, concurrency, name, ahead, queue, environment):
        self.name = name or f"{uuid.uuid4().hex[:8]}@tests"
        self.disk = fleet.folder / f"disk-{uuid.uuid4().hex[:8]}"
        self._log = self.disk.with_suffix(".log")
        quiet = "--without-gossip", "--without-mingle", "--without-heartbeat"
        arguments = "worker", "-P", pool, "-c", str(concurrency), "-n", self.name, "-l", "info"
        arguments += ("-Q", queue) if queue else ()
        command = celery_command(fleet.config, *arguments, *quiet, module=MODULE)
        if ahead:
            command["args"][1:3] = "-c", _WITH_ANOTHER_CLOCK.format(ahead)
        command["env"] |= {"XDG_STATE_HOME": str(self.disk), **environment}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                **command, stdout=log, stderr=log, start_new_session=True
            )

    def log(self):
        return self._log.read_text()

    def ready(self):
        eventually(lambda: self.process.poll() is not None or " ready." in self.log(), 180)
        assert self.process.poll() is None, self.log()
        return self

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        """Kill all its processes, and delete its disk."""
        self.signal(signal.SIGKILL)
        self.process.wait()
        shutil.rmtree(self.disk, ignore_errors=True)

    def stop_as_kubernetes_does(self, grace=30):
        """Return whether it has ended by itself."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        has_ended = self.process.poll() is not None
        self.kill()
        return has_ended

    @contextmanager
    def paused(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def spooled(self):
        return len(list(self.disk.rglob("*.entry")))


class Fleet(ExitStack):
    """``lease`` shortens the workers' usual lease, and changes nothing else."""

    def __init__(self, folder, url, broker, lease=None, options=None, **settings):
        super().__init__()
        self.folder, self.url = folder, url
        self._environment = {"TEST_USUAL_LEASE": str(lease)} if lease else {}
        own_queue = {"broker_url": broker.url(), "task_default_queue": uuid.uuid4().hex}
        own_queue["control_exchange"] = own_queue["task_default_queue"]
        self.config = {
            **(broker_config(broker) if broker.name == "redis" else own_queue),
            "result_backend": f"rb+{url}",
            **({"result_backend_transport_options": options} if options else {}),
            **settings,
        }
        self.app = make_app(**self.config)
        self.app.set_current()
        self.store = self.app.backend.store
        self.callback(kombu.pools.reset)
        self.callback(self.store.close)
        self.callback(self.app.close)

    def start(self, pool="prefork", concurrency=2, name=None, ahead=0, queue=None, **environment):
        """Start a worker, without waiting for it. Its clock is ``ahead`` by so many seconds."""
        environment = self._environment | environment
        worker = Worker(self, pool, concurrency, name, ahead, queue, environment)
        self.callback(lambda: print(worker.log()))
        self.callback(worker.kill)
        return worker

    def worker(self, *arguments, **keywords):
        return self.start(*arguments, **keywords).ready()

    def step(self, label, *value, task="step", **keywords):
        self.app.set_current()
        keywords |= {"folder": str(self.folder), "label": label}
        return self.app.signature(task, args=value, kwargs=keywords)

    def errback(self, **keywords):
        return self.app.signature("errback", args=[str(self.folder)], kwargs=keywords)

    def open(self, gate):
        (self.folder / gate).touch()

    def notes(self):
        """Return the label of each run of a step, and the error of each errback, in order."""
        path = self.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def kill_child_of(self, label):
        eventually(lambda: label in self.notes(), PATIENCE)
        os.kill(int((self.folder / f"{label}.pid").read_text()), signal.SIGKILL)

    def redeliver(self):
        """Do now what a Redis broker does for a dead worker after an hour. RabbitMQ has done it."""
        if self.config["broker_url"].startswith("redis"):
            with self.app.connection_for_write() as connection:
                channel = connection.default_channel
                for tag in channel.client.zrange(channel.unacked_index_key, 0, -1):
                    channel.qos.restore_by_tag(tag)

    def meta(self, result):
        return self.store.get_task_meta(result.id)

    def until(self, result, state, patience=PATIENCE):
        """Wait until the task's record is in that state, and return it."""
        eventually(lambda: (m := self.meta(result)).exists and m.status == state, patience)
        return self.meta(result)

    def command(self, *arguments, program="plain"):
        """Run a command on this store: as ``plain``, ``plain -A`` or ``celery``."""
        call = celery_command(self.config, "result-backend", *arguments, module=MODULE)
        if program != "celery":
            store = ["-A", MODULE] if program == "plain -A" else ["--url", self.url]
            call["args"] = [sys.executable, "-m", "result_backends", *store, *arguments]
        return subprocess.run(**call, capture_output=True, text=True, timeout=PATIENCE)


@pytest.fixture
def fleet_of(tmp_path, shared_server):
    """``fleet_of(url, broker, …)``: a ``Fleet``. The broker is a server, or a shared one's name."""
    with ExitStack() as stack:

        def make(url, broker="redis", **keywords):
            server = shared_server(broker) if isinstance(broker, str) else broker
            return stack.enter_context(Fleet(tmp_path, url, server, **keywords))

        yield make
