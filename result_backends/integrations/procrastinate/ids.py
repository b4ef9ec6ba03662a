"""Giving each job a task id that no job of another database has."""

from __future__ import annotations

import math
import secrets
from operator import index
from typing import Any

from procrastinate.exceptions import ProcrastinateException
from procrastinate.testing import InMemoryConnector

from result_backends._model import digest
from result_backends._runs.callers import AWAITED, Caller
from result_backends._runtime import clock

#: Names the sequence of job ids. A replica gives the same answer, and a restarted sequence another.
_SEQUENCE = """
SELECT concat_ws(' ', system_identifier, d.oid,
    pg_relation_filenode(pg_get_serial_sequence('procrastinate_jobs', 'id'))) AS name
FROM pg_control_system(), pg_database d WHERE datname = current_database()
"""
#: Seconds for which an answer holds, as a database can be recreated under a running process.
_HOLDS_FOR = 1.0


class TaskIds:
    """Makes task ids such as ``42-9f3c01ab``: the job's id, and then a name for its database."""

    def __init__(self, database: str | None) -> None:
        self._given = database
        #: What was last asked, its answer, and when it gave that.
        self._known: tuple[object, str, float] = None, "", -math.inf

    async def of(
        self, job_id: int, connector: Any, caller: Caller, fresh: bool = False, on: Any = None
    ) -> str:
        """Return a job's task id. ``on`` is a connection to use in place of the app's pool."""
        if not hasattr(job_id, "__index__"):
            raise TypeError(f"a job's id is the int that defer returns, not {job_id!r}")
        return f"{index(job_id)}-{self._given or await self._name(connector, caller, fresh, on)}"

    async def _name(self, connector: Any, caller: Caller, fresh: bool, on: Any) -> str:
        source, name, asked_at = self._known
        if isinstance(connector, InMemoryConnector):  # whose reset() replaces its jobs
            if source is not connector.jobs:
                self._known = connector.jobs, secrets.token_hex(4), math.inf
        elif fresh or source is not connector or clock.monotonic() > asked_at + _HOLDS_FOR:
            try:
                name = digest((await _ask(connector, caller, on))["name"])[:8]
            except ProcrastinateException:  # the app has been closed, or its database is down
                if source is not connector:
                    raise
            self._known = connector, name, clock.monotonic()
        return self._known[1]


async def _ask(connector: Any, caller: Caller, on: Any) -> Any:
    if caller is AWAITED:
        if on is None:
            return await connector.execute_query_one_async(_SEQUENCE)
        return await connector.execute_query_one_async_with_connection(on, _SEQUENCE)
    if on is None:
        return connector.get_sync_connector().execute_query_one(_SEQUENCE)
    return connector.get_sync_connector().execute_query_one_with_connection(on, _SEQUENCE)
