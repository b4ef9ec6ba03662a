"""Virtual time, and the processes and threads that live in it.

A thread is a greenlet. It runs until it waits, and time passes only when a move says so. The same
moves therefore always give the same run.
"""

import math
import random
from dataclasses import dataclass

from greenlet import getcurrent, greenlet

#: The world's start, in microseconds since 1970.
_START = 1_700_000_000 * 10**6
#: Seconds that reading the time of day takes, so that no two things happen at once.
_TICK = 1e-5


@dataclass(eq=False)
class Process:
    name: str
    #: Seconds by which its machine's clock is ahead.
    skew: float = 0.0
    paused: bool = False
    killed: bool = False
    #: Until when a pause or the network has hindered it.
    hindered_until: float = -math.inf
    #: When it last found the store down.
    turned_away_at: float = -math.inf


class Thread(greenlet):
    """``act`` is what an actor is doing on this thread. The library's own threads have none."""

    def __init__(self, name, process, act, target):
        super().__init__(target)
        self.name, self.process, self.act = name, process, act
        self.wakes_at = -math.inf
        self.condition = bool

    def due_at(self):
        return -math.inf if self.condition() else self.wakes_at


class World:
    def __init__(self, on_crash):
        self.time = 0.0
        self.random = random.Random(0)
        #: For each reading of a clock, which is unique: the act that took it, and the true time.
        self.readings = {}
        #: True during a call to the store, whose own threads and waits are real ones.
        self.in_store = False
        self._threads = []
        self._on_crash = on_crash
        self._ended = False

    # These are for the code that runs on a thread.

    @property
    def thread(self):
        """The running thread, or None for the simulation's own code."""
        thread = getcurrent()
        return thread if isinstance(thread, Thread) else None

    def monotonic(self):
        return self.time

    def now(self):
        """Read the running process's clock."""
        self.time += _TICK
        thread = self.thread
        reading = _START + round((self.time + (thread.process.skew if thread else 0)) * 1e6)
        while reading in self.readings:
            reading += 1
        self.readings[reading] = thread and thread.act, self.time
        return reading

    def sleep(self, seconds):
        self.wait(bool, seconds)

    def wait(self, condition, timeout=None):
        """Let others run until ``condition()`` is true or the time is up. Return which it was."""
        if condition():
            return True
        self.raise_if_ended()
        thread = self.thread
        thread.condition = condition
        thread.wakes_at = math.inf if timeout is None else self.time + max(timeout, _TICK)
        thread.parent.switch()
        return bool(condition())

    def raise_if_ended(self):
        if self._ended:
            raise greenlet.GreenletExit

    def spawn(self, name, process, target, act=None):
        """Make a thread, which is due at once."""

        def run():
            try:
                target()
            except Exception as error:
                self._on_crash(f"{name} of {process.name} raised {error!r}")

        thread = Thread(name, process, act, run)
        while isinstance(thread.parent, Thread):
            thread.parent = thread.parent.parent
        self._threads.append(thread)
        return thread

    # These are for the moves.

    def threads(self):
        """Return the threads that could run."""
        self._threads = [thread for thread in self._threads if not thread.dead]
        return [t for t in self._threads if not (t.process.paused or t.process.killed)]

    def run(self, thread):
        """Run a thread until it next waits."""
        thread.switch()

    def step(self, until=math.inf):
        """Run the thread that is due first, if that is before ``until``. Return whether it was."""
        thread = min(self.threads(), key=Thread.due_at, default=None)
        if thread is None or (due_at := thread.due_at()) >= until:
            return False
        self.time = max(self.time, due_at)
        self.run(thread)
        return True

    def pass_time(self, seconds):
        end = self.time + seconds
        while self.step(end):
            pass
        self.time = max(self.time, end)

    def end(self):
        """Unwind every thread. A killed one stays frozen until now, so that it cannot tidy up."""
        self._ended = True
        self._on_crash = lambda text: None
        while self._threads:
            self._threads.pop().throw()
