"""Run the simulation for as long as asked, and say what happened."""

import argparse
import itertools
import sys
import time

from tests.simulation.machine import Report, RuleBroken, search
from tests.simulation.model import RULES
from tests.simulation.simulation import MEMORY, Store

_RUNS_AT_A_TIME = 100
_STORES = {"memory": MEMORY, "sqlite": Store(lambda folder: f"sqlite:///{folder}/results.db")}


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=_STORES, default="memory")
    parser.add_argument("--shrink", metavar="PATTERN", help="stop at a violation that starts so")
    options = parser.parse_args()
    store, report, started = _STORES[options.store], Report(), time.monotonic()
    try:
        for part in itertools.count():
            seed = f"{options.seed} {part}"
            search(seed, _RUNS_AT_A_TIME, report, store, stop_at=options.shrink, shrink=True)
            if time.monotonic() - started > 60 * options.minutes:
                break
    except RuleBroken as error:
        steps = min(report.first_at[kind] for kind in report.matching(options.shrink))
        sys.exit(f"Found after {steps:,} steps, and shrunk to:\n{error}")
    show(report, time.monotonic() - started)
    sys.exit(bool(report.counts))


def show(report, seconds):
    for rule in RULES:
        if trace := report.shortest_trace(f"{rule}:"):
            print(f"Broken: {RULES[rule]}\n{trace}\n")
    print(f"{report.steps:,} steps in {report.runs:,} runs, {report.steps / seconds:,.0f} a second")
    print("\nMoves and events:")
    for event, count in sorted(report.events.items()):
        print(f"{count:10,}  {event}")
    print("\nChecks:")
    for rule in RULES:
        print(f"{report.checked[rule]:10,}  {rule}")
    print("\nRuns with a violation:")
    for kind, count in sorted(report.counts.items()):
        print(f"{count:10,}  {kind} (first after {report.first_at[kind]:,} steps)")


if __name__ == "__main__":
    main()
