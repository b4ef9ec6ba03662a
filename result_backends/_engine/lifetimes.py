"""Choosing a write's lifetime, from its own ``expires``, the rules and the record before it."""

from __future__ import annotations

from result_backends._config import parsing
from result_backends._model import PENDING, READY_STATES, RETRY, Record, time_to_live
from result_backends._model.lifetimes import ByName, longest, outlasts
from result_backends._retention import Fallback
from result_backends.meta import DEFAULT, Expires
from result_backends.settings import Settings

#: What a write says of its lifetime: its own, or one that gives way to the rules.
Wanted = Expires | Fallback

#: A running task's record lives for at least this many leases, so that it is there to be swept.
LEASES_IN_A_LIFE = 3
#: Seconds by which a stored lifetime may be off, since its times are rounded.
_ROUNDING = 0.001
#: Seconds by which the clock of a process that renewed a record may be ahead of ours.
_SKEW = 60.0
#: Seconds. A task that is due later than this never is.
_LONGEST_DELAY = 10 * 365 * 86400.0


def chosen(
    settings: Settings, wanted: Wanted, state: str, name: str | None
) -> tuple[float | None, ByName | None]:
    """Return a write's lifetime, and its ``Change.by_name`` if the stored name must decide."""
    if wanted is DEFAULT:
        otherwise = settings.expires
    elif isinstance(wanted, Fallback):
        otherwise = wanted.seconds
    else:
        try:
            return parsing.lifetime(wanted), None
        except ValueError as exc:
            raise ValueError(f"bad value for expires: {exc}") from None
    if name is None and (by_name := settings.retention.by_name(state, otherwise)):
        return longest(ttl for _, ttl in by_name), by_name
    return settings.retention.lifetime(state, name, otherwise), None


def stored(record: Record) -> float | None:
    """Return the time from a record's last write to its end."""
    return None if record.expires_at is None else (record.expires_at - record.updated_at) / 1e6


def past(life: float | None, delay: float) -> float | None:
    """Return the lifetime for a task that is due after a delay. A short one changes nothing."""
    return life + min(delay, _LONGEST_DELAY) if life and delay > life / 2 else life


def outlasts_its_state(settings: Settings, record: Record) -> bool:
    """Return whether a record has more time left than the settings give one in its state."""
    return outlasts(time_to_live(record), settings.lifetime(record.state, record.name))


def inherited(settings: Settings, record: Record) -> float | None:
    """Return the lifetime that a record's later writes have at the least, or 0.

    That is its own, if its writer asked for more than the settings give it. What a rule, a lease or
    a retry's delay gave to one state does not pass on to the next.
    """
    usual, life = settings.lifetime(record.state, record.name), stored(record)
    if usual is None or life is None:
        return 0 if usual is None else None
    if record.state == RETRY:
        return 0
    if (
        settings.retention
        and record.state != PENDING
        and (record.run or record.state in READY_STATES)
    ):
        # Renewals move its end and not its last write, so only the time that is left tells.
        for_lease = LEASES_IN_A_LIFE * record.run.lease / 1000 if record.run else 0
        return life if outlasts(time_to_live(record), max(usual, for_lease) + _SKEW) else 0
    return life if life > usual + _ROUNDING else 0


def at_ending(settings: Settings, record: Record, new_state: str, wanted: Wanted) -> Wanted:
    """Return the lifetime of a write that ends another writer's task.

    Unless it has its own, or a rule or a fallback gives one, the task keeps the one that it has.
    """
    if not (wanted is DEFAULT or isinstance(wanted, Fallback)):
        return wanted
    rules, life = settings.retention, stored(record)
    # A short rule for its last state is not meant for its end. Nor is a clock that was ahead.
    if rules.rule_for(record.state, record.name, settings.expires) or not outlasts(life, 0):
        life = longest([settings.expires, life])
    otherwise = life if wanted is DEFAULT else wanted.seconds
    if rule := rules.rule_for(new_state, record.name, otherwise):
        return longest([rule.expires, inherited(settings, record)])
    return otherwise
