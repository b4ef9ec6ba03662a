"""Putting outcomes in a spool, and waiting for them to leave it."""

from contextlib import contextmanager
from unittest.mock import patch

from result_backends import Backend
from result_backends._runs.run import Role, Run
from result_backends._spool.service import Spool
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import eventually


def down(backend, **options):
    return inject_failures(backend, times=None, **options)


def drained(backend):
    eventually(lambda: not backend.rb_engine.spool.has_entries())
    return backend


def files(directory, pattern="*.entry"):
    return sorted(directory.glob(f"*/{pattern}"))


def worker_run(backend, task_id="t", **options):
    return Run(backend.rb_engine, task_id, Role.WORKER, **options)


def no_background_replay():
    """Leave each spool that is opened in the block to the test, which calls ``deliver``."""
    return patch.object(Spool, "replay", lambda spool, replayer: None)


@contextmanager
def left_behind(url, directory, **settings):
    """Yield a backend whose writes stay in the spool, as if its process had then been killed."""
    backend = Backend.from_url(url, spool=directory, **settings)
    with down(backend):
        yield backend
        backend.close()
