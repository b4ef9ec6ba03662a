"""All that the simulation knows of the library's insides. The other files use its public calls."""

import logging
import random
import threading
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from types import SimpleNamespace
from typing import NamedTuple

import platformdirs
import pytest
from celery.exceptions import ChordError

from result_backends import Backend, BackendError
from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends._engine.changes import TOMBSTONE_LIFETIME
from result_backends._engine.hook_store import HookStore
from result_backends._engine.layers import offload
from result_backends._engine.layers.layer import Layer
from result_backends._engine.layers.tiers import Tiers
from result_backends._engine.store import Fault, Skew
from result_backends._journal import steps
from result_backends._model import DELETED, READY_STATES, internal_id
from result_backends._runs import claiming, once
from result_backends._runtime import clock, threads
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._spool import replay
from result_backends._waiting import polling, waiting, watcher
from result_backends.integrations.celery import config
from result_backends.integrations.celery.rerunning import CeleryBroker
from result_backends.integrations.celery.translation import celery_meta
from result_backends.stores import memory

HOT_URL = "memory://hot"
#: Seconds for which a forget refuses late writes.
FORGET_HOLDS_FOR = TOMBSTONE_LIFETIME
#: The lifetime of a record that expires before the reply to its write arrives.
AT_ONCE = 0.001
#: More steps and notes than any record of the simulation has.
_MOST_STEPS = 1000
#: The modules that time a wait by the standard library's clock.
_WAITING = once, polling, waiting, watcher


class Sent(NamedTuple):
    """What the model is told of a write."""

    task_id: str
    state: str
    #: The same for every copy of this write.
    token: int
    #: The reading of its maker's clock, which tells the world who made it.
    reading: int
    deletes: bool
    #: Whether it is meant to change only the lease or the lifetime of the record that is there.
    is_upkeep: bool
    is_provisional: bool


def _sent(change):
    record = change.record
    is_upkeep = change.verbatim and not change.deletes and record.state not in READY_STATES
    fields = record.task_id, record.state, record.token, record.updated_at
    return Sent(*fields, change.deletes, is_upkeep, record.provisional and not change.verbatim)


@contextmanager
def running_in(world, network, model, folder, on_crash):
    """Give the library the world's clock, threads and chance, and put the network under it."""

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

    def remote_store(backend, from_url):
        return _Remote(HookStore(backend, from_url), world, network, model)

    def why_too_late(change, head, evidence, judge=replay.why_too_late):
        if reason := judge(change, head, evidence):
            model.dropped(_sent(change))
        return reason

    def copy_written(tiers, *args, copy=Tiers._copy_written):
        """Fill the hot tier. No call fails with this, so it tells its process of no outage."""
        process = world.thread.process
        turned_away_at = process.turned_away_at
        has_copied = copy(tiers, *args)
        process.turned_away_at = turned_away_at
        return has_copied

    with pytest.MonkeyPatch.context() as patch, _watching_logs(on_crash):
        for owner, name, simulated, applies in [
            (clock, "now", world.now, is_here),
            (clock, "monotonic", world.monotonic, is_here),
            *((each, "monotonic", world.monotonic, is_in_a_process) for each in _WAITING),
            (random, "_urandom", world.random.randbytes, is_here),
            (threads.Workers, "submit", lambda workers, job: job(), is_here),
            (clock, "sleep", world.sleep, is_in_a_process),
            (threads, "start_thread", start_thread, is_in_a_process),
            (Tiers, "_copy_written", copy_written, is_in_a_process),
            (Inbox, "get", get, is_in_a_process),
            (platformdirs, "user_state_path", state_folder, is_in_a_process),
        ]:
            patch.setattr(owner, name, _either(applies, simulated, getattr(owner, name)))
        patch.setattr(
            "result_backends.backend.HookStore", _either(is_in_a_process, remote_store, HookStore)
        )
        patch.setattr(
            replay, "why_too_late", _either(is_in_a_process, why_too_late, replay.why_too_late)
        )
        patch.setattr("result_backends._model.record._tokens", random.Random(0))
        # Short pauses would spend most of a search on polling. These are exact as floats, since
        # a read that is rounded to the present moment would repeat for ever while time stands.
        patch.setattr(watcher, "_FASTEST", 0.25)
        patch.setattr(watcher, "_SLOWEST", 0.5)
        patch.setattr("os.fsync", lambda descriptor: None)
        no_exit_handler = SimpleNamespace(cancel=lambda: None)
        patch.setattr("multiprocessing.util.Finalize", lambda *args, **kwargs: no_exit_handler)
        patch.setattr(config, "_setups", {})
        # The memory store plays a server, for which a worker has a spool by default.
        patch.setattr(memory, "_named", {})
        patch.setattr(memory.MemoryBackend, "store_name", "simulated")
        patch.setattr(memory.MemoryBackend, "_shareable", True)
        yield


