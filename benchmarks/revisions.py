"""Compares this checkout's rate with that of an earlier commit, in processes that take turns."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import one_core, table
from tests.support import ROOT
from tests.support.servers import SERVERS

NAMES = {name.lower(): name for name in ("Redis", "PostgreSQL", "MongoDB", "SQLite", "Memcached")}


class Process:
    """Runs ``workloads.py`` on the package that is in ``source``."""

    def __init__(self, source: Path, url: str, folder: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("workloads.py"), url],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONPATH": str(source), "XDG_STATE_HOME": folder},
        )
        self.workloads = self._answer().split("\t")

    def _answer(self) -> str:
        assert self._process.stdout
        return self._process.stdout.readline().rstrip("\n")

    def seconds(self, workload: str) -> float:
        print(workload, file=self._process.stdin, flush=True)
        return float(self._answer())

    def close(self) -> None:
        self._process.communicate()


@contextmanager
def _urls(store: str, folder: str) -> Iterator[list[str]]:
    """Yield a URL for each side. MongoDB waits for no journal, as earlier releases did not."""
    if store == "sqlite":
        yield [f"sqlite:///{folder}/{side}.db?namespace={side}" for side in ("old", "new")]
        return
    with SERVERS[store]() as server:
        more = "&journal=false" * (store == "mongodb")
        yield [f"{server.url()}?namespace={side}{more}" for side in ("old", "new")]


def compare(earlier: Path, store: str, only: list[str] | None, rounds: int) -> dict[str, float]:
    """Return, for each workload, the median of our rate over theirs in each pair of rounds."""
    found = {}
    with one_core(), tempfile.TemporaryDirectory() as folder, _urls(store, folder) as urls:
        old, new = Process(earlier, urls[0], folder), Process(ROOT, urls[1], folder)
        for workload in filter(new.workloads.__contains__, only or new.workloads):
            ratios = []
            for turn in range(rounds + 1):
                seconds = {each: each.seconds(workload) for each in (old, new)[:: (-1) ** turn]}
                ratios.append(seconds[old] / seconds[new])
            found[workload] = statistics.median(ratios[1:])  # the first round warms up
        old.close()
        new.close()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.revisions", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--store", action="append", choices=NAMES, type=str.lower)
    parser.add_argument("--workload", action="append")
    parser.add_argument("--rounds", type=int, default=20)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", given.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        results = {
            NAMES[store]: compare(Path(earlier), store, given.workload, given.rounds)
            for store in given.store or NAMES
        }
    rows = [
        [name, *(f"{found[name]:.2f}" if name in found else "" for found in results.values())]
        for name in dict.fromkeys(name for found in results.values() for name in found)
    ]
    print(table(["", *results], rows))


if __name__ == "__main__":
    main()
