"""Short, seeded searches. docs/development.md says how to run a long one."""

from contextlib import ExitStack

import pytest

pytest.importorskip("celery")
pytest.importorskip("fsspec")
pytest.importorskip("greenlet")

from tests.simulation.machine import FLEET, Report, RuleBroken, search
from tests.simulation.model import RULES
from tests.simulation.mutants import MUTANTS
from tests.simulation.resuming import ONCE
from tests.simulation.stores import SERVERS, open_store

ANY_VIOLATION = "."
SLOW_MUTANTS = "attempts_have_no_order", "a_runs_writes_have_no_order"
SLOW_MUTANTS += tuple(name for name, m in MUTANTS.items() if m.features.get("runners") == FLEET)


def slow_if(is_slow, name):
    return pytest.param(name, marks=[pytest.mark.slow] * is_slow)


def rules_met(report):
    return {rule for rule in RULES if report.checked[rule]}


def test_no_rule_is_broken():
    report = search(seed=0, runs=30, report=Report(), stop_at=ANY_VIOLATION)
    assert rules_met(report) >= {"final", "arrives", "run-order", "fence", "healthy", "expiry"}


def test_no_rule_is_broken_by_whole_workers():
    report = search(seed=0, runs=15, report=Report(), stop_at=ANY_VIOLATION, runners=FLEET)
    assert rules_met(report) >= {"cancel", "ends", "arrives", "healthy", "view", "sender", "expiry"}


def test_no_rule_is_broken_by_steps():
    report = search(seed=0, runs=10, report=Report(), stop_at=ANY_VIOLATION, resumes=True)
    assert rules_met(report) >= {rule for rule in RULES if rule.startswith("step ")}


def test_no_rule_is_broken_by_once():
    report = search(0, 8, Report(), stop_at=ANY_VIOLATION, resumes=True, runners=ONCE)
    assert rules_met(report) >= {rule for rule in RULES if rule.startswith("key ")}


@pytest.mark.parametrize("name", [slow_if(name in SERVERS, name) for name in ("sqlite", *SERVERS)])
def test_no_rule_is_broken_on_a_real_store(name):
    with ExitStack() as stack:
        store = open_store(name, stack)
        report = search(seed=0, runs=8, report=Report(), store=store, stop_at=ANY_VIOLATION)
    assert rules_met(report) >= {"final", "arrives", "run-order", "read"}


@pytest.mark.parametrize("name", [slow_if(name in SERVERS, name) for name in ("sqlite", *SERVERS)])
def test_no_rule_is_broken_by_steps_or_once_on_a_real_store(name):
    with ExitStack() as stack:
        store = open_store(name, stack)
        report = search(1, 3, Report(), store, ANY_VIOLATION, resumes=True, runners=ONCE)
    assert rules_met(report) >= {"step value", "step stored", "key value"}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", [slow_if(name in SLOW_MUTANTS, name) for name in MUTANTS])
def test_the_search_finds_a_fault(name, monkeypatch):
    """The search ends at its first find. Its limit is far above the runs that one needs."""
    mutant = MUTANTS[name]
    mutant.apply(monkeypatch)
    with pytest.raises(RuleBroken):
        search(seed=0, runs=1000, report=Report(), stop_at=mutant.violation, **mutant.features)
