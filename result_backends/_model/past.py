"""A record's past: marks of the writes that it no longer shows, so that none of them comes back.

It is text, newest first, so that every store can search it. A mark is a letter and hex digits:

- ``r``, a run's id and the ``seq`` of its last write;
- ``s``, a series and its last attempt;
- ``t``, the token of a write, or of a ``forget``;
- ``x``, the time of a delete by the store's clock. It refuses nothing.
"""

from __future__ import annotations

import re

from result_backends._model.record import Record, RunInfo

#: The most characters of a past, which holds five runs or deletes. A cut mark does not count.
LONGEST_PAST = 512


def token_mark(token: int) -> str:
    """Return the mark that refuses every copy of the write with this token."""
    return f"t{token:016x}"


def delete_mark(moment: int) -> str:
    """Return the mark that says when the task was deleted."""
    return f"x{moment:016x}"


def run_marks(run: RunInfo | None) -> str:
    """Return the marks that refuse this write of a run, and all that came before it."""
    return f"r{run.id:016x}{run.seq:016x}s{run.series:016x}{run.attempt:08x}" if run else ""


def joined(*pasts: str | None) -> str | None:
    """Return these marks, which are given newest first, as one past."""
    return "".join(filter(None, pasts))[:LONGEST_PAST] or None


def displaced(new: RunInfo | None, stored: RunInfo | None) -> str:
    """Return the marks of a stored run, unless the run that takes its place refuses as much."""
    if not (new and stored) or new.id == stored.id:
        return ""
    return "" if new.series == stored.series and new.attempt > stored.attempt else run_marks(stored)


def with_own_mark(write: Record) -> Record:
    """Return a write that is sent again, so that once it lands no earlier copy of it can.

    A run's write needs no mark, since its place in the run refuses its copies.
    """
    return write if write.run else write._replace(past=token_mark(write.token))


def last_seq(run_id: int, past: str | None) -> int:
    """Return the ``seq`` of a run's last write, or -1 if the past does not show it."""
    return _number_after(f"r{run_id:016x}", 16, past)


def last_attempt(series: int, past: str | None) -> int:
    """Return the last attempt of a series, or -1 if the past does not show it."""
    return _number_after(f"s{series:016x}", 8, past)


def last_delete_time(past: str | None) -> int:
    """Return when the task was last deleted, or -1 if the past does not show it."""
    return _number_after("x", 16, past)


def _number_after(key: str, length: int, past: str | None) -> int:
    found = re.match(f"[0-9a-f]{{{length}}}", (past or "").partition(key)[2])
    return int(found[0], 16) if found else -1


def is_in_past(write: Record, past: str | None) -> bool:
    """Return whether a past shows this write, or a later one of its run or its series."""
    if not past:
        return False
    run = write.run
    if run and (run.seq <= last_seq(run.id, past) or run.attempt < last_attempt(run.series, past)):
        return True
    return token_mark(write.token) in past
