"""The ids that this process has lately forgotten, so that no retry brings their records back."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable

from result_backends._runtime import clock
from result_backends._runtime.recent import put_newest

#: A write looks before each of its attempts, so an id need only be kept from one to the next.
_MOST_IDS = 10_000


class Forgotten:
    """Remembers when each id was last forgotten. It takes no lock."""

    def __init__(self) -> None:
        self._at: OrderedDict[str, float] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._at)

    def add(self, task_ids: Iterable[str]) -> None:
        moment = clock.monotonic()
        for task_id in task_ids:
            put_newest(self._at, task_id, moment, _MOST_IDS)

    def since(self, moment: float, task_id: str) -> bool:
        """Return whether the id was forgotten after that moment."""
        return self._at.get(task_id, moment) > moment
