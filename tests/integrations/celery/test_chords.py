"""Reports to a chord, made by hand so that their order and their faults can be chosen."""

import itertools
from unittest.mock import patch

import pytest
from celery.app.task import Context
from celery.canvas import Signature

from result_backends._groups import groups
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import expired, together
from tests.support.celery_tasks import echo


@pytest.fixture(params=["sqlite", "redis", "mongodb", "postgresql", "mariadb", "memory"])
def url(request, url_of):
    return "memory://" if request.param == "memory" else url_of(request.param)


@pytest.fixture
def sent():
    """The values that callbacks were sent with."""
    calls = []
    with patch.object(Signature, "delay", lambda signature, values: calls.append(values)):
        yield calls


def report(backend, index, group="g"):
    request = Context(id=f"{group}-{index}", group=group, group_index=index, chord=echo.s())
    backend.mark_as_done(request.id, index, request)


@pytest.mark.parametrize("expires", [0, 3600])
def test_repeated_reports_count_once(configured, url, sent, expires):
    backend = configured(url, result_expires=expires)
    report(backend, 2)  # before the size is known
    backend.set_chord_size("g", 3)
    for index in 0, 0, 2:
        report(backend, index)
    assert sent == []
    for index in 1, 1, 0, 2:
        report(backend, index)
    assert sent == [[0, 1, 2]]
    assert backend.store.count_by_state() == {"SUCCESS": 3}
    assert len(backend.store.list_tasks().items) == 3


def test_an_inner_chord_whose_members_share_an_index_keeps_its_order(configured, url, sent):
    backend = configured(url)
    results = [backend.app.AsyncResult(f"m{n}") for n in range(3)]
    backend.apply_chord(("g", results), echo.s().set(group_index=7))
    backend.set_chord_size("g", 3)
    for n in 2, 0, 1:
        backend.mark_as_done(
            f"m{n}", n, Context(id=f"m{n}", group="g", group_index=7, chord=echo.s())
        )
    assert sent == [[0, 1, 2]]


def test_members_that_finish_at_once_call_back_once(configured, url, sent):
    backend = configured(url)
    backend.set_chord_size("g", 100)
    together(100, lambda index: report(backend, index))
    assert sent == [list(range(100))]


def test_members_may_finish_further_apart_than_results_live(configured, url, sent):
    backend = configured(url, result_expires=0.1)
    backend.set_chord_size("g", 2)
    report(backend, 0)
    expired(backend.store, "g-0")
    backend.store.purge_expired()
    report(backend, 1)
    assert sent == [[0, 1]]


def test_a_chord_of_many_pages_keeps_every_value(configured, url, sent):
    backend = configured(url)
    backend.set_chord_size("g", 1001)
    for index in range(1000, -1, -1):
        request = Context(id=f"m{index}", group="g", group_index=index, chord=echo.s())
        backend.on_chord_part_return(request, "SUCCESS", index)
    assert sent == [list(range(1001))]


def test_each_reply_in_turn_can_be_lost(configured, url, sent):
    backend = configured(url)
    for cut in itertools.count():
        backend.set_chord_size(f"g{cut}", 2)
        report(backend, 0, f"g{cut}")
        with inject_failures(backend.store, after=cut, lose_reply=True) as failures:
            report(backend, 1, f"g{cut}")
        assert sent == [[0, 1]] * (cut + 1)
        if not failures.failed:
            break
    assert cut >= 8


def test_a_live_holder_keeps_its_claim_past_the_lease(configured, url, monkeypatch):
    monkeypatch.setattr(groups, "LEASE", 1.0)
    store = configured(url).store
    group = groups.Group(store.rb_engine, "g")
    group.set_size(1)
    with group.report("a", b"1"):
        store.mark_as_done("two leases", expires=2.0)
        expired(store, "two leases")
        assert group._claim(groups.digest("a")) is None
    assert group.report("a", b"1") is None


def test_a_report_costs_the_same_however_many_came_before(configured, url, sent):
    backend = configured(url)
    backend.set_chord_size("g", 1000)
    with inject_failures(backend.store, 0) as seen:
        for index in range(50):
            report(backend, index)
    assert seen.attempts == 50 * 3  # the result, the member, the size


def test_a_lease_that_lapses_in_an_outage_passes_to_no_other_member(configured, url):
    backend = configured(url).store
    group = groups.Group(backend.rb_engine, "g")
    group.set_size(2)
    assert group.report("b", b"b") is None  # its reply is lost, so it will report again
    assert group.report("a", b"a") is not None
    backend._delete([group._claim_id])  # as when no renewal gets through
    assert group.report("b", b"b") is None
    assert group.report("a", b"a") is not None
