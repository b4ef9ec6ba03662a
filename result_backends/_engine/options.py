"""``CallOptions``: how long and how hard one call tries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from result_backends.settings import Settings

#: Seconds of retries for a call that has something better to do than to wait.
BRIEFLY = 2.0


class Need(Enum):
    """Says how much a worker needs a call to succeed.

    Under any of these, a store that refuses a login or is full counts as down.
    """

    #: STARTED, progress and the like are retried briefly, and the task goes on without them.
    OPTIONAL = auto()
    #: A task's outcome is retried as the settings say, and then goes to the spool.
    OUTCOME = auto()
    #: A chord's step is retried without limit, since nothing can make up for it later.
    ESSENTIAL = auto()


@dataclass(frozen=True)
class CallOptions:
    """Says how a call differs from what the settings say."""

    #: Retry settings by name, such as ``max_retries``.
    retry: Mapping[str, Any] = field(default_factory=dict)
    #: Seconds that replace ``call_timeout``, and that bound each attempt too.
    deadline: float | None = None
    need: Need | None = None
    #: The states that are final for these calls, in place of the setting.
    final_states: frozenset[str] | None = None

    def over(self, base: CallOptions) -> CallOptions:
        """Return these options, with those of ``base`` wherever they say nothing."""
        if base is DEFAULT_OPTIONS:
            return self
        has_own_limit = self.deadline is not None or "call_timeout" in self.retry
        deadline = self.deadline if has_own_limit else base.deadline
        final = base.final_states if self.final_states is None else self.final_states
        return CallOptions({**base.retry, **self.retry}, deadline, self.need or base.need, final)

    def applied_to(self, settings: Settings) -> Settings:
        """Return the settings under these options. Raises ``ConfigurationError`` for a bad one."""
        if self.retry:
            settings = settings.overridden(self.retry)
        if self.final_states is not None:
            settings = replace(settings, final_states=self.final_states)
        if self.deadline is None:
            return settings
        attempt_timeout = min(self.deadline or settings.attempt_timeout, settings.attempt_timeout)
        return replace(settings, call_timeout=self.deadline, attempt_timeout=attempt_timeout)


DEFAULT_OPTIONS = CallOptions()
OPTIONAL = CallOptions(need=Need.OPTIONAL)
#: For a call that a task can do without. It is brief even where there is no spool.
BRIEF = CallOptions({"call_timeout": BRIEFLY}, need=Need.OPTIONAL)
OUTCOME = CallOptions(need=Need.OUTCOME)
ESSENTIAL = CallOptions(need=Need.ESSENTIAL)
