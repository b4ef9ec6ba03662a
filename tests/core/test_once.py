"""What ``once`` and ``step`` take, what they refuse, and how they compare arguments."""

import asyncio
import enum
import inspect
import json
import os
import pickle
import subprocess
import sys
import threading
import uuid
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sqlalchemy as sa
from celery.exceptions import Retry
from pydantic import BaseModel, SecretStr
from sqlalchemy import orm
from starlette.datastructures import QueryParams

from result_backends import (
    AsyncBackend,
    Backend,
    EncodeError,
    KeyConflict,
    TaskRevoked,
    TaskStuck,
    Tracker,
    current_task,
)
from result_backends._engine.proxy import BackendProxy
from result_backends._journal import steps
from result_backends._runs import claiming
from result_backends._runtime import clock
from result_backends.codec.fingerprints import fingerprint
from result_backends.testing import fake_task
from result_backends.testing.contract.helpers import PATIENCE, eventually
from tests.support import ROOT


@pytest.fixture
def backend(opened):
    return opened("memory://")


@dataclass
class Receipt:
    cents: int


class Order:
    def __init__(self, cents):
        self._cents, self.itself = cents, self


class Login(BaseModel):
    password: SecretStr


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


def test_the_id_is_the_functions_name_and_the_key(backend):
    tidy = backend.once(key=str)(os.path.normpath)
    assert (tidy("a//b"), tidy.__name__) == ("a/b", "normpath")
    assert backend.get_task_meta("posixpath.normpath:a//b").result == "a/b"


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        (None, TypeError, "a string, an integer or a UUID, not NoneType"),
        (True, TypeError, "not bool"),
        (1.5, TypeError, "not float"),
        (("a", 1), TypeError, "not tuple"),
        (" ", ValueError, "is blank"),
        ("x" * 252, ValueError, "the key of job has 1 to 251 characters, not 252"),
    ],
)
def test_a_key_that_cannot_be_an_id_is_refused(backend, key, error, words):
    with pytest.raises(error, match=words):
        backend.once(key=lambda: key, name="job")(lambda: pytest.fail("it ran"))()


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"key": "id"}, "key is a plain function"),
        ({"lease": 0}, "bad value for lease"),
        ({"timeout": "soon"}, "bad value for timeout"),
        ({"expires": -1}, "bad value for expires"),
        ({"name": ""}, "a name has 1 to"),
        ({}, "a lambda has no name"),
    ],
)
def test_bad_terms_are_refused_where_the_function_is_defined(backend, terms, words):
    with pytest.raises((TypeError, ValueError), match=words):
        backend.once(**{"key": str, **terms})(lambda _: None)


def test_a_value_that_cannot_be_stored_is_an_error_and_the_next_call_runs_again(backend):
    values = [1, object()]
    job = backend.once(key=str, name="job")(lambda _: values.pop())
    with pytest.raises(EncodeError, match="'job:a': the type object is not storable"):
        job("a")
    assert (backend.get_task_meta("job:a").status, job("a")) == ("FAILURE", 1)


def test_the_runner_gets_the_same_form_as_later_callers(backend):
    plain = backend.once(key=int, name="plain")(lambda cents: Receipt(cents))
    typed = backend.once(key=int, name="typed", returns=Receipt)(lambda cents: Receipt(cents))
    assert [plain(5), plain(5), typed(5), typed(5)] == [{"cents": 5}] * 2 + [Receipt(5)] * 2


def test_a_call_of_itself_with_its_own_key_is_an_error(backend):
    @backend.once(key=int, name="there")
    def there(number):
        return back(number)

    @backend.once(key=int, name="back")
    def back(number):
        return there(number - 1) if number > 1 else there(1) if number else "done"

    @AsyncBackend(backend).once(key=int)
    async def awaited(number):
        return await asyncio.create_task(awaited(number))

    assert there(0) == "done"
    for call in lambda: there(3), lambda: asyncio.run(awaited(1)):
        with pytest.raises(RuntimeError, match=":1' has called itself with its own key"):
            call()


