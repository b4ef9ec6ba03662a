"""Run the simulation for as long as asked, and say what happened."""

import argparse
import itertools
import sys
import time
from contextlib import ExitStack, suppress

from tests.simulation.machine import Report, RuleBroken, search
from tests.simulation.model import EXCUSES, RULES
from tests.simulation.stores import NAMES, open_store

_RUNS_AT_A_TIME = 100


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=NAMES, default="memory")
    parser.add_argument("--shrink", metavar="PATTERN", help="stop at a violation that starts so")
    parser.add_argument("--excuses", action="store_true", help="print a run for each excuse too")
    parser.add_argument("--resumes", action="store_true", help="make only runs with once or steps")
    options = parser.parse_args()
    report, started = Report(), time.monotonic()
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        store = open_store(options.store, stack)
        for part in itertools.count():
            try:
                search(
                    f"{options.seed} {part}",
                    _RUNS_AT_A_TIME,
                    report,
                    store,
                    options.shrink,
                    shrink=True,
                    resumes=options.resumes or part % 3 == 1,
                )
            except RuleBroken as error:
                sys.exit(str(error))
            if time.monotonic() - started > 60 * options.minutes:
                break
    show(report, time.monotonic() - started, options.excuses)
    sys.exit(bool(report.counts))


def show(report, seconds, with_excuses):
    for kind, trace in sorted(report.traces.items()):
        if with_excuses or kind not in EXCUSES:
            meaning = EXCUSES.get(kind) or RULES[kind.partition(":")[0]]
            print(f"### {kind}", meaning, *trace, "", sep="\n")
    print(f"{report.steps:,} steps in {report.runs:,} runs, {report.steps / seconds:,.0f} a second")
    print("\nMoves and events:")
    for event, count in sorted(report.events.items()):
        print(f"{count:10,}  {event}")
    print("\nChecks:")
    for rule in RULES:
        print(f"{report.checked[rule]:10,}  {rule}")
    print("\nExcuses:")
    for excuse in EXCUSES:
        print(f"{report.excused[excuse]:10,}  {excuse}")
    print(f"\nRuns with a violation:{'' if report.counts else ' none'}")
    for kind, count in sorted(report.counts.items()):
        print(f"{count:10,}  {kind} (first after {report.first_at[kind]:,} steps)")


if __name__ == "__main__":
    main()
