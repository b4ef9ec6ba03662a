"""The lives of records, from the write that makes one until it is forgotten or expires."""

import math
from dataclasses import dataclass, field

from tests.simulation.model import Model


@dataclass(eq=False)
class Life:
    #: Each write that the store has accepted, with the time at which it did.
    writes: list = field(default_factory=list)
    #: When it was first found to be over.
    ended_at: float = math.inf
    was_forgotten: bool = False

    def writes_since(self, time):
        """Return the writes that the record has shown at any moment since then."""
        ends = [at for _, at in self.writes[1:]] + [self.ended_at]
        return [write for (write, _), end in zip(self.writes, ends, strict=True) if end >= time]


class LivesModel(Model):
    """Judges each write as ``Model`` does, and keeps each id's lives for further rules.

    ``exists`` asks the store for an id, since nothing else tells that a record has expired.
    """

    def __init__(self, *args, exists):
        super().__init__(*args)
        self._exists = exists
        self._lives = {}

    def life_of(self, task_id):
        """Return the life of the record that is there now, or None."""
        if task_id in self.stored and not self._exists(task_id):
            self._found_absent(task_id)
        return self._lives[task_id][-1] if task_id in self.stored else None

    def writes_since(self, task_id, time):
        return [write for life in self._lives.get(task_id, ()) for write in life.writes_since(time)]

    def _accepted(self, task_id, new, spooled_at):
        if task_id not in self.stored:
            self._lives.setdefault(task_id, []).append(Life())
        super()._accepted(task_id, new, spooled_at)
        life = self._lives[task_id][-1]
        life.writes.append((new, self._world.time))
        self._has_landed(life, new)

    def _has_landed(self, life, write):
        """Hear of a write that is now the last of this life."""

    def _found_absent(self, task_id):
        self._end_life(task_id)
        super()._found_absent(task_id)

    def deleted(self, task_ids):
        for task_id in task_ids:
            self._end_life(task_id)
        super().deleted(task_ids)

    def _end_life(self, task_id):
        if task_id in self.stored:
            self._lives[task_id][-1].ended_at = self._world.time
