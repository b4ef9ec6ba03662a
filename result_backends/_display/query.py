"""``TaskQuery``: the filters in a page's URL."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from urllib.parse import urlencode

from result_backends._search.filters import Selection, select

#: Each parameter, and what people call it. All but the first are keywords of ``list_tasks``.
LABELS = {
    "q": "Search",
    "state": "State",
    "name": "Name",
    "tag": "Tag",
    "error_type": "Error",
    "worker": "Worker",
    "queue": "Queue",
    "since": "Created since",
    "until": "Created before",
    "finished_since": "Finished since",
    "finished_until": "Finished before",
}
TIMES = "since", "until", "finished_since", "finished_until"


def query_string(params: Mapping[str, object]) -> str:
    given = {name: value for name, value in params.items() if value not in (None, "")}
    return "?" + urlencode(given, errors="surrogatepass") if given else ""


class TaskQuery:
    def __init__(self, params: Mapping[str, str]) -> None:
        self.given = {name: text for name in LABELS if (text := params.get(name, "").strip())}

    def selection(self) -> Selection:
        """Return the checked filters, or raise ``ValueError`` for what cannot be one."""
        filters = dict(self.given)
        if text := filters.pop("q", None):
            filters["name_like"] = text if "*" in text else f"*{text}*"
        return select(filters)

    def but(self, **changes: str | None) -> TaskQuery:
        return TaskQuery({**self.given, **{name: text or "" for name, text in changes.items()}})

    def in_zone(self, zone: tzinfo) -> TaskQuery:
        """Return the query with that zone on each time that names none, in place of UTC."""
        times = {}
        for name in filter(self.given.__contains__, TIMES):
            with suppress(ValueError):
                time = datetime.fromisoformat(self.given[name].upper())
                if time.tzinfo is None and not self.given[name].isdecimal():  # as a Unix time is
                    times[name] = time.replace(tzinfo=zone).isoformat()
        return self.but(**times)
