"""The contract suite must fail a broken store, and say what it could not check."""

import pytest

from tests.testing import broken_stores


def run(pytester, cls, *tests):
    names = (f"{broken_stores.__file__}::{cls}::{test}" for test in tests)
    return pytester.runpytest_subprocess(*names, "-rfs", "--noconftest", "-pno:cacheprovider")


@pytest.mark.parametrize(("store", "test"), broken_stores.CAUGHT_BY.items())
def test_a_broken_store_fails_the_contract(pytester, store, test):
    outcome = run(pytester, f"Test{store}", test, "test_unknown_queued_and_none_are_told_apart")
    outcome.assert_outcomes(failed=1, passed=1)
    outcome.stdout.fnmatch_lines(["E  *[aA]ssert*", f"FAILED *::{test.partition('[')[0]}*"])


def test_what_needs_a_second_backend_is_skipped_visibly_without_one(pytester):
    outcome = run(pytester, "TestWithOneFixture", "test_namespaces_keep_records_apart")
    outcome.assert_outcomes(skipped=1)
    outcome.stdout.fnmatch_lines(["SKIPPED *needs the fixture another_backend*"])
