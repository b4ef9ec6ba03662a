"""Measurements as Markdown tables."""

from __future__ import annotations

import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from benchmarks.floors import FLOOR
from benchmarks.growth import JOBS
from benchmarks.measure import table
from benchmarks.stores import OPERATIONS, Race
from benchmarks.waking import AWAITED

#: What was measured, by store and then by name.
Results = Mapping[str, Mapping[str, Any]]
PAGE = Path(__file__).parents[1] / "docs/performance.md"
README = Path(__file__).parents[1] / "README.md"


def times(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}" if ratio < 20 else f"{ratio:.0f}"


def _of(results: Results, name: str) -> dict[str, Any]:
    return {store: found[name] for store, found in results.items() if name in found}


def races(results: Results, kind: str) -> dict[str, Race]:
    return {name: race for found in _of(results, kind).values() for name, race in found.items()}


def pairs(found: Mapping[str, Race]) -> list[tuple[str, str]]:
    """Each setting with each of our rivals there."""
    return [(name, rival) for name, race in found.items() for rival in [*race["write"]][1:]]


def _ratio(race: Race, operation: str, rival: str) -> str:
    return times(race[operation][rival].seconds / race[operation]["ours"].seconds)


def _machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = "celery", "huey", "dramatiq", "taskiq-redis", "redis", "hiredis", "pymongo"
    packages += "psycopg", "SQLAlchemy", "pymemcache"
    return (
        f"{os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}, {platform.system()}, "
        f"Python {platform.python_version()}; "
        f"{', '.join(f'{name} {version(name)}' for name in packages)}.\n"
    )


def _calls(results: Results) -> dict[str, str]:
    pinned, unpinned = races(results, "pinned"), races(results, "unpinned")

    def ratios(name: str, rival: str, operation: str) -> str:
        if operation not in pinned[name]:
            return ""
        first, second = (_ratio(each[name], operation, rival) for each in (pinned, unpinned))
        return f"{first} ({second})"

    def rate(race: Race, rival: str, operation: str) -> str:
        if operation not in race:
            return ""
        seconds, cpu = race[operation][rival]
        return f"{1 / seconds:,.0f}; {cpu * 1e6:,.0f}"

    def headline(race: Race, operation: str) -> str:
        if operation not in race:
            return ""
        costs = race[operation]
        peer = min(costs.keys() - {"ours", "bare driver"}, key=costs.__getitem__)
        return f"{_ratio(race, operation, peer)} of {peer}"

    main = "write", "read", "read 1,000"

    def of_rival(race: Race, rival: str) -> str:
        known = rival in race["write"]
        return ", ".join(_ratio(race, each, rival) for each in main) if known else ""

    return {
        "machine": _machine(),
        "ratios": table(
            ["", "Against", *OPERATIONS],
            [[*pair, *(ratios(*pair, each) for each in OPERATIONS)] for pair in pairs(pinned)],
        ),
        "rates": table(
            ["", "", *OPERATIONS],
            [
                [name, rival, *(rate(race, rival, each) for each in OPERATIONS)]
                for name, race in pinned.items()
                for rival in race["write"]
            ],
        ),
        "headline": table(
            ["", *main, "The same three, of Celery's"],
            [
                [name, *(headline(race, each) for each in main), of_rival(race, "Celery")]
                for name, race in pinned.items()
            ],
        ),
    }


def _floor(results: Results) -> str:
    found = _of(results, "floor")
    rows = [
        [store, rival, *(times(c[rival].seconds / c[FLOOR].seconds) for c in found[store].values())]
        for store, rival in pairs(found)
    ]
    return table(["", "Against", "write", "read", "read 1,000"], rows)


def _redis(found: Mapping[str, Any]) -> str:
    bulk, awaited = found["bulk"], found["async"]
    return (
        f"On Redis, unpinned, `store_many` writes {times(bulk['celery'] / bulk['ours'])} times as "
        "many records a second as Celery's single writes,\nand 64 concurrent `AsyncBackend` "
        f"readers reach {times(awaited['redis.asyncio'] / awaited['ours'])} times the rate of "
        "`redis.asyncio` GETs.\n"
    )


def _delays(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds) * 1000:.1f}; {max(seconds) * 1000:.0f}"


def _waits(results: Results) -> str:
    header = ["", "After 50 ms", "After 5 s", *(f"Beside {n:,}" for n in AWAITED), "10,000 waits"]
    rows = [
        [
            store,
            *(_delays(results[store][kind]) for kind in ("short", "long")),
            *(f"{beside[f'rate {n}']:.2f}; {beside[f'cpu {n}']:.1%}" for n in AWAITED),
            "{:.0f} MB; {threads}; {connections}".format(crowd["bytes"] / 1e6, **crowd),
        ]
        for store, beside in _of(results, "writers").items()
        for crowd in [results[store]["crowd"]]
    ]
    return table(header, rows)


