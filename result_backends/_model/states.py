"""The standard states of a task."""

PENDING = "PENDING"
STARTED = "STARTED"
RETRY = "RETRY"
SUCCESS = "SUCCESS"
FAILURE = "FAILURE"
REVOKED = "REVOKED"
READY_STATES = frozenset({SUCCESS, FAILURE, REVOKED})
STATES = READY_STATES | {PENDING, STARTED, RETRY}

#: Celery's ``AbortableTask`` is asked to stop with this state.
ABORTED = "ABORTED"
#: A Celery task that ends without an outcome, or is dropped from its chain, has this state.
IGNORED = "IGNORED"
#: A task in one of these states neither waits nor runs.
ENDED_STATES = READY_STATES | {IGNORED}
#: The states that ask a running task to stop.
CANCELLED_STATES = frozenset({REVOKED, ABORTED})
#: The state of a stored value that is no record of ours.
UNREADABLE = "UNREADABLE"
