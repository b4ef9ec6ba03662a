"""The census: how many tasks of each name a store holds, and how they have lately fared.

A store that can count does so itself, and sends only its unfinished tasks and a sample of those
that have just finished. Any other is gone through once.
"""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from result_backends._engine.engine import Engine
from result_backends._model import ENDED_STATES, READY_STATES, REVOKED, STATES, Record, is_internal
from result_backends._model.search import Search, Tally
from result_backends._model.unsent import failed_unsent
from result_backends._monitoring.labels import OTHER, Labels
from result_backends._monitoring.queues import queued_among
from result_backends._runs.leases import can_have_lease
from result_backends._runtime import clock
from result_backends._search.filters import STEP, Selection, select
from result_backends._search.timings import Times, settled, times_of
from result_backends._search.walking import batched, scan, searcher_of, store_search, walk
from result_backends.errors import BackendError

#: How many names have a label, and how many states besides the standard ones.
MOST_NAMES, MOST_STATES = 200, 10
#: The times of one name come from this many tasks at most.
SAMPLE_SIZE = 500
#: Seconds in which a task counts as just finished. If censuses are further apart than that, the
#: window reaches back to the last one, so that no failure goes unseen.
WINDOW, _LONGEST_WINDOW = 300, 3600
#: Past this many names, a census does not tell new ones apart, and so takes bounded memory.
_MOST_TOLD_APART = 10_000
#: Microseconds to which the creation of the tasks that have just finished is narrowed down.
_CREATION_STEP = 600 * 10**6
#: Microseconds by which a task that is due may seem not to be, as its sender's clock is ahead.
_CLOCKS_DIFFER = 10**6
_OPERATION = "metrics"


@dataclass
class Figures:
    """Describes the tasks of one name. Times are microseconds."""

    #: By state: all of its tasks, and those that finished within the window. A step that failed
    #: without running is not among the latter.
    tasks: Counter[str] = field(default_factory=Counter)
    finished: Counter[str] = field(default_factory=Counter)
    #: How many wait for a worker, and the longest of those waits.
    queued: int = 0
    longest_wait: int = 0
    #: A sample of those that finished: each one's queue time, if that is known, and run time.
    times: list[tuple[int | None, int]] = field(default_factory=list)


class Census(NamedTuple):
    #: By the label of the name. Its states are labels too.
    names: dict[str, Figures]
    #: The seconds of the window.
    window: float
    #: The label of the name of each running task that has a lease, by task id.
    leased: dict[str, str]


class CensusTaker:
    """Takes one store's censuses, whose labels stay the same from one to the next."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._names, self._states = Labels(MOST_NAMES), Labels(MOST_STATES, STATES)
        self._last_at = -math.inf

    def take(self) -> Census:
        """Count the store's tasks. Raises ``BackendError`` if it fails or cannot list."""
        started_at = clock.monotonic()
        gap = started_at - self._last_at
        window = gap if WINDOW < gap <= _LONGEST_WINDOW else WINDOW
        count = _Count(self._engine, clock.now() - round(window * 1e6))
        if count.by_the_store():
            self._choose_labels(count)
            count.sample(name for name in count.names if self._names.of(name) != OTHER)
            count.note_unfinished(count.unfinished())
        else:
            count.note_unfinished(count.one_by_one())
            self._choose_labels(count)
        self._last_at = started_at
        leased = {task_id: self._names.of(name) for task_id, name in count.leased.items()}
        return Census(self._by_label(count), window, leased)

    def _choose_labels(self, count: _Count) -> None:
        self._names.choose({name: each.tasks.total() for name, each in count.names.items()})
        self._states.choose(count.by_state())

    def _by_label(self, count: _Count) -> dict[str, Figures]:
        labelled = defaultdict[str, Figures](Figures)
        for name, figures in count.names.items():
            total = labelled[label := self._names.of(name)]
            for state, tasks in figures.tasks.items():
                total.tasks[self._states.of(state)] += tasks
            total.finished += figures.finished
            total.queued += figures.queued
            total.longest_wait = max(total.longest_wait, figures.longest_wait)
            if label != OTHER:
                known = settled(self._engine, _OPERATION, count.samples[name])
                total.times += [(each.queued, each.ran) for each in known]
        return dict(labelled)