@contextmanager
def hearing_of_claims(on_claim):
    """Call ``on_claim`` before each claim that ``once`` tries, as one call may make several."""

    def claim_over(*args, claim=claiming.claim_over):
        on_claim()
        return claim(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(claiming, "claim_over", claim_over)
        yield


def _either(applies, simulated, real):
    return lambda *args, **kwargs: (simulated if applies() else real)(*args, **kwargs)


@contextmanager
def _watching_logs(on_crash):
    """Keep the logs quiet, but report each error that a thread or a signal has swallowed."""

    class Crashes(logging.Handler):
        def emit(self, record):
            # A signal's receiver may fail for an outage, as when a sender records PENDING.
            if record.exc_info and not isinstance(record.exc_info[1], BackendError | ChordError):
                on_crash(f"{record.name} logged {record.exc_info[1]!r}")

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Exception raised outside body")
        for name, level in [
            ("result_backends", logging.ERROR),
            ("celery.utils.dispatch.signal", logging.ERROR),
            ("celery.app.trace", logging.CRITICAL + 1),
            ("celery.worker.request", logging.CRITICAL + 1),
        ]:
            logger, patch = logging.getLogger(name), pytest.MonkeyPatch()
            stack.callback(patch.undo)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
            patch.setattr(logger, "handlers", [Crashes()])
            patch.setattr(logger, "propagate", False)
        yield


class _Remote(Layer):
    """Puts the network between a process and its store, and tells the model what arrives."""

    #: A real store's notices would come in real time, so waiters poll.
    push = None

    def __init__(self, inner, world, network, model):
        super().__init__(inner)
        self._world, self._network, self._model = world, network, model
        self._process = world.thread.process

    @cached_property
    def _is_hot(self):
        return self.inner.uri().startswith(HOT_URL)

    def _ask(self, method, *args):
        return self._network.request(self._process, partial(method, *args), self._is_hot)

    def _change(self, label, method, *args):
        return self._network.write(self._process, label, partial(method, *args))

    def read(self, task_ids, fresh=False):
        return self._ask(list, _lazily(self.inner.read, task_ids))

    def heads(self, task_ids, fresh=False):
        return self._ask(list, _lazily(self.inner.heads, task_ids))

    def tombstones(self, task_ids):
        return self._ask(self.inner.tombstones, task_ids)

    def skew(self, task_id, may_ask=True):
        """Compare with the world's true time, which every store's clock is taken to show."""
        return self._ask(Skew, -round(self._process.skew * 1e6), 0)

    def ping(self):
        self._ask(self.inner.ping)

    def write(self, changes):
        if self._is_hot:
            return self._ask(self.inner.write, changes)

        def apply():
            accepted = self.inner.write(changes)
            if any(change.ttl == AT_ONCE for change in changes):
                self._world.time += 2 * AT_ONCE
            return accepted

        def content_of(task_id):
            live = (each for each in self.inner.read([task_id]) if each.state != DELETED)
            return next(((each.state, each.payload) for each in live), None)

        batch = list(map(_sent, changes))
        land = self._model.sending(batch, self._world.thread, apply, content_of)
        return self._change(self._model.describe(batch), land)

    def delete(self, task_ids, call):
        if self._is_hot:
            return self._ask(self.inner.delete, task_ids, call)

        def apply():
            self.inner.delete(task_ids, call)
            self._model.deleted(task_ids)

        return self._change("delete", apply)

    def classify(self, error):
        if isinstance(error, ConnectionError):
            return Fault(True, True, not isinstance(error, ConnectionRefusedError))
        return self.inner.classify(error)

    def reset(self, error):
        """Keep the real connections, which no simulated fault has broken."""

    @cached_property
    def search(self):
        search = self.inner.search
        scan, listing, count = (each and partial(self._ask, each) for each in search[:3])
        finder = search.finder and _Routed(search.finder, self._ask)
        return type(search)(scan, listing, count, finder, partial(self._ask, search.workflow))

    @cached_property
    def journal(self):
        journal = _Routed(self.inner.journal, self._ask)
        journal.append = partial(self._change, "append", self.inner.journal.append)
        journal.add_step = self._add_step
        journal.remove_steps = partial(self._change, "removal", self.inner.journal.remove_steps)
        return journal

    def _add_step(self, record, new):
        journal, key, data = self.inner.journal, new.key, new.data
        add = partial(journal.add_step, record, new)
        if not isinstance(step := steps.unpack(record.task_id, data), steps.StoredStep):
            return self._change(f"note on the steps of {record.task_id}", add)
        replies = []

        def apply():
            was_there = key in journal.steps(record, None, _MOST_STEPS)[0]
            replies.append(add())
            return replies[-1] == data and not was_there

        land = self._model.sending_step(record.task_id, self._world.thread, apply)
        self._change(f"step {step.name} for {record.task_id}", land)
        return replies[-1]

    @cached_property
    def groups(self):
        groups = self.inner.groups
        return groups and type(groups)(*(partial(self._ask, each) for each in groups))

    @cached_property
    def expiry(self):
        expiry = self.inner.expiry
        return expiry and expiry._replace(purge=partial(self._change, "purge", expiry.purge))


def _lazily(read, task_ids):
    yield from read(task_ids)


class _Routed:
    """Makes each call of an object's methods through ``route``."""

    def __init__(self, target, route):
        self._target, self._route = target, route

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return partial(self._route, value) if callable(value) else value


def disconnect(backend):
    """Close a process's connections, without the last delivery that ``close`` would wait for."""
    getattr(backend, "durable", backend).rb_engine.store.close()


def start_worker(backend):
    """Do what a Celery worker's process does when it starts."""
    if spool := backend.rb_engine.spool:
        spool.start()


class _Broker(CeleryBroker):
    """Sends tasks through the app's own producer."""

    def connect(self, dry_run):
        self.obstacles = {}
        return nullcontext(self)


def look_at(backend, task_id):
    """Return what a page or a command remembers of a task that it has shown."""
    return targets.named(backend.rb_engine, [task_id])[0]


def as_celery_sees(backend, task_id):
    return celery_meta(backend.get_task_meta(task_id))["status"]


def carry_out(backend, app, action, target):
    """Retry, cancel or forget a task, as the dashboard and the command line do."""
    return list(Operator(backend.rb_engine, app and _Broker(app)).act(action, [target]))


def on_another_machine(url, **settings):
    """Open a memory store that has the address of another, and none of its records."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_named", {})
        return Backend.from_url(url, **settings)


def spooled_files(folder):
    return list(folder.rglob("*.entry"))


def purge_long_after(backend):
    """Purge as if a day had passed on the disk too, whose clock is the real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offload, "_UNUSED_AFTER", -60.0)
        backend.purge_expired()


def is_in_memory(task_id):
    """Return whether the memory store behind any hot tier has a record that has not expired."""
    return any(each.live(task_id) for key, each in memory._named.items() if "hot" not in str(key))


def has_steps_in_memory(task_id):
    """Return whether a memory store holds any step under this id, whatever its record is."""
    return any(task_id in each.logs and each.logs[task_id].steps for each in memory._named.values())


def left_in_memory():
    """Return the names of all that the memory stores hold, expired or not, but for identities."""
    tables = memory._named.values()
    names = [key for each in tables for key in (*each.records, *each.groups, *each.logs)]
    return [name for name in names if name != internal_id("identity", "")]
