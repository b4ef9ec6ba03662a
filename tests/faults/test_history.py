"""The checker, on histories small enough to judge by eye."""

import pytest

from tests.support.history import Step, violations

A, B, NOTHING = ("SUCCESS", "a"), ("FAILURE", "b"), ("PENDING", None)


def write(start, end, record, accepted=True):
    return Step("write", "t", start, end, *record, accepted)


def read(start, end, record):
    return Step("read", "t", start, end, *record)


def rules(steps, stored, **options):
    return {rule for rule, _ in violations(steps, {"t": stored}, **options)}


def test_overlapping_calls_may_take_effect_in_either_order():
    steps = [write(0, 5, A), write(1, 2, B, False), write(1, 6, ("STARTED", "s"))]
    assert rules([*steps, read(4, 7, NOTHING), read(3, 4.5, A), read(8, 9, A)], A) == set()


@pytest.mark.parametrize(
    ("steps", "stored", "rule"),
    [
        ([write(0, 3, A), write(1, 2, B)], A, "not one winner"),
        ([write(0, 1, A, False)], A, "not one winner"),
        ([write(0, 1, A)], NOTHING, "an acknowledged write is missing"),
        ([write(0, 1, ("STARTED", "s"))], NOTHING, "an acknowledged write is missing"),
        ([write(0, 1, A), read(2, 3, NOTHING)], A, "a final state changed"),
        ([write(0, 1, A), write(2, 3, ("STARTED", "s"))], A, "a final state changed"),
        ([write(0, 9, A), read(1, 2, A), read(3, 4, NOTHING)], A, "a final state changed"),
        ([write(0, 1, A), Step("wait", "t", 0)], A, "a wait did not end"),
        ([Step("read", "t", 0, 1, error="BackendGetMetaError")], NOTHING, "a call failed"),
    ],
)
def test_each_broken_promise_is_named(steps, stored, rule):
    assert rule in rules(steps, stored)


def test_dirty_reads_excuse_only_a_write_still_in_flight():
    undone = [write(0, 9, B, False), read(1, 2, B), write(3, 4, A)]
    assert rules(undone, A) == {"a final state changed"}
    assert rules(undone, A, dirty_reads=True) == set()
    assert rules([*undone, read(10, 11, B)], A, dirty_reads=True) == {"a final state changed"}
