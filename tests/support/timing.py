"""Checking promised timeouts on a machine that may be busy."""

from time import monotonic

HASTY = {"call_timeout": 0.2, "attempt_timeout": 0.3}
_SLACK = 1.0


def timed(call, *args):
    """What the call returned or raised, and the seconds that it took."""
    start = monotonic()
    try:
        outcome = call(*args)
    except Exception as exc:
        outcome = exc
    return outcome, monotonic() - start


def on_time(run, promised=None):
    """``run`` returns seconds. A busy machine makes one run late; a fault of ours makes all."""
    limit = (promised or sum(HASTY.values())) + _SLACK
    late = []
    while (seconds := run()) > limit:
        late.append(seconds)
        assert len(late) < 3, f"took {late} s, over {limit} s"
