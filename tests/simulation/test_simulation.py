"""A short, seeded search. The package's docstring says how to run a long one."""

import pytest

pytest.importorskip("celery")
pytest.importorskip("fsspec")
pytest.importorskip("greenlet")

from tests.simulation.machine import Report, RuleBroken, search
from tests.simulation.model import RULES

#: The rules that the library does not keep yet, as patterns of their violations.
KNOWN = [
    *("run-order", "attempt-order", "stuck", "forget", "recreated"),
    "arrives: spooled .* was refused",  # where another machine's clock is ahead
    "healthy: TaskStuck .* of (claim|leased tracker) run",  # after a held-back marker lands
    "read: found the offloaded result",  # of a refused write, whose held-back copy then lands
]
#: For each known fault: its violation, and the features that it needs. All else is random.
FAULTS = {
    "a late RETRY replaces the next attempt's FAILURE": (
        "attempt-order: RETRY of celery run replaced FAILURE",
        {"runners": ("celery",), "final_states": ("SUCCESS",)},
    ),
    "a late STARTED replaces its own run's FAILURE": (
        "run-order: STARTED of .* replaced FAILURE",
        {"runners": ("tracker",), "final_states": ("SUCCESS",)},
    ),
    "a sweep's TaskStuck refuses a spooled outcome": (
        "stuck: spooled",
        {
            "runners": ("plain", "tracker"),
            "spool": "named",
            "final_states": ("SUCCESS", "FAILURE", "REVOKED"),
        },
    ),
    "a forgotten outcome lands on a new claim": (
        "recreated: spooled .* replaced STARTED of claim",
        {"runners": ("plain", "claim"), "spool": "named"},
    ),
}


def test_no_other_rule_is_broken():
    report = search(seed=0, runs=100, report=Report(), stop_at=f"(?!{'|'.join(KNOWN)})")
    assert report.runs >= 100
    assert {"final", "arrives", "run-order", "fence", "healthy", "search", "expiry"} <= {
        rule for rule in RULES if report.checked[rule]
    }


@pytest.mark.slow
@pytest.mark.xfail(strict=True, raises=RuleBroken, reason="writes are not yet ordered")
@pytest.mark.parametrize("fault", FAULTS)
def test_random_moves_do_not_lead_to(fault):
    """The search ends at its first find. The limit is so high that chance cannot miss one."""
    violation, features = FAULTS[fault]
    search(seed=0, runs=1000, report=Report(), stop_at=violation, **features)
