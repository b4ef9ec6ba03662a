"""Checking the ids, states and tags that callers give."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

from result_backends._config import parsing
from result_backends._model.states import STATES

TaskId = str | UUID

LONGEST_ID = 255
LONGEST_STATE = 100
#: The most characters in a tag, a worker, a queue or an error's class. MySQL can index no more.
LONGEST_FIELD = 100
MOST_TAGS = 32
#: What people call the standard states, where the spelling is too far off to tell.
_OTHER_WORDS = {
    "ERROR": "FAILURE",
    "ERRORED": "FAILURE",
    "CANCELED": "REVOKED",
    "CANCELLED": "REVOKED",
    "SUCCEEDED": "SUCCESS",
}


def check_text(what: str, value: Any, longest: int) -> str:
    """Return ``value`` as a plain string of 1 to ``longest`` characters, or raise."""
    if not isinstance(value, str):
        raise TypeError(f"{what} is a string, not {type(value).__name__}")
    if not 0 < len(value) <= longest:
        raise ValueError(f"{what} has 1 to {longest} characters, not {len(value)}")
    return str.__str__(value)


def check_id(task_id: Any) -> str:
    if type(task_id) is str and 0 < len(task_id) <= LONGEST_ID:
        return task_id
    if isinstance(task_id, UUID):
        return str(task_id)
    return check_text("a task id", task_id, LONGEST_ID)


def check_ids(task_ids: Iterable[Any]) -> list[str]:
    """Return the distinct ids, in order."""
    if isinstance(task_ids, str | bytes):
        raise TypeError("expected a list of task ids, not one string; wrap it in a list")
    ids = list(task_ids)
    # This is check_id's test, without a Python call for each id.
    if set(map(type, ids)) != {str} or not all(ids) or max(map(len, ids)) > LONGEST_ID:
        ids = list(map(check_id, ids))
    return list(dict.fromkeys(ids))


def check_state(state: Any) -> str:
    """Return a standard state in capitals, or a custom one as it is spelt."""
    if type(state) is str and state in STATES:
        return state
    custom = check_text(
        "a state", state.strip() if isinstance(state, str) else state, LONGEST_STATE
    )
    return custom.upper() if custom.upper() in STATES else custom


def check_states(states: str | Iterable[str]) -> frozenset[str]:
    return frozenset(map(check_state, [states] if isinstance(states, str) else states))


def state_like(state: str, known: Iterable[str]) -> str | None:
    """Return the known state that this one may be a slip or another word for."""
    spellings = {each.lower(): each for each in sorted(known)}
    word = state if state.lower() in spellings else _OTHER_WORDS.get(state.upper(), state)
    return next((spellings[close] for close in parsing.closest(word, spellings, 0.6)), None)


def read_states(value: Any, meant: frozenset[str], other_words: bool = False) -> frozenset[str]:
    """Return the states in a setting, and raise ``ValueError`` for a near miss of one of ``meant``.

    Any string is a state, so a slip would make the setting do nothing, without a word. With
    ``other_words``, a word such as CANCELLED for REVOKED is a near miss too.
    """
    states: set[str] = set()
    for word in parsing.words(value):
        pieces = {piece.upper() for piece in re.findall(r"\w+", word)}
        states |= pieces if pieces and pieces <= STATES else {check_state(word)}
    missing = [state.lower() for state in meant - states]
    for custom in sorted(states - STATES):
        word = _OTHER_WORDS.get(custom.upper(), custom) if other_words else custom
        for close in parsing.closest(word, missing, 0.75):
            raise ValueError(
                f"{custom!r} is no standard state. Did you mean {close.upper()!r}? "
                "If it is a state of your own, list both."
            )
    return frozenset(states)


def check_tag(tag: Any) -> str:
    return check_text("a tag", tag.strip() if isinstance(tag, str) else tag, LONGEST_FIELD)


def check_tags(tags: str | Iterable[str]) -> tuple[str, ...]:
    """Return the distinct tags, in order."""
    if not isinstance(tags, Iterable) or isinstance(tags, Mapping | bytes):
        raise TypeError(f"tags is a list of strings, not {type(tags).__name__}")
    distinct: dict[str, None] = {}
    for tag in [tags] if isinstance(tags, str) else tags:
        distinct[check_tag(tag)] = None
        if len(distinct) > MOST_TAGS:
            raise ValueError(f"a task has at most {MOST_TAGS} tags")
    return tuple(distinct)
