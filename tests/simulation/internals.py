"""All that the simulation knows of the library's insides. The other files use its public calls."""

import logging
import random
import threading
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import platformdirs
import pytest

from result_backends import BackendError
from result_backends._engine.layers import offload
from result_backends._engine.store import Fault
from result_backends._runtime import clock, threads
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._spool import spool_of
from result_backends.backend import engine_of
from result_backends.integrations.celery import config
from result_backends.stores import memory
from result_backends.stores.tiered import TieredBackend

#: A store's methods that only ask, and those besides ``write`` and ``delete`` that change it.
_READS = "read", "drafts", "heads", "scan", "list", "find", "tally", "count", "tips", "entries"
_OTHER_WRITES = "append", "purge"


class Sent(NamedTuple):
    """What the model is told of a write."""

    task_id: str
    state: str
    #: The same for every copy of this write.
    token: int
    #: The reading of its maker's clock, which tells the world who made it.
    reading: int


@contextmanager
def running_in(world, folder, on_crash):
    """Give the library the world's clock, threads and chance, and each process its own home."""

    ident = threading.get_ident()

    def is_here():
        """Return False on a real thread, such as a driver's or an earlier test's."""
        return threading.get_ident() == ident

    def is_in_a_process():
        return world.thread is not None and not world.in_store

    def start_thread(name, run):
        world.spawn(name, world.thread.process, run)

    def get(inbox, timeout=None):
        if not world.wait(inbox.__len__, timeout):
            raise Empty
        return inbox._items.popleft()

    def state_folder(*args, **kwargs):
        return folder / world.thread.process.name

    with pytest.MonkeyPatch.context() as patch, _watching_logs(on_crash):
        for owner, name, simulated, applies in [
            (clock, "now", world.now, is_here),
            (clock, "monotonic", world.monotonic, is_here),
            (random, "_urandom", world.random.randbytes, is_here),
            (threads.Workers, "submit", lambda workers, job: job(), is_here),
            (clock, "sleep", world.sleep, is_in_a_process),
            (threads, "start_thread", start_thread, is_in_a_process),
            (Inbox, "get", get, is_in_a_process),
            (platformdirs, "user_state_path", state_folder, is_in_a_process),
        ]:
            patch.setattr(owner, name, _either(applies, simulated, getattr(owner, name)))
        patch.setattr("os.fsync", lambda descriptor: None)
        no_exit_handler = SimpleNamespace(cancel=lambda: None)
        patch.setattr("multiprocessing.util.Finalize", lambda *args, **kwargs: no_exit_handler)
        patch.setattr(config, "_setups", {})
        # The memory store plays a server, for which a worker has a spool by default.
        patch.setattr(memory, "_named", {})
        patch.setattr(memory.MemoryBackend, "store_name", "simulated")
        patch.setattr(memory.MemoryBackend, "_shareable", True)
        yield


def _either(applies, simulated, real):
    return lambda *args, **kwargs: (simulated if applies() else real)(*args, **kwargs)


@contextmanager
def _watching_logs(on_crash):
    """Keep the logs quiet, but report each error that a thread or a signal has swallowed."""

    class Crashes(logging.Handler):
        def emit(self, record):
            # A signal's receiver may fail for an outage, as when a sender records PENDING.
            if record.exc_info and not isinstance(record.exc_info[1], BackendError):
                on_crash(f"{record.name} logged {record.exc_info[1]!r}")

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Exception raised outside body")
        for name, level in [
            ("result_backends", logging.ERROR),
            ("celery.utils.dispatch.signal", logging.ERROR),
            ("celery.app.trace", logging.CRITICAL + 1),
        ]:
            logger, patch = logging.getLogger(name), pytest.MonkeyPatch()
            stack.callback(patch.undo)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
            patch.setattr(logger, "handlers", [Crashes()])
            patch.setattr(logger, "propagate", False)
        yield


def _store_of(backend):
    """Return the store itself, below any layer."""
    return engine_of(backend).hooks


def connect(backend, process, world, network, model):
    """Put the network between a process and its store, and tell the model what arrives."""
    if isinstance(backend, TieredBackend):
        _route(backend.hot, process, network, (*_READS, "write", "delete", "ping"))
        backend = backend.durable
    store = _route(backend, process, network, (*_READS, "ping"))
    hooks = _store_of(backend)

    def token_of(task_id):
        return next((record.token for record in store.read([task_id])), None)

    def write(changes):
        records = [change.record for change in changes]
        sent = [Sent(r.task_id, r.state, r.token, r.updated_at) for r in records]
        apply = model.sending(sent, world.thread, partial(store.write, changes), token_of)
        return network.write(process, model.describe(sent), apply)

    def delete(task_ids):
        sent_at = world.time

        def apply():
            store.delete(task_ids)
            model.deleted(task_ids, is_late=world.time > sent_at)

        return network.write(process, "delete", apply)

    def other(name, *args):
        return network.write(process, name, partial(getattr(store, name), *args))

    hooks.write, hooks.delete = write, delete
    for name in _OTHER_WRITES:
        setattr(hooks, name, partial(other, name))


def _route(backend, process, network, names):
    """Send these methods over the network. Return a twin of the store that does not use it."""
    hooks = _store_of(backend)
    direct = type(hooks)(backend)

    def request(name, *args):
        return network.request(process, partial(getattr(direct, name), *args))

    def classify(error):
        if isinstance(error, ConnectionError):
            return Fault(True, True, not isinstance(error, ConnectionRefusedError))
        return direct.classify(error)

    hooks.classify = classify
    for name in names:
        setattr(hooks, name, partial(request, name))
    return direct


def disconnect(backend):
    """Close a process's connections, without the last delivery that ``close`` would wait for."""
    _store_of(backend.durable if isinstance(backend, TieredBackend) else backend).close()


def start_worker(backend):
    """Do what a Celery worker's process does when it starts."""
    if spool := spool_of(engine_of(backend)):
        spool.start()


def spooled_files(folder):
    return list(folder.rglob("*.entry"))


def purge_long_after(backend):
    """Purge as if a day had passed on the disk too, whose clock is the real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offload, "_UNUSED_AFTER", -60.0)
        backend.purge_expired()


def left_in_memory():
    """Return the names of all that the memory stores hold, expired or not."""
    tables = memory._named.values()
    return [key for each in tables for key in (*each.records, *each.groups, *each.logs)]