def test_after_an_error_the_next_call_resumes_and_other_arguments_still_conflict(backend):
    calls = []

    @backend.once(key=lambda order, cents: order)
    def charge(order, cents):
        current_task().step("pay", calls.append, cents)
        return 1 // (current_task().attempt - 1)

    with pytest.raises(ZeroDivisionError):
        charge("a", 5)
    with pytest.raises(KeyConflict):
        charge("a", 6)
    assert (charge("a", 5), calls) == (1, [5])


def test_a_runner_whose_task_is_swept_or_forgotten_does_not_run_twice(backend):
    calls = []

    @backend.once(key=str, name="job")
    def job(how):
        calls.append(how)
        if how == "swept":
            backend.mark_as_failure("job:swept", TaskStuck())
        else:
            backend.forget("job:forgotten")
        return how

    assert job("swept") == backend.get_task_meta("job:swept").result == "swept"
    with pytest.raises(TaskRevoked, match="was forgotten while it ran"):
        job("forgotten")
    assert calls == ["swept", "forgotten"]


def test_a_waiter_takes_over_from_a_runner_that_is_cancelled(backend):
    @backend.once(key=str, lease=0.6)
    async def job(key):
        if current_task().attempt == 1:
            begun.set()
            await asyncio.Event().wait()
        return "second"

    async def main():
        runner = asyncio.create_task(job("a"))
        await begun.wait()
        waiter = asyncio.create_task(job("a"))
        runner.cancel()
        return await waiter

    begun = asyncio.Event()
    assert asyncio.run(main()) == "second"


def test_a_value_is_kept_for_expires_whatever_is_final(opened):
    backend, calls = opened("memory://", final_states=[]), []
    job = backend.once(key=str, name="job", expires=1)(calls.append)
    assert (job("a"), job("a"), calls) == (None, None, ["a"])
    eventually(lambda: not backend.get_task_meta("job:a").exists)
    assert (job("a"), calls) == (None, ["a", "a"])


def test_a_function_on_a_proxy_follows_the_tenant_of_each_call():
    stores, now = {name: Backend.from_url("memory://") for name in "ab"}, ["a"]
    proxy = BackendProxy(SimpleNamespace(public=stores["a"], of=lambda _: stores[now[0]]))
    report = proxy.once(key=str, name="report")(lambda _: now[0])
    assert report("may") == "a"
    now[0] = "b"
    assert report("may") == "b"


def digest(**arguments):
    return fingerprint("t", inspect.signature(lambda **_: 0).bind(**arguments))


class Cart:
    def __init__(self, cents, is_summed=False):
        self.cents = cents
        assert not is_summed or self.total == cents

    @cached_property
    def total(self):
        return self.cents

    def pay(self):
        pass


@dataclass
class Stamped:
    cents: int
    at: int = field(compare=False)


NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("one", "equal", "other"),
    [
        ({"a": 1, "b": [2]}, {"b": (2,), "a": 1}, {"a": [2], "b": 1}),
        (Decimal("5.10"), 5.1, Decimal("51")),
        (100, 100.0, "100"),
        (0, -0.0, False),
        (["ab", "c"], ["ab", "c"], ["a", "bc"]),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2))), NOON.replace(tzinfo=None)),
        (date(2026, 1, 2), date(2026, 1, 2), date(2026, 1, 3)),
        (uuid.UUID(int=1), uuid.UUID(int=1), uuid.UUID(int=2)),
        (Receipt(1), Receipt(1), Receipt(2)),
        (Order(1), Order(1), Order(2)),
        (SimpleNamespace(a=1, b=2), SimpleNamespace(b=2, a=1), SimpleNamespace(a=1, b=3)),
        (Login(password="a"), Login(password="a"), Login(password="b")),
        (Colour.RED, Colour.RED, enum.Enum("Wine", {"RED": "red"}).RED),
        (QueryParams("a=1&a=9"), QueryParams("a=1&a=9"), QueryParams("a=2&a=9")),
        (Cart(1), Cart(1, is_summed=True), Cart(2)),
        (Cart(1).pay, Cart(1).pay, Cart(2).pay),
        (json.dumps, json.dumps, pickle.dumps),
        (Stamped(1, 1), Stamped(1, 2), Stamped(2, 1)),
        (10**40, Decimal("1e40"), Decimal("1e999999999")),
        (Fraction(1, 3), Fraction(2, 6), Fraction(1, 4)),
        (Path("a"), Path("a/"), Path("b")),
        (range(10**18), range(10**18), range(5)),
        (np.arange(3), np.arange(3), np.arange(1, 4)),
        (int, int, str),
    ],
)
def test_arguments_are_compared_by_value(one, equal, other):
    first, second, third = (digest(x=each) for each in (one, equal, other))
    assert first == second != third


