"""Several workers write one worker's list of tasks, and none undoes what another has added."""

from unittest.mock import patch

import pytest

from result_backends._upkeep.roster import Member, Roster, RosterTask

OLD, NEW = RosterTask("", "old", 1), RosterTask("", "new", 2, "")
WORKER = Member(7, 60.0, "node", "process", (OLD,))


@pytest.fixture
def rosters(backend):
    """Give the worker's own roster and another worker's."""
    return Roster(backend.rb_engine, 60), Roster(backend.rb_engine, 60)


def listed(backend):
    """Return the worker as a sweep would find it, if it died now."""
    with patch("result_backends._upkeep.roster.living", return_value=set()):
        return Roster(backend.rb_engine, 60).silent().get(WORKER.holder)


@pytest.mark.parametrize("had_a_list", [False, True])
def test_a_late_list_does_not_replace_news_from_the_broker(backend, rosters, had_a_list):
    own, other = rosters
    assert not had_a_list or own.store_own(WORKER._replace(tasks=()))
    assert other.vouch_for(WORKER._replace(tasks=(NEW,)), list)
    assert not own.store_own(WORKER)
    assert listed(backend).tasks == (NEW,)
    assert own.store_own(WORKER._replace(tasks=(OLD, NEW)))
    assert listed(backend).tasks == (OLD, NEW)


@pytest.mark.parametrize("left", [None, WORKER._replace(sweeps=1)])
def test_a_sweep_does_not_drop_news_that_came_while_it_ran(backend, rosters, left):
    own, other = rosters
    assert own.store_own(WORKER)
    assert own.enrol(WORKER.holder)
    swept = listed(backend)
    assert other.vouch_for(WORKER._replace(tasks=(NEW,)), list)
    other.replace(WORKER.holder, swept, left)
    assert listed(backend) == WORKER._replace(tasks=(OLD, NEW))
    other.replace(WORKER.holder, listed(backend), left)
    assert listed(backend) == left


@pytest.mark.parametrize("seen", [None, WORKER])
def test_news_that_comes_while_a_worker_is_taken_off_puts_it_back(backend, rosters, seen):
    own, other = rosters
    assert not seen or own.store_own(seen)
    assert own.enrol(WORKER.holder)
    change, news = other._change, [WORKER._replace(tasks=(NEW,))]

    def after_news(**terms):
        assert not news or own.vouch_for(news.pop(), list)
        return change(**terms)

    with patch.object(other, "_change", after_news):
        other.replace(WORKER.holder, seen, None)
    assert NEW in listed(backend).tasks
