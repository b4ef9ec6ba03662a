"""Measurements as Markdown tables and a chart."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.measure import table
from benchmarks.stores import OPERATIONS

Results = Mapping[str, Mapping[str, Any]]
PAGE = Path(__file__).parents[1] / "docs/performance.md"


def _times(seconds: Mapping[str, float], name: str = "ours", rival: str = "celery") -> str:
    ratio = seconds[rival] / seconds[name]
    return f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}" if ratio < 20 else f"{ratio:.0f}"


def _machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = "celery", "redis", "hiredis", "pymongo", "psycopg", "SQLAlchemy", "pymemcache"
    return (
        f"{os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}, {platform.system()}, "
        f"Python {platform.python_version()}; "
        f"{', '.join(f'{name} {version(name)}' for name in packages)}.\n"
    )


def sections(results: Results) -> dict[str, str]:
    def calls(cell: Any) -> list[list[str]]:
        return [[s, *(cell(r["basics"][op]) for op in OPERATIONS)] for s, r in results.items()]

    def both(seconds: Mapping[str, float], show: Any) -> str:
        return f"{show(seconds['ours'])} / {show(seconds['celery'])}"

    found = {
        "machine": _machine(),
        "ratios": table(["", *OPERATIONS], calls(lambda s: f"{_times(s)} ({_times(s, 'bare')})")),
        "times": table(["", *OPERATIONS], calls(lambda s: f"{s['ours'] * 1e6:,.0f} µs")),
        "waiting": table(
            ["", "stored to woken", "10,000 waits", "10 times the ids", "10 times the payload"],
            [
                [
                    store,
                    f"{r['latency'] * 1000:.1f} ms",
                    "{:.0f} MB; threads {threads}, connections {connections}".format(
                        r["crowd"]["bytes"] / 1e6, **r["crowd"]
                    ),
                    *(f"{ratio:.1f}" for ratio in r["growth"].values()),
                ]
                for store, r in results.items()
            ],
        ),
        "celery": table(
            ["", "tasks a second", "`get()` of a 50 ms task", "chord of 10", "chord growth"],
            [
                [
                    store,
                    both(r["celery"]["group"], lambda s: f"{200 / s:.0f}"),
                    both(r["celery"]["get"], lambda s: f"{s * 1000:.1f}") + " ms",
                    both(r["celery"]["chord"], lambda s: f"{s * 1000:.0f}") + " ms",
                    f"{r['chord growth']:.2f}",
                ]
                for store, r in results.items()
                if "celery" in r
            ],
        ),
    }
    if redis := results.get("Redis"):
        found["redis"] = (
            f"On Redis, `store_many` writes {_times(redis['bulk'])} times as many records a second "
            f"as Celery's single writes,\nand 64 concurrent `AsyncBackend` readers reach "
            f"{_times(redis['async'], rival='redis.asyncio')} times the rate of `redis.asyncio` "
            "GETs.\n"
        )
    return found


def update_page(results: Results) -> None:
    page = PAGE.read_text()
    for name, text in sections(results).items():
        opening, closing = f"<!-- {name} -->\n", "<!-- end -->"
        start = page.index(opening) + len(opening)
        page = page[:start] + text + page[page.index(closing, start) :]
    PAGE.write_text(page)
    _chart(results, PAGE.with_suffix(".png"))


def _chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3), layout="constrained")
    stores = list(results)[::-1]
    for axes, operation in zip(figure.subplots(1, 4, sharey=True), OPERATIONS, strict=True):
        seconds = [results[store]["basics"][operation] for store in stores]
        bars = {name: [s["celery"] / s[name] for s in seconds] for name in ("bare", "ours")}
        axes.barh(stores, bars["bare"], color="#d9dde3", label="bare driver")
        ours = axes.barh(stores, bars["ours"], height=0.5, color="#1f6fb2", label="result_backends")
        axes.bar_label(ours, list(map(_times, seconds)), padding=3, fontsize=9)
        axes.axvline(1, color="#b3401f", linewidth=1, label="Celery's backend")
        axes.set_title(operation)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("times faster than Celery's own backend", fontsize=10)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)
