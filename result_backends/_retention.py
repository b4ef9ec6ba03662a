"""``Keep`` and ``Retention``: the rules that give records their lifetimes by state and name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from result_backends._config import parsing
from result_backends._config.structured import list_or_dict
from result_backends._model import FAILURE, LONGEST_ID, STATES, SUCCESS, check_text
from result_backends._model.checks import read_states
from result_backends._model.lifetimes import ByName, is_like, outlasts
from result_backends.errors import ConfigurationError
from result_backends.meta import Duration

#: In any other state a task may be queued or running, and needs its record. That includes REVOKED,
#: which is all that keeps a queued task from starting.
_OUTCOMES = SUCCESS, FAILURE
_KEYS = "expires", "state", "name"
_EXAMPLE = '[{"expires": "30d", "state": "FAILURE"}]'


def _states(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, Mapping) or not (states := read_states(value, STATES, other_words=True)):
        raise ValueError("expected a state, or a list of them. Leave it out for any state")
    if any("*" in state for state in states):
        raise ValueError("* is for names. Leave the state out for any, or list the states")
    if any("," in state for state in states):
        raise ValueError("an item of the list holds a comma. Give each state as an item of its own")
    return tuple(sorted(states))


def _pattern(value: Any) -> str | None:
    if value is None:
        return None
    if not (pattern := parsing.text(value).strip()):
        raise ValueError("expected a name, or a pattern such as '*.tick'. Leave it out for any")
    if re.search(r"[\0-\x1f\ud800-\udfff]", pattern):
        raise ValueError("it holds a control character, or bytes that are not in this locale")
    return check_text("a name", pattern, LONGEST_ID)


def _checked(key: str, read: Callable[[Any], Any], rule: Mapping[str, Any]) -> Any:
    try:
        return read(rule[key])
    except (TypeError, ValueError) as exc:
        raise ConfigurationError(f"{_shown(rule)} has a bad {key}: {exc}") from None


def _shown(rule: Mapping[str, Any]) -> str:
    keywords = (f", {k}={parsing.quoted(rule[k])}" for k in _KEYS[1:] if rule[k] is not None)
    return f"Keep({parsing.quoted(rule['expires'])}{''.join(keywords)})"


@dataclass(frozen=True, init=False, repr=False)
class Keep:
    """Says how long to keep some tasks' records. It is one rule of the setting ``retention``.

    Args:
        expires: How long a record lives after its last write. None or 0 is for ever.
        state: Only records in this state, or in one of these. A rule without it shortens the
            lifetime of SUCCESS and FAILURE alone.
        name: Only tasks with this name, in which ``*`` stands for any text.

    Raises:
        ConfigurationError: An argument is bad.
    """

    expires: float | None
    state: tuple[str, ...] | None
    name: str | None

    def __init__(
        self,
        expires: Duration | None,
        *,
        state: str | Iterable[str] | None = None,
        name: str | None = None,
    ) -> None:
        rule = {"expires": expires, "state": state, "name": name}
        for key, read in zip(_KEYS, (parsing.lifetime, _states, _pattern), strict=True):
            object.__setattr__(self, key, _checked(key, read, rule))

    def __repr__(self) -> str:
        return _shown(vars(self))


class Fallback(NamedTuple):
    """Holds a lifetime that gives way to the rules, as the setting ``expires`` does.

    It is passed in the place of a write's own, and is for a task system's setting.
    """

    seconds: float | None


class Retention(tuple[Keep, ...]):
    """Holds the rules in order. ``otherwise`` is always the lifetime where none of them counts."""

    def _for_state(self, state: str, otherwise: float | None) -> Iterable[Keep]:
        for rule in self:
            if rule.state is not None:
                if state in rule.state:
                    yield rule
            elif state in _OUTCOMES or not outlasts(otherwise, rule.expires):
                yield rule

    def rule_for(self, state: str, name: str | None, otherwise: float | None) -> Keep | None:
        """Return the rule that counts for a record, if one does."""
        rules = self._for_state(state, otherwise)
        return next((rule for rule in rules if is_like(name, rule.name)), None)

    def lifetime(self, state: str, name: str | None, otherwise: float | None) -> float | None:
        """Return the lifetime of a record in this state, with this name or with none."""
        rule = self.rule_for(state, name, otherwise) if self else None
        return rule.expires if rule else otherwise

    def by_name(self, state: str, otherwise: float | None) -> ByName | None:
        """Return this state's lifetimes by name, or None if the name makes no difference."""
        named, rest = list[tuple[str, float | None]](), otherwise
        for rule in self._for_state(state, otherwise):
            if rule.name is None:
                rest = rule.expires
                break
            named.append((rule.name, rule.expires))
        return (*named, (None, rest)) if any(ttl != rest for _, ttl in named) else None


def _rule(given: Any) -> Keep:
    if isinstance(given, Keep):
        return given
    if not isinstance(given, Mapping):
        raise ValueError(f"expected a Keep, or a dict with expires, got {parsing.quoted(given)}")
    shown, rule = parsing.quoted(dict(given)), dict[str, Any]()
    for spelling, value in given.items():
        if (key := str(spelling).strip().lower()) not in _KEYS:
            hint = parsing.suggestion(key, _KEYS) or f" Known: {', '.join(_KEYS)}."
            raise ValueError(f"{shown} has the unknown key {spelling!r}.{hint}")
        if key in rule:
            raise ValueError(f"{shown} has {key} twice")
        rule[key] = value
    if "expires" not in rule:
        raise ValueError(f"{shown} lacks expires. Give a duration, or None (null) for ever")
    return Keep(**rule)


def read_retention(value: Any) -> Retention:
    """Return the rules in a list, a single rule, or the JSON of either."""
    if isinstance(value, str):
        try:
            value = list_or_dict(value)
        except ValueError as exc:
            raise ValueError(f"{exc}. Write it as {_EXAMPLE}") from None
    if value is None or (isinstance(value, str) and value.lower() in ("", "none", "null")):
        return Retention()
    if isinstance(value, Keep | Mapping):
        value = [value]
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"expected a list of rules such as {_EXAMPLE}, got {parsing.quoted(value)}. "
            "For one lifetime for every task, set expires"
        )
    rules = []
    for number, given in enumerate(value, 1):
        try:
            rules.append(_rule(given))
        except ValueError as exc:
            raise ValueError(f"rule {number}: {exc}") from None
    return Retention(rules)


def looks_like_rules(value: Any) -> bool:
    """Return whether a value is meant as rules, as against another program's ``retention=7d``."""
    if isinstance(value, str):
        return "{" in value and "expires" in value.lower()
    rules = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(r, Keep) or (isinstance(r, Mapping) and "expires" in r) for r in rules)
