"""Keeping a project's tests off its real database, and apart from each other."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
import unittest
from collections.abc import Hashable
from functools import wraps
from multiprocessing.util import Finalize
from typing import Any

from django.db import connections

from result_backends._model import digest
from result_backends._runtime.process import PerProcess
from result_backends._spool.hooks import suspensions
from result_backends.integrations.django.aliases import Alias
from result_backends.stores.sql.backend import SQLBackend

#: What each alias was called before a test runner renamed it.
_real_names: dict[str, object] = {}


def in_tests() -> bool:
    """Return whether ``setup_test_environment`` is in force. Django has no public way to ask."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def note_real_databases() -> None:
    for name, entry in connections.settings.items():
        _real_names.setdefault(name, entry["NAME"])


def has_test_database(alias: Alias) -> bool:
    """Return whether the runner has made a test database, which it does only on demand."""
    name = alias.entry["NAME"]
    return bool(name != _real_names.get(alias.name, name))


def _new_folder() -> str:
    folder = tempfile.mkdtemp(prefix="result-backends-")
    # Unlike atexit, this also runs in a parallel run's processes, and in no child of theirs.
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=-1)
    return folder


_folder = PerProcess(_new_folder)


def temporary_file(alias: Alias) -> str:
    """Return the path of the alias's file, which is the same throughout this process."""
    return os.path.join(_folder.get(), f"{digest(alias.name)[:16]}.sqlite3")


class _Tests:
    """Knows which test is running, and for which one each store was last emptied."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.emptied_for: dict[Hashable, object] = {}
        self._begun: int | None = None

    def current(self) -> object:
        if "pytest_django" in sys.modules:
            # Without the phase at its end, so that what a fixture stores reaches its test.
            return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        if self._begun is None:
            self._count_from_now()
        return self._begun

    def _count_from_now(self) -> None:
        """Count the tests as they begin, since Django's runner sends no signal before one."""
        self._begun, run = 0, unittest.TestCase.run

        @wraps(run)
        def counted(*args: Any, **keywords: Any) -> Any:
            self._begun = (self._begun or 0) + 1
            return run(*args, **keywords)

        unittest.TestCase.run = counted  # type: ignore[method-assign]


_tests = _Tests()


def empty_once_a_test(place: Hashable, backend: SQLBackend) -> None:
    """Empty the store on a test's first use of it, so that other tests pay nothing."""
    key = place, backend.settings.namespace
    with _tests.lock:
        if _tests.emptied_for.get(key) != (test := _tests.current()):
            backend.clear_tables()
            _tests.emptied_for[key] = test


suspensions.append(in_tests)
