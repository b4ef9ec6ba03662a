"""Push on SQLite. No server announces a write, but it is cheap to ask if the file has changed."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic, sleep, thread_time
from typing import Any

from result_backends.stores.sql.database import Attempt
from result_backends.stores.sql.schema import text_of
from result_backends.stores.sql.statements import Statements

#: The least seconds between two looks.
_EVERY = 0.03
#: After a look at many ids, the pause is this many times its CPU time.
_REST = 70
_MOST_AT_ONCE = 1024
_NOT_SEEN = -1


class FileWatch:
    """Names the awaited tasks whose tokens have changed."""

    poll_seconds = 0.1

    def __init__(self, attempt: Attempt, sql: Statements) -> None:
        self._attempt = attempt
        self._sql = sql
        #: Each id's token when it was last seen, or None if it had no record.
        self._tokens: dict[str, int | None] = {}
        self._version: object = None
        self._look_at = 0.0
        #: What the last look at the ids took.
        self._cpu_seconds = 0.0

    def add(self, task_ids: Sequence[str]) -> None:
        self._tokens |= dict.fromkeys(task_ids, _NOT_SEEN)
        self._version = None

    def remove(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            self._tokens.pop(task_id, None)

    def poll(self, timeout: float) -> list[str]:
        if not self._tokens or self._look_at > monotonic() + timeout:
            sleep(timeout)
            return []
        sleep(max(0.0, self._look_at - monotonic()))
        began, version, rest = thread_time(), self._version, _EVERY
        changed = self._attempt(self._look)
        if self._version is not version:  # it has read the ids
            # It goes by the quicker of two, since one may have held a collection of garbage.
            before, self._cpu_seconds = self._cpu_seconds, thread_time() - began
            rest = max(rest, _REST * min(before, self._cpu_seconds))
        self._look_at = monotonic() + rest
        return changed

    def _look(self, cursor: Any) -> list[str]:
        # Each connection has its own data_version, which tells of the commits of all the others.
        others = cursor.execute("PRAGMA data_version").fetchall()
        version = cursor.connection, others, cursor.connection.total_changes
        if version == self._version:
            return []
        keys, tokens = list(self._tokens), dict.fromkeys(self._tokens)
        for start in range(0, len(keys), _MOST_AT_ONCE):
            length, values = self._sql.keys(keys[start : start + _MOST_AT_ONCE])
            rows = self._sql.tokens(length).rows(cursor, values)
            tokens |= {text_of(key): token for key, token in rows}
        changed = [task_id for task_id, token in tokens.items() if token != self._tokens[task_id]]
        self._tokens, self._version = tokens, version
        return changed

    def close(self) -> None:
        """Do nothing, since it holds no connection between looks."""
