"""Keeping track of one master's replicas, and so of whether an outcome waits for one."""

from __future__ import annotations

import re
from time import monotonic
from typing import Any

from redis.exceptions import NoPermissionError, RedisError, ResponseError

from result_backends.events import logger

INFO = b"INFO", b"replication"
#: Seconds of silence after which a replica counts as gone. It is longer than a cluster takes to
#: stop a master that is cut off, and shorter than ``call_timeout``, so that no call fails.
PATIENCE = 20.0
#: Seconds for which a master is trusted to have gained no replica, so that few writes ask.
_TRUST = 0.01
#: Where INFO cannot tell whether a replica would confirm, one outcome waits briefly to see.
_PROBE, _PROBE_EVERY = 0.05, 5.0
#: Seconds that the sentinels may take to name a replica that they have promoted.
_PROMOTION = 3.0
#: After this many connections have closed at INFO, it is asked only every so many seconds.
_HANG_UPS, _ASK_AGAIN = 3, 60.0
#: Redis takes the lag from two clocks, so just after each full second it can be -1.
_ONLINE = re.compile(rb"^slave\d+:.*state=online.*lag=(-?\d+)", re.MULTILINE)
_HISTORY = re.compile(rb"^master_replid:(\w+)", re.MULTILINE)
_NO_SUCH_COMMAND = re.compile("unknown|unsupported|not (allowed|available|supported)", re.I)


class NotReplicated(RedisError):
    """Too few replicas confirmed a write in time."""


def lags_in(info: bytes) -> list[int]:
    """Return the seconds since each connected replica was last heard from."""
    return list(map(int, _ONLINE.findall(info)))


def is_refusal(reply: object) -> bool:
    """Return whether this user may not run the command, or the server does not have it."""
    return isinstance(reply, NoPermissionError) or (
        isinstance(reply, ResponseError) and bool(_NO_SUCH_COMMAND.search(str(reply)))
    )


class Replication:
    """Tracks one master's replicas.

    Threads share it without a lock. A stale reply costs a wait, and the next one mends it.
    """

    def __init__(self, under_sentinel: bool) -> None:
        #: Whether outcomes wait for a replica.
        self.awaited = False
        #: Until then, and unless ``awaited``, a write need ask nothing.
        self.trusted_until = 0.0
        self.answers_info = True
        #: How many connections have closed at INFO. It is None once INFO has been answered.
        self.hang_ups: int | None = 0
        self._under_sentinel = under_sentinel
        #: The id of the master's history, which a promotion changes, and its number of replicas.
        self._history: list[bytes] = []
        self._connected = 0
        self._silent_since: float | None = None
        self._next_probe = 0.0
        self._doubted_until: float | None = None

    def learn(self, info: Any = None) -> None:
        """Take in the reply to ``INFO``, where that was asked."""
        if info is not None:
            self.hang_ups = None
        if is_refusal(info):
            self.answers_info = False
        if not isinstance(info, bytes):
            return
        history, lags, now = _HISTORY.findall(info), lags_in(info), monotonic()
        if (history, len(lags)) != (self._history, self._connected):
            has_left = history == self._history and len(lags) < self._connected
            doubted = has_left and self.awaited and self._under_sentinel
            self._doubted_until = now + _PROMOTION if doubted else None
            self.awaited, self._silent_since = bool(lags), None
            self._history, self._connected = history, len(lags)  # last: others then skip this
        if lags and min(lags) > PATIENCE:
            self._go_without(f"none has answered for {min(lags)} s")
        self.trusted_until = 0.0 if self._doubted_until else now + _TRUST

    def count_hang_up(self, at_info_alone: bool) -> bool:
        """Count a connection that closed at INFO, and return whether the write goes on without."""
        if (count := self.hang_ups) is None or (count and not at_info_alone):
            return False
        self.hang_ups = count = count + 1
        if count == _HANG_UPS:
            logger.warning(
                "Redis outcomes go on without a replica, so a failover can lose them: the server "
                "or its proxy closes the connection at INFO. Set wait_for_replicas=0 to stop asking"
            )
        if count >= _HANG_UPS:
            self.trusted_until = monotonic() + _ASK_AGAIN
        return count >= _HANG_UPS

    def _may_have_replicas(self) -> bool:
        return self._connected > 0 or not self.answers_info

    def start_probe(self) -> bool:
        """Return whether this outcome is the one to find out if a replica confirms it."""
        now = monotonic()
        if due := self._may_have_replicas() and now >= self._next_probe:
            self._next_probe = now + _PROBE_EVERY
        if not self.answers_info:
            self.trusted_until = self._next_probe
        return due

    def patience(self) -> float:
        """Return the most seconds that the next WAIT may take."""
        return PATIENCE if self.awaited else _PROBE

    def judge(self, count: int | ResponseError, started: float) -> None:
        """Take in the reply to ``WAIT``, and raise if the write must not be acknowledged yet."""
        if isinstance(count, int) and count > 0:
            self.awaited, self._silent_since = self._may_have_replicas(), None
        elif is_refusal(count):
            self._go_without(f"the server refuses to wait for one ({count})")
        elif self.awaited:
            since = self._silent_since = self._silent_since or started
            if monotonic() - since < PATIENCE:
                cause = count or "it is slow, or has stopped"
                raise NotReplicated(f"no replica has confirmed the write: {cause}")
            self._go_without(f"none has confirmed a write for {PATIENCE:g} s")

    def _go_without(self, reason: str) -> None:
        if self.awaited:
            self.awaited, self._next_probe = False, monotonic() + _PROBE_EVERY
            logger.warning(
                "Redis outcomes go on without a replica, so a failover can lose them: %s", reason
            )

    def check_still_master(self) -> None:
        """Raise for a while after a replica has left, since Sentinel may have promoted it.

        The old master would take writes for some seconds, and lose them. Each retry asks the
        sentinels anew, and the last does so when they must know.
        """
        if (until := self._doubted_until) is not None:
            if monotonic() >= until:
                self._doubted_until = None
            raise NotReplicated("a replica has left this master, and may be taking its place")
