"""``TaskQuery``: the filters in a page's URL."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, tzinfo
from typing import Any
from urllib.parse import urlencode

from result_backends._config import parsing
from result_backends._model import LONGEST_ID, check_text
from result_backends._search.filters import Selection, select, with_times_in

#: Each parameter, and what people call it. All but the first two are keywords of ``list_tasks``.
LABELS = {
    "q": "Search",
    "without": "Without",
    "state": "State",
    "name": "Name",
    "tag": "Tag",
    "error_type": "Error",
    "worker": "Worker",
    "queue": "Queue",
    "root_id": "Workflow",
    "since": "Created since",
    "until": "Created before",
    "finished_since": "Finished since",
    "finished_until": "Finished before",
}
TIMES = "since", "until", "finished_since", "finished_until"
#: The parameters that have a box among a page's filters, and those that only links give.
FIELDS = {name: label for name, label in LABELS.items() if name not in ("q", "without", "state")}
CARRIED = "state", "without"
#: What ``without`` may list: the filters that can ask for tasks which have no such value.
_MAY_LACK = "name", "error_type"


def query_string(params: Mapping[str, object]) -> str:
    given = {name: value for name, value in params.items() if value not in (None, "")}
    return "?" + urlencode(given, errors="surrogatepass") if given else ""


def exactly(**fields: str | None) -> dict[str, str]:
    """Return the parameters for tasks with these values, where None is the lack of a value."""
    without = ",".join(name for name, value in fields.items() if not value)
    return {name: value for name, value in {**fields, "without": without}.items() if value}


class TaskQuery:
    def __init__(self, params: Mapping[str, str]) -> None:
        self.given = {name: text for name in LABELS if (text := params.get(name, "").strip())}

    def selection(self) -> Selection:
        """Return the checked filters, or raise ``ValueError`` for what cannot be one."""
        filters = dict(self.given)
        text, without = filters.pop("q", None), parsing.words(filters.pop("without", ""))
        if not set(without) <= set(_MAY_LACK) - filters.keys():
            raise ValueError(f"without is {' or '.join(_MAY_LACK)}, in place of that filter")
        # Each lacking value is checked as a filter, so that one on errors takes only failures.
        chosen = select(filters | dict.fromkeys(without, "-"))
        lacking: dict[str, Any] = dict.fromkeys(without, "")
        text = text and check_text("a search", text, LONGEST_ID)
        return Selection(chosen.search._replace(text=text, **lacking), chosen.states)

    def but(self, **changes: str | None) -> TaskQuery:
        return TaskQuery({**self.given, **{name: text or "" for name, text in changes.items()}})

    def in_zone(self, zone: tzinfo) -> TaskQuery:
        """Return the query with each day and time of day as the moment that it is in that zone."""
        read = with_times_in(zone, self.given).items()
        return self.but(**{name: at.isoformat() for name, at in read if isinstance(at, datetime)})