class _Count:
    """Gathers the figures of one census, whose window begins at ``since``."""

    def __init__(self, engine: Engine, since: int) -> None:
        self._engine, self._since = engine, since
        self.names = defaultdict[str, Figures](Figures)
        self.samples = defaultdict[str, list[Times]](list)
        #: The name of each running task that has a lease, by task id.
        self.leased: dict[str, str] = {}
        #: By name: no task that finished within the window was created before this.
        self._created_since: dict[str, int] = {}
        self._offered = Counter[str]()
        self._random = random.Random(since)

    def _kept(self, name: str | None) -> str:
        """Return the name under which a task is counted."""
        name = name or ""
        return name if name in self.names or len(self.names) < _MOST_TOLD_APART else OTHER

    def by_state(self) -> Counter[str]:
        counts = Counter[str]()
        for figures in self.names.values():
            counts.update(figures.tasks)
        return counts

    # On a store that can count.

    def by_the_store(self) -> bool:
        """Have the store count, and return whether it can."""
        search = Search(STEP, updated_since=self._since, own_failures=True)
        finished = Selection(search, READY_STATES)
        try:
            every, recent = self._tally(select({}), 0), self._tally(finished, _CREATION_STEP)
        except BackendError:  # one query may take too long, where a page at a time does not
            return False
        if every is None or recent is None:
            return False
        for (name, state, _), tasks, *_ in sorted(every, key=lambda tally: -tally.tasks):
            if not is_internal(str(state)):
                self.names[self._kept(str(name))].tasks[str(state)] += tasks
        for (name, state, start), tasks, *_ in recent:
            if state in READY_STATES:
                name, start = self._kept(str(name)), int(start)
                self.names[name].finished[str(state)] += tasks
                self._created_since[name] = min(start, self._created_since.get(name, start))
        return True

    def _tally(self, selection: Selection, step: int) -> Sequence[Tally] | None:
        if (finder := searcher_of(self._engine).finder) is None:
            return None
        search = store_search(selection)
        return self._engine.run(_OPERATION, finder.tally, search, ("name", "state"), step)

    def sample(self, names: Iterable[str]) -> None:
        """Fetch the times of some of these names' tasks that finished within the window."""
        for name in self._created_since.keys() & names:
            one_in = math.ceil(self.names[name].finished.total() / SAMPLE_SIZE)
            search = Search(
                2 * SAMPLE_SIZE,
                name=name,
                since=self._created_since[name],
                updated_since=self._since,
                sample=one_in,
                own_failures=True,
            )
            for record in walk(self._engine, _OPERATION, Selection(search)):
                self._offer_times(name, record)

    def unfinished(self) -> Iterator[Record]:
        states = self.by_state().keys() - ENDED_STATES
        return walk(self._engine, _OPERATION, Selection(Search(STEP), states))

    # On any other.

    def one_by_one(self) -> Iterator[Record]:
        """Count every task, and yield those that have not finished."""
        engine = self._engine
        scans = searcher_of(engine).scan is not None  # which is quicker than Redis's index
        for record in scan(engine, _OPERATION) if scans else walk(engine, _OPERATION, select({})):
            if is_internal(record.state):
                continue
            figures = self.names[name := self._kept(record.name)]
            figures.tasks[record.state] += 1
            if record.state not in ENDED_STATES:
                yield record
            elif record.updated_at < self._since or failed_unsent(record):
                continue
            elif record.state in READY_STATES:
                figures.finished[record.state] += 1
                self._offer_times(name, record)

    # On all.

    def _offer_times(self, name: str, record: Record) -> None:
        """Give a task that ran to its end the same chance of being in the sample as any other."""
        if not record.started_at or record.state not in READY_STATES or record.state == REVOKED:
            return
        self._offered[name] += 1
        if len(times := self.samples[name]) < SAMPLE_SIZE:
            times.append(times_of(record))
        elif (place := self._random.randrange(self._offered[name])) < SAMPLE_SIZE:
            times[place] = times_of(record)

    def note_unfinished(self, records: Iterable[Record]) -> None:
        """Take note of the tasks that wait for a worker, and of those that have a lease."""
        for batch in batched(records):
            self._note_queued(queued_among(self._engine, batch))
            for record in batch:
                if (run := record.run) and run.lease and can_have_lease(record.state, run.claimed):
                    self.leased[record.task_id] = self._kept(record.name)

    def _note_queued(self, waiting: Iterable[tuple[str | None, int]]) -> None:
        for name, since in waiting:
            if since > clock.now() + _CLOCKS_DIFFER:  # it is not due yet
                continue
            figures = self.names[self._kept(name)]
            figures.queued += 1
            figures.longest_wait = max(figures.longest_wait, clock.now() - since)
