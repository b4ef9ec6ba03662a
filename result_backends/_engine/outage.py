"""Sharing among a backend's calls whether the store is failing, and since when."""

from __future__ import annotations

import logging
import math
import os
from collections import deque

from result_backends._runtime import clock
from result_backends.events import Event, logger

#: Seconds between two summaries of one outage.
_SUMMARY_EVERY = 30.0
#: In that time, at most this many outages are announced. A flapping store gets summaries instead.
_MOST_ANNOUNCED = 3


class Outage:
    """Lasts from a failure to the next success. It takes no lock, so counts are rough."""

    def __init__(self) -> None:
        #: When the present outage began, or None while the store works.
        self.since: float | None = None
        #: How many have ended. A call that sleeps in backoff watches this.
        self.ended = 0
        self.ended_at = -math.inf
        self._failures = 0
        self._store = ""
        self._announced = self._gave_up = False
        self._announced_at = deque([-math.inf] * _MOST_ANNOUNCED, _MOST_ANNOUNCED)
        self._logged_at = clock.monotonic()
        self._not_logged = 0

    def failed(self, event: Event, permanent: bool = False) -> None:
        """Count a failure, and log it as loudly as it is news. A permanent one needs a person."""
        now, since = clock.monotonic(), self.since
        begins, loud = since is None, logging.ERROR if permanent else logging.WARNING
        if since is None:
            self.since, self._failures = now, 0
            self._announced = self._gave_up = False
        self._store = event.store
        self._failures += 1
        first_to_give_up = event.kind == "give_up" and not self._gave_up
        self._gave_up |= first_to_give_up
        if begins and now - self._announced_at[0] > _SUMMARY_EVERY:
            self._announced_at.append(now)
            self._note_logged(now)
            # A caller who gave up has the error, and decides how loud it should be.
            log_failure(event, loud if event.kind == "retry" or permanent else logging.INFO)
        elif now - self._logged_at > _SUMMARY_EVERY:
            summary = event.store, self._not_logged + 1, now - self._logged_at, event.cause
            self._note_logged(now)
            logger.log(
                loud,
                "%s is still failing: %d attempts in the last %.0f s. The latest: %s",
                *summary,
            )
        else:
            self._not_logged += 1
            log_failure(
                event, logging.INFO if first_to_give_up and self._announced else logging.DEBUG
            )

    def _note_logged(self, now: float) -> None:
        """Count a message before it is logged, during which other threads may fail too."""
        self._announced, self._logged_at, self._not_logged = True, now, 0

    def answered(self) -> None:
        """Note a success."""
        since, self.since = self.since, None
        if since is None:
            return
        self.ended, self.ended_at = self.ended + 1, clock.monotonic()
        level = logging.WARNING if self._failures > 1 else logging.INFO
        logger.log(
            level if self._announced else logging.DEBUG,
            "%s answers again, after %.1f s and %d failed attempts",
            *(self._store, clock.monotonic() - since, self._failures),
        )


class UntilItAnswers:
    """A flag that the store's next success clears."""

    def __init__(self, outage: Outage) -> None:
        self._outage = outage
        self._ended_when_set: int | None = None
        self._set_by = 0

    def set(self) -> None:
        self._ended_when_set, self._set_by = self._outage.ended, os.getpid()

    def clear(self) -> None:
        self._ended_when_set = None

    def was_set_here(self) -> bool:
        """Return whether this process has set it since ``clear``, whatever has succeeded since."""
        return self._ended_when_set is not None and self._set_by == os.getpid()

    def is_set(self) -> bool:
        return self._ended_when_set == self._outage.ended


def log_failure(event: Event, level: int) -> None:
    if event.kind == "retry":
        logger.log(
            level,
            "%s on %s: attempt %d failed, retrying in %.3f s: %s",
            *(event.operation, event.store, event.attempt, event.delay, event.cause),
        )
    else:
        logger.log(
            level,
            "%s on %s: gave up after attempt %d: %s",
            *(event.operation, event.store, event.attempt, event.cause),
        )