def test_a_saved_row_is_compared_by_its_primary_key():
    class Base(orm.DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        status: orm.Mapped[str] = orm.mapped_column(default="new")

    Base.metadata.create_all(engine := sa.create_engine("sqlite://"))
    with orm.Session(engine) as session:
        session.add_all(rows := [Row(id=1), Row(id=2)])
        session.commit()
        before = [digest(order=row) for row in rows]
        rows[0].status = "paid"
        assert digest(order=rows[0]) == before[0] != before[1]
    engine.dispose()


def test_every_process_has_the_same_fingerprint():
    source = (
        "import inspect; from result_backends.codec.fingerprints import fingerprint\n"
        "call = inspect.signature(lambda x: 0).bind([{*'abcdefg'}, dict.fromkeys({*'hijk'})])\n"
        "print(fingerprint('t', call))"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", source], cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(printed) == 1


def test_an_argument_that_cannot_be_compared_is_refused_unless_it_is_left_out(backend):
    class Shop:
        def __init__(self):
            self.lock = threading.Lock()

        @backend.once(key=lambda self, order, *_: order)
        def charge(self, order, client=None, _client=None):
            return order

    with pytest.raises(TypeError, match=r"argument 'client' .* name the parameter _client"):
        Shop().charge("a", Shop())
    with pytest.raises(TypeError, match="<lambda> has no name of its own"):
        Shop().charge("a", lambda: 1)
    assert Shop().charge("a", _client=Shop()) == Shop().charge("a") == "a"


def test_a_function_may_gain_a_parameter_that_has_a_default(backend):
    once = backend.once(key=lambda order: order, name="charge")
    before, after = (
        once(lambda cents, order: 1),
        once(lambda cents, order, tip=0, *more, **others: 2),
    )
    assert before(5, "a") == after(5, "a") == after(5, "a", tip=0.0, _session=sys.stdin) == 1
    with pytest.raises(KeyConflict):
        after(5, "a", tip=1)


@pytest.mark.parametrize(
    "key", [lambda b, a: b, lambda b: b, lambda **k: k["b"], lambda x, y: y, lambda *p: p[1]]
)
def test_a_key_takes_its_arguments_by_name_or_else_by_place(backend, key):
    backend.once(key=key, name="job")(lambda a, b: None)("first", b="second")
    assert backend.get_task_meta("job:second").ready


def test_no_output_shows_the_digest_of_the_arguments(backend):
    backend.once(key=lambda card: card, name="unlock")(lambda card, pin: None)("a", 1234)
    meta = backend.get_task_meta("unlock:a")
    assert meta.extra["arguments_digest"] not in meta.to_json()


def test_a_runner_that_is_stopped_by_a_lost_claim_goes_on_if_nobody_else_does(backend):
    @backend.once(key=str, name="job")
    def job(key):
        task = current_task()
        first = task.step("first", int, task.attempt)
        if task.attempt == 1:
            backend.mark_as_failure("job:a", TaskStuck(), extra={"attempt": 1})
        return first, task.step("second", int, task.attempt)

    assert job("a") == (1, 2)


@pytest.mark.parametrize("during", ["its claim", "a step on a thread"])
def test_a_cancelled_call_leaves_nothing_half_done(backend, monkeypatch, during):
    begun, may_end, calls = threading.Event(), threading.Event(), []

    def held(when, fun, *args):
        if when == during:
            begun.set()
            assert may_end.wait(PATIENCE)
        return fun(*args)

    @backend.once(key=str, timeout=PATIENCE, lease=600)
    async def charge(key):
        return await current_task().step_async("pay", held, "a step on a thread", calls.append, key)

    async def main():
        call = asyncio.create_task(charge("a"))
        await asyncio.to_thread(begun.wait, PATIENCE)
        call.cancel()
        asyncio.get_running_loop().call_soon(may_end.set)
        with pytest.raises(asyncio.CancelledError):
            await call
        await charge("a")

    monkeypatch.setattr(claiming, "claim_over", partial(held, "its claim", claiming.claim_over))
    asyncio.run(main())
    assert calls == ["a"]


def test_steps_keep_alive_a_record_that_has_no_lease(opened, monkeypatch):
    backend, now = opened("memory://", expires=100, final_states=[]), [0]
    for name, unit in ("now", 10**6), ("monotonic", 1):
        start = getattr(clock, name)()
        monkeypatch.setattr(clock, name, lambda start=start, unit=unit: start + now[0] * unit)

    def job(fun):
        for number in range(8):
            current_task().step(str(number), fun)
        raise ConnectionError

    Tracker(backend).run("t", job, lambda: now.insert(0, now[0] + 30))
    assert Tracker(backend).run("t", job, pytest.fail).error_type == "ConnectionError"


def test_two_scripts_share_no_value_and_one_shares_it_with_its_import(tmp_path):
    for name in "invoices", "reminders":
        (tmp_path / f"{name}.py").write_text(
            "import os; from result_backends import Backend\n"
            "@Backend.from_url('sqlite:///r.db').once(key=str)\n"
            "def main(day): return os.getpid()\n"
            "print(main('today'))"
        )
    first, other, *again = (
        subprocess.check_output([sys.executable, *arguments], cwd=tmp_path)
        for arguments in (["invoices.py"], ["reminders.py"], ["-minvoices"], ["-cimport invoices"])
    )
    assert (first != other, again) == (True, [first, first])


def test_a_frozen_self_is_compared(backend):
    @dataclass(frozen=True)
    class Account:
        owner: str

        @backend.once(key=lambda month: month)
        def bill(self, month):
            return self.owner

    assert Account("a").bill("may") == Account("a").bill("may") == "a"
    with pytest.raises(KeyConflict):
        Account("b").bill("may")


def test_celerys_retry_reaches_no_other_caller(backend):
    @backend.once(key=str, name="job")
    def job(key):
        if current_task().attempt == 1:
            raise Retry
        return "second"

    with pytest.raises(Retry):
        job("a")
    assert (backend.get_task_meta("job:a").ready, job("a")) == (False, "second")


def test_a_steps_name_is_used_once_in_an_attempt():
    with fake_task() as task:
        task.step("pay", int)
        with pytest.raises(ValueError, match="has had a step 'pay' in this attempt"):
            task.step("pay", pytest.fail)


def test_a_step_refuses_what_it_cannot_run():
    async def pay():
        pytest.fail("it ran")

    with fake_task() as task:
        for arguments, words in [
            (("pay", pay), "await step_async instead"),
            (("pay", 5), "expected a function, got int"),
            ((pay, 5), "a step's name is a string"),
        ]:
            with pytest.raises(TypeError, match=words):
                task.step(*arguments)
        assert task.step("pay", dict, name="n", fun="f") == {"name": "n", "fun": "f"}


def test_the_first_run_gets_the_stored_form_of_a_step(opened):
    def redact(name, value):
        return {**value, "card": "***"} if isinstance(value, dict) and "card" in value else value

    with opened("memory://", redact=redact).claim("t") as run:
        assert run.step("receipt", Receipt, 5) == {"cents": 5}
        assert run.step("pay", dict, card="4242") == {"card": "***"}


def test_what_is_stored_never_changes():
    """A later release must replay these steps, and must not take these arguments for others."""
    arguments = {"order": Receipt(5), "when": NOON, "lines": [{"a": 1.5}, {b"x"}, None, True]}
    arguments |= {"id": uuid.UUID(int=1), "path": Path("a/b"), "day": date(2026, 1, 2)}
    assert digest(**arguments) == "c6d7f5888113feaffca42c13949517ab"
    assert steps.key_of("", "pay") == 4958352252653992298
    golden = {
        b"\x97\xa4step\xa0\x01\x09\xa3pay\x08\xc4\x01p": steps.StoredStep("", 1, 9, "pay", 8, b"p"),
        b"\x95\xa7replays\xa0\x02\x09\x91\x07": steps.Replays("", 2, 9, [7]),
        b"\x95\xa3end\xa0\x02\x09\x00": steps.End("", 2, 9, 0),
    }
    for data, fact in golden.items():
        assert (steps.unpack("t", data), steps.pack(fact)) == (fact, data)
