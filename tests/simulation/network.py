"""The network between the processes and the store, and the ways in which it fails."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.simulation.world import Process

#: The write lands, and its sender gets an error.
LOST_REPLY = "lost reply"
#: The sender gets an error at once, and the write lands when it is delivered.
HELD_BACK = "held back"
#: The sender waits for the delivery, and gets an error if that takes too long.
STALLED = "stalled"
FAULTS = LOST_REPLY, HELD_BACK, STALLED
ATTEMPT_TIMEOUT = 5.0


@dataclass(eq=False)
class Packet:
    """A write that is on its way."""

    process: Process
    label: str
    apply: Callable[[], object]
    delivered: bool = False
    reply: object = None


class Network:
    def __init__(self, world, log):
        self._world, self._log = world, log
        #: The names of the processes that cannot reach the store.
        self.cut_off = set()
        #: The packets that wait for ``deliver``.
        self.held = []
        #: For each process's name: the coming fault, and how many writes pass before it.
        self._planned = {}

    def plan(self, name, fault, after=0):
        self._planned[name] = fault, after

    def mend(self):
        self.cut_off.clear()
        self._planned.clear()

    def request(self, process, apply, to_cache=False):
        """Carry a request that only an outage can fail."""
        self._connect(process, to_cache)
        return self._serve(apply)

    def write(self, process, label, apply):
        """Carry a request that changes the store, with any fault that is planned for it."""
        self._connect(process)
        return self._carry(Packet(process, label, partial(self._serve, apply)))

    def deliver(self, packet):
        self.held.remove(packet)
        self._hinder(packet.process)
        packet.reply, packet.delivered = packet.apply(), True

    def hindered_until(self, process):
        waits = any(packet.process is process for packet in self.held)
        return math.inf if waits or process.paused or process.killed else process.hindered_until

    def _connect(self, process, to_cache=False):
        self._world.raise_if_ended()
        if process.name in self.cut_off:
            self._hinder(process)
            if not to_cache:
                process.turned_away_at = self._world.time
            raise ConnectionRefusedError("the store is down")

    def _serve(self, apply):
        self._world.in_store = True
        try:
            return apply()
        finally:
            self._world.in_store = False

    def _carry(self, packet):
        fault = self._next_fault(packet.process.name)
        if fault is None:
            return packet.apply()
        self._log(fault, f"{packet.process.name}'s {packet.label}")
        self._hinder(packet.process)
        if fault == LOST_REPLY:
            packet.apply()
            raise ConnectionResetError("the reply was lost")
        self.held.append(packet)
        if fault == STALLED and self._world.wait(lambda: packet.delivered, ATTEMPT_TIMEOUT):
            return packet.reply
        raise ConnectionResetError("no reply came")

    def _next_fault(self, name):
        fault, after = self._planned.pop(name, (None, 0))
        if after:
            self.plan(name, fault, after - 1)
            return None
        return fault

    def _hinder(self, process):
        process.hindered_until = self._world.time
