"""From a cold interpreter to the first read of a SQLite file."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.measure import VALUE, interleaved
from result_backends import Backend

_BARE = """
import sys, sqlalchemy
with sqlalchemy.create_engine(sys.argv[1]).connect() as connection:
    query = sqlalchemy.text("SELECT payload FROM rb_tasks WHERE task_id = :id")
    assert connection.execute(query, {"id": "t"}).scalar()
"""
_OURS = """
import sys, result_backends
assert result_backends.Backend.from_url(sys.argv[1]).get_task_meta("t").result
"""


def _python(folder: str, arguments: list[str], turn: int) -> None:
    # With compiled modules, as after an install. The first round writes them.
    env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([sys.executable, *arguments], env=env, check=True, stdout=subprocess.DEVNULL)


def start_up(rounds: int = 61) -> dict[str, float]:
    """Seconds for each kind of program."""
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/results.db"
        with Backend.from_url(url) as backend:
            backend.mark_as_done("t", VALUE)
        programs = {
            "bare": ["-c", _BARE, url],
            "script": ["-c", _OURS, url],
            "command": ["-m", "result_backends", "get", "t", "--url", url],
        }
        return interleaved(
            {name: partial(_python, folder, run) for name, run in programs.items()}, rounds
        )
