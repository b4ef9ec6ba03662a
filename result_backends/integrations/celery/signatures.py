"""Going through a signature as data, with all the signatures that it holds or is linked to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from result_backends.integrations.celery import lineage

Signature = Mapping[str, Any]
_Change = Callable[[dict[str, Any]], None]

#: The options that hold what is to follow a task. ``apply_async`` takes them by the same names.
SEQUELS = "chain", "chord", "link", "link_error"
#: The keywords under which a chain, a group or a chord holds its tasks.
_PARTS = "tasks", "header", "body"
#: The options whose tasks get no state when the task before them fails.
_LINKS = "link", "link_error"


def whole(given: Signature | str) -> Signature:
    """Return a signature, for which Celery also takes a task's name."""
    if isinstance(given, str):
        return {"task": given, "args": (), "kwargs": {}, "options": {}}
    return given


def own_parts(signature: Signature) -> dict[str, Any]:
    """Return a signature without the signatures that it holds or is linked to."""
    own = dict(signature)
    for part, names in _holders(signature):
        own[part] = {key: item for key, item in (own.get(part) or {}).items() if key not in names}
    return own


def _holders(signature: Signature) -> list[tuple[str, tuple[str, ...]]]:
    return [("options", SEQUELS), *[("kwargs", _PARTS)] * bool(signature.get("subtask_type"))]


def each_in(holder: Mapping[str, Any], names: tuple[str, ...] = SEQUELS) -> Iterator[Any]:
    """Yield every signature under these keys, at any depth, with the key that it stands under."""
    for name in names:
        found = holder.get(name) or ()
        for signature in [found] if isinstance(found, Mapping) else found:
            yield name, signature
            for part, inner in _holders(signature):
                yield from each_in(signature.get(part) or {}, inner)


def copied(found: Any, change: _Change | None = None) -> Any:
    """Return a signature, or a list of them, as plain data.

    ``change`` gets the options of each one that is not behind a link.
    """
    if not isinstance(found := whole(found), Mapping):
        return [copied(each, change) for each in found]
    copy = {**found, "args": list(found.get("args") or ())}
    for part, names in _holders(found):
        given = found.get(part) or {}
        inner = {
            n: copied(given[n], None if n in _LINKS else change) for n in names if given.get(n)
        }
        copy[part] = {**given, **inner}
    if change:
        change(copy["options"])
    return copy


def in_later_round(found: Any, rounds: int = 1) -> Any:
    """Return a copy whose tasks report to a later round of each chord that has begun."""

    def move_on(options: dict[str, Any]) -> None:
        if lineage.OPTION in options:
            old = lineage.Lineage(*options[lineage.OPTION])
            options[lineage.OPTION] = list(old._replace(round=old.round + rounds))

    return copied(found, move_on)


def sequels_in_later_round(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``in_later_round`` of the sequels in these options."""
    return dict(in_later_round({"options": options})["options"])
