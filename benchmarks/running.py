"""What a journal, a claim and a large result cost."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from time import monotonic

from benchmarks.measure import VALUE, interleaved, new_ids
from result_backends import Backend
from tests.support.runs import holder

_CALLS, _ROUNDS, _LEASE = 200, 15, 1.0
_PEAK = """
import sys
from pathlib import Path
from result_backends import Backend

def kilobytes(field):
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])

backend = Backend.from_url(sys.argv[1], attempt_timeout=60)
backend.get_task_meta("unknown", payload=False)
Path("/proc/self/clear_refs").write_text("5")  # forget the peak of the imports
before = kilobytes("VmRSS:")
assert backend.get_task_meta("large", payload=sys.argv[2] == "True").ready
print((kilobytes("VmHWM:") - before) / 1000)
"""


def _times(call: Callable[[], object]) -> Callable[[int], None]:
    def repeat(_: int) -> None:
        for _ in range(_CALLS):
            assert call()

    return repeat


def in_writes(url: str) -> dict[str, float]:
    """The time of each call, over that of a write of progress."""
    with Backend.from_url(url) as backend, Backend.from_url(url, history=True) as noting:
        for task_id in "write", "full":
            backend.mark_as_started(task_id)
        for _ in range(backend.settings.journal_limit):
            backend.emit("full", VALUE)

        def emit_to_a_new_journal(turn: int) -> None:
            backend.mark_as_started(f"new {turn}")
            _times(lambda: backend.emit(f"new {turn}", VALUE))(turn)

        def run() -> bool:
            task = backend.claim(*new_ids(1))
            assert task is not None
            with task:
                return task.done(VALUE)

        rivals = {
            "write": _times(lambda: backend.mark_as_started("write", VALUE)),
            "emit": emit_to_a_new_journal,
            "emit, full": _times(lambda: backend.emit("full", VALUE)),
            "history": _times(lambda: noting.mark_as_started("noted", VALUE)),
            "claim": _times(run),
        }
        seconds = interleaved(rivals, _ROUNDS)
    return {name: each / seconds["write"] for name, each in seconds.items() if name != "write"}


def leases_to_find_a_death(url: str) -> float:
    """From kill -9 until a sweeper that keeps looking has failed the task. The worst of three."""
    spans = []
    with Backend.from_url(url) as backend:
        for _ in range(3):
            backend.forget("t")
            with holder(url, _LEASE) as process:
                process.kill()
                began = monotonic()
                while not backend.fail_stuck():
                    pass
                spans.append((monotonic() - began) / _LEASE)
    return max(spans)


def megabytes_for_a_state(url: str) -> list[float]:
    """What reading 200 MB adds to a fresh process's peak: without the payload, and with it."""
    with Backend.from_url(url, max_result_bytes="1GiB", attempt_timeout=60) as backend:
        backend.mark_as_done("large", b"x" * 200_000_000)
    command = sys.executable, "-c", _PEAK, url
    return [float(subprocess.check_output([*command, str(whole)])) for whole in (False, True)]
