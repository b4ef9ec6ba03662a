import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from result_backends import ConfigurationError, RetryPolicy, Schedule
from result_backends.retry import policy as module


class Flaky:
    """Raises its errors in turn, then returns."""

    def __init__(self, *errors):
        self.errors = errors
        self.calls = 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        if self.calls <= len(self.errors):
            raise self.errors[self.calls - 1]
        return args, kwargs


@pytest.fixture
def sleeps(monkeypatch):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(module, "time", SimpleNamespace(sleep=slept.append))
    monkeypatch.setattr(module, "asyncio", SimpleNamespace(sleep=sleep))
    return slept


@pytest.fixture(params=["sync", "async"])
def call(request, sleeps):
    def awaited(policy, flaky, /, *args, **kwargs):
        async def job(*args, **kwargs):
            return flaky(*args, **kwargs)

        return asyncio.run(policy.call_async(job, *args, **kwargs))

    return RetryPolicy.call if request.param == "sync" else awaited


def test_tries_counts_the_first_run_and_the_hook_runs_once(call, sleeps):
    told, flaky = [], Flaky(*(OSError(n) for n in range(9)))
    with pytest.raises(OSError, match="2") as raised:
        call(RetryPolicy(3, backoff=Schedule([60, 120, 300]), failed=told.append), flaky)
    assert (flaky.calls, sleeps, told) == (3, [60, 120], [raised.value])
    assert raised.value is flaky.errors[2]


def test_success_passes_arguments_and_skips_the_hook(call):
    told = []
    result = call(RetryPolicy(failed=told.append), Flaky(OSError()), 1, fun=2, self_=3)
    assert (result, told) == (((1,), {"fun": 2, "self_": 3}), [])


def test_the_budget_cuts_the_last_sleep_and_one_more_try_follows(call, sleeps):
    told, flaky = [], Flaky(*[OSError("down")] * 99)
    with pytest.raises(OSError, match="down"):
        call(RetryPolicy(None, backoff="1h", budget="150m", failed=told.append), flaky)
    assert sleeps == [3600, 3600, pytest.approx(1800, abs=30)]
    assert (flaky.calls, len(told)) == (4, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"retry_on": OSError},
        {"retry_on": [ConnectionError, KeyError]},
        {"retry_on": ConnectionError | KeyError},
        {"retry_on": lambda exc: "declined" not in str(exc)},
        {"give_up_on": ValueError},
        {"give_up_on": lambda exc: "declined" in str(exc)},
        {"retry_on": (OSError, ValueError), "give_up_on": {ValueError}},
    ],
)
def test_a_system_error_is_retried_and_a_business_error_is_not(call, options):
    told, flaky = [], Flaky(ConnectionError(), ValueError("declined"))
    with pytest.raises(ValueError, match="declined"):
        call(RetryPolicy(9, failed=told.append, **options), flaky)
    assert (flaky.calls, told) == (2, [flaky.errors[1]])


@pytest.mark.parametrize("part", ["retry_on", "give_up_on", "backoff", "failed"])
def test_a_broken_hook_is_logged_and_hides_nothing(call, caplog, part):
    with pytest.raises(OSError, match="down"):
        call(RetryPolicy(2, **{part: lambda _: 1 / 0}), Flaky(*[OSError("down")] * 2))
    assert "ZeroDivisionError" in caplog.text


def test_a_backoff_is_not_asked_about_the_last_failure(call, sleeps, caplog):
    with pytest.raises(KeyError):
        call(RetryPolicy(3, backoff=lambda n: [5, 7][n - 1]), Flaky(*[KeyError()] * 3))
    assert sleeps == [5, 7]
    assert "IndexError" not in caplog.text


def test_each_retry_is_logged_once_without_the_errors_text(call, caplog):
    call(RetryPolicy(backoff=2), Flaky(OSError("redis://:hunter2@host")))
    (message,) = caplog.messages
    assert message.endswith(": attempt 1 failed, retrying in 2.000 s: OSError")


def test_ctrl_c_is_neither_retried_nor_a_failure():
    told, flaky = [], Flaky(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        RetryPolicy(failed=told.append).call(flaky)
    assert (flaky.calls, told) == (1, [])


def test_cancelling_ends_a_sleep():
    async def main():
        failed = asyncio.Event()

        async def job():
            failed.set()
            raise OSError

        task = asyncio.create_task(RetryPolicy(backoff="1h").call_async(job))
        await failed.wait()
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


def test_decorates_functions_methods_and_coroutines():
    policy = RetryPolicy(backoff=0)

    class Client:
        @policy
        def get(self, flaky):
            """Kept."""
            return flaky()

        @policy
        async def fetch(self, flaky):
            return flaky()

    assert Client().get(Flaky(OSError())) == ((), {})
    assert asyncio.run(Client().fetch(Flaky(OSError()))) == ((), {})
    assert (Client.get.__doc__, inspect.iscoroutinefunction(Client.fetch)) == ("Kept.", True)


def test_an_async_hook_is_awaited_and_refused_where_it_cannot_be():
    told = []

    async def hook(exc):
        told.append(exc)

    policy, flaky = RetryPolicy(1, failed=hook), Flaky(KeyError())
    with pytest.raises(TypeError, match="failed hook is a coroutine function"):
        policy.call(flaky)
    with pytest.raises(KeyError):
        asyncio.run(policy.call_async(lambda: asyncio.to_thread(flaky)))
    assert told == [flaky.errors[0]]


def test_threads_that_share_a_policy_count_their_own_tries():
    jobs = [Flaky(OSError(), OSError()) for _ in range(50)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(RetryPolicy(3, backoff=0.001).call, jobs))
    assert [job.calls for job in jobs] == [3] * 50


def test_what_could_never_be_retried_is_refused():
    policy = RetryPolicy()
    with pytest.raises(TypeError, match="call_async"):
        policy.call(partial(asyncio.sleep, 0))
    with pytest.raises(TypeError, match="only once"):
        asyncio.run(policy.call_async(asyncio.sleep(0)))
    with pytest.raises(TypeError, match="generator"):
        policy(lambda: (yield))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tries": 0}, "tries: the first run counts"),
        ({"tries": 2.5}, "tries: expected a whole number"),
        ({"tries": print}, "with parentheses"),
        ({"budget": -1}, "budget: expected a duration"),
        ({"backoff": "obann"}, "Did you mean 'oban'"),
        ({"retry_on": "OSError"}, "retry_on: expected subclasses of Exception"),
        ({"retry_on": OSError()}, "retry_on: expected subclasses of Exception"),
        ({"give_up_on": int}, "give_up_on: expected subclasses of Exception"),
        ({"retry_on": asyncio.sleep}, "plain function"),
        ({"failed": "alert"}, "failed: expected a function"),
    ],
)
def test_a_bad_policy_is_refused_when_made(options, message):
    with pytest.raises(ConfigurationError, match=message):
        RetryPolicy(**options)