def _growth(results: Results) -> str:
    rows = [
        [store, *("{:.1f}; {:.1f}".format(*found[job]) for job in JOBS)]
        for store, found in _of(results, "growth").items()
    ]
    return table(["", *JOBS], rows)


def _celery(results: Results) -> str:
    def both(seconds: Mapping[str, float], show: Any) -> str:
        return f"{show(seconds['ours'])} / {show(seconds['celery'])}"

    rows = [
        [
            store,
            both(found["group"], lambda s: f"{200 / s:.0f}"),
            both(found["get"], lambda s: f"{s * 1000:.1f}") + " ms",
            both(found["chord"], lambda s: f"{s * 1000:.0f}") + " ms",
            f"{results[store]['chord growth']:.2f}",
        ]
        for store, found in _of(results, "celery").items()
    ]
    header = ["", "tasks a second", "`get()` of a 50 ms task", "chord of 10", "chord growth"]
    return table(header, rows)


def _start_up(results: Results) -> str:
    seconds = results["SQLite"]["start-up"]
    names = {"bare": "A bare SQLAlchemy script", "script": "A script on `Backend`"}
    names["command"] = "`result-backends get`"
    rows = [
        [name, f"{seconds[key] * 1000:.0f}", times(seconds[key] / seconds["bare"])]
        for key, name in names.items()
    ]
    return table(["", "Milliseconds", "Over the bare script"], rows)


def _running(results: Results) -> str:
    calls = {"emit": "emit", "emit, full": "emit to a full journal"}
    calls |= {"history": "write with `history`", "claim": "claim and finish"}
    rows = [
        [
            store,
            *(times(found[call]) for call in calls),
            f"{found['death']:.1f} leases",
            "{:.1f} / {:.0f} MB".format(*found["state"]) if found["state"] else "",
        ]
        for store, found in _of(results, "running").items()
    ]
    return table(["", *calls.values(), "a death is found in", "state of 200 MB"], rows)


def _steps(results: Results) -> str:
    header = ["", "write, µs", "step, µs", "step over write", "resuming 1,000 steps, ms"]
    header += ["round trips of the replay", "with its claim and outcome"]
    rows = [
        [
            store,
            *(f"{found[call].seconds * 1e6:,.0f}" for call in ("write", "step")),
            times(found["step"].seconds / found["write"].seconds),
            f"{found['resume'] * 1000:.0f}",
            *(found["round trips"] or ("", "")),
        ]
        for store, found in _of(results, "steps").items()
    ]
    return table(header, rows)


def _dbos(results: Results) -> str:
    header = [f"DBOS {version('dbos')} with", "threads", "our jobs a second", "its jobs a second"]
    rows = [
        [
            *setting,
            *(f"{1 / cost.seconds:.0f}" for cost in found.values()),
            times(found["DBOS"].seconds / found["ours"].seconds),
        ]
        for setting, found in results["PostgreSQL"]["dbos"].items()
    ]
    return table([*header, "ours over theirs"], rows)


def sections(results: Results) -> dict[str, str]:
    """The text for each marked place in the docs, as far as it was measured."""
    found = _calls(results) if _of(results, "pinned") else {}
    if _of(results, "bulk"):
        found["redis"] = _redis(results["Redis"])
    rest = {"writers": _waits, "growth": _growth, "celery": _celery, "start-up": _start_up}
    rest |= {"running": _running, "floor": _floor, "steps": _steps, "dbos": _dbos}
    return found | {name: show(results) for name, show in rest.items() if _of(results, name)}


def _split(name: str) -> tuple[Path, str, str, str]:
    """Return the page that has this marked place, and its text before, in and after it."""
    path = README if name == "headline" else PAGE
    before, opening, rest = path.read_text().partition(f"<!-- {name} -->\n")
    inside, closing, after = rest.partition("<!-- end -->")
    return path, before + opening, inside, closing + after


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in row.strip()[1:-1].split("|")]


def published_rows(name: str) -> list[list[str]]:
    """Return the cells of a table in the docs, without its heading."""
    return [_cells(row) for row in _split(name)[2].splitlines()[2:]]


def _merged(old: str, new: str) -> str:
    """Return the new table, with the old one's rows for the stores that were not measured."""
    by_store: dict[str, list[str]] = {}
    for text in old, new:
        rows = text.splitlines(keepends=True)[2:]
        by_store |= {store: [*own] for store, own in groupby(rows, lambda row: _cells(row)[0])}
    return "".join(chain(new.splitlines(keepends=True)[:2], *by_store.values()))


def update_pages(found: Mapping[str, str]) -> None:
    for name, text in found.items():
        path, before, old, after = _split(name)
        path.write_text(before + (_merged(old, text) if text.startswith("|") else text) + after)
