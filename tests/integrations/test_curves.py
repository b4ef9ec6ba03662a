import pickle
import random
from datetime import UTC, datetime, timedelta

import pytest

from result_backends import (
    Backend,
    ConfigurationError,
    Exponential,
    Linear,
    ObanBackoff,
    Polynomial,
    RetryPolicy,
    Schedule,
)
from result_backends.retry import backoff
from result_backends.testing import inject_failures
from tests.integrations import curves_app as celery_app
from tests.integrations.curves_app import CURVES
from tests.support.workers import PATIENCE, worker

each_curve = pytest.mark.parametrize(("curve", "ranges"), CURVES, ids=[str(c) for c, _ in CURVES])


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr(backoff, "_random", random.Random(1))


@each_curve
def test_draws_fill_the_stated_range(curve, ranges):
    assert [curve.bounds(n) for n in (1, 2, 3, 4)] == ranges
    for n, (least, most) in enumerate(ranges, 1):
        draws = [curve(n) for _ in range(500)]
        margin = (most - least) / 20
        assert least <= min(draws) <= least + margin
        assert most - margin <= max(draws) <= most


@pytest.mark.parametrize(
    ("attempt", "seconds", "clock"),
    [
        (1, (17, 18), ("0:00:17", "0:00:18")),
        (5, (47, 51), ("0:00:47", "0:00:51")),
        (10, (1_039, 1_142), ("0:17:19", "0:19:02")),
        (15, (32_783, 36_061), ("9:06:23", "10:01:01")),
        (20, (1_048_591, 1_153_450), ("12 days, 3:16:31", "13 days, 8:24:10")),
    ],
)
def test_oban_matches_its_table_in_whole_seconds(attempt, seconds, clock):
    curve = ObanBackoff()
    assert curve.bounds(attempt) == seconds
    assert tuple(str(timedelta(seconds=s)) for s in curve.bounds(attempt)) == clock
    assert all(curve(attempt) in range(seconds[0], seconds[1] + 1) for _ in range(500))


def test_oban_stretches_over_more_than_20_attempts_and_rounds_halves_up():
    assert ObanBackoff(100).bounds(50) == ObanBackoff().bounds(10)
    assert ObanBackoff(100).bounds(1) == (16, 17)
    assert ObanBackoff(40).bounds(5) == ObanBackoff().bounds(3)
    assert ObanBackoff(5).bounds(5) == ObanBackoff().bounds(5)


def test_polynomial_stays_under_its_cap():
    curve = Polynomial(maximum="10m")
    assert [curve.bounds(n) for n in (4, 5)] == [(271, 301), (600, 600)]
    assert Polynomial(maximum=280).bounds(4) == (271, 280)


@pytest.mark.parametrize(
    ("curve", "most"),
    [(Exponential(), 10), (Linear(), 30), (ObanBackoff(), 1_153_450), (Polynomial(), 86_400)],
)
def test_no_count_of_failures_overflows(curve, most):
    assert curve.bounds(10**9)[1] == most


def test_delays_may_be_text_or_timedeltas():
    expected = Schedule([60, 120, 300])
    assert Schedule(["1m", timedelta(minutes=2), 300]) == Schedule("60, 2m,300") == expected
    assert Schedule(iter([60, 120, 300])) == pickle.loads(pickle.dumps(expected))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Schedule([]), "Schedule delays: expected a list"),
        (lambda: Schedule(60), "Schedule delays: expected a list"),
        (lambda: Schedule([1, -1]), "not negative"),
        (lambda: Exponential(jitter=0.5), "Exponential jitter: expected true or false"),
        (lambda: Linear(maximum="soon"), "Linear maximum"),
        (lambda: Backend.from_url("memory://", backoff=RetryPolicy()), "not a RetryPolicy"),
        (lambda: ObanBackoff(2.5), "whole number"),
        (lambda: Backend.from_url("memory://?backoff=obann"), "Did you mean 'oban'"),
    ],
)
def test_a_bad_curve_is_refused_when_made(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


def test_counting_from_0_as_celery_does_is_explained():
    with pytest.raises(ValueError, match=r"retries \+ 1"):
        Schedule([1, 2])(0)


@each_curve
def test_as_a_backends_backoff(curve, ranges):
    backend = Backend.from_url("memory://", backoff=curve, call_timeout=None)
    with inject_failures(backend, 4) as seen:
        assert backend.mark_as_done("t")
    for slept, (least, most) in zip(seen.sleeps, ranges, strict=True):
        assert least <= slept <= most


def test_a_schedule_in_a_url():
    backend = Backend.from_url("memory://?backoff=1,2s,5")
    with inject_failures(backend, 4) as seen:
        backend.get_task_meta("t")
    assert seen.sleeps == [1, 2, 5, 5]


def test_as_the_countdown_of_a_real_celery_retry(configure, log):
    configure("memory://")
    app = celery_app.build()
    command = "celery", "-A", "tests.integrations.curves_app:worker_app", "worker", "--pool", "solo"
    with worker(log, *command, "--without-mingle"), app, app.connection() as connection:
        parked = connection.SimpleQueue("parked", no_ack=True)
        for index, (_, ranges) in enumerate(CURVES):
            for retries, (least, most) in enumerate(ranges):
                before = datetime.now(UTC)
                app.send_task("flaky", [index], retries=retries)
                headers = parked.get(timeout=PATIENCE).headers
                after = datetime.now(UTC)
                due = datetime.fromisoformat(headers["eta"]) if headers["eta"] else after
                assert headers["retries"] == retries + 1
                assert before + timedelta(seconds=least) <= due <= after + timedelta(seconds=most)
