"""Values and failures whose size has no bound are handled in bounded memory."""

import json
import subprocess
import sys
import tracemalloc
from collections import OrderedDict, deque, namedtuple
from contextlib import contextmanager

import httpx
import jsonschema
import pandas
import pydantic
import pytest
import requests
import sqlalchemy

from result_backends import Backend, EncodeError, RemoteError, ResultTooLarge, register_type

MiB = 2**20
Pair = namedtuple("Pair", "left right")


@pytest.fixture
def backend():
    return Backend.from_url("memory://", max_result_bytes=MiB)


@contextmanager
def at_most(size):
    tracemalloc.start()
    try:
        yield
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < size


def doubled(leaf, pair=lambda item: [item, item]):
    """Small in memory, and 2**60 leaves when it is written out."""
    for _ in range(60):
        leaf = pair(leaf)
    return leaf


def raised(function, *args):
    try:
        function(*args)
    except Exception as exc:
        return exc
    raise AssertionError("nothing was raised")


def throw(error):
    raise error


def with_attributes(error, **attributes):
    vars(error).update(attributes)
    return error


def family():
    parent = ValueError("parent")
    parent.children = [with_attributes(KeyError(n), parent=parent) for n in range(50)]
    return parent


def siblings():
    errors = [ValueError(number) for number in range(50)]
    for error in errors:
        vars(error).update({f"other{n}": other for n, other in enumerate(errors)})
    return errors[0]


def long_chain():
    error = ValueError("first")
    for _ in range(20_000):
        cause, error = error, ValueError("next")
        error.__cause__ = cause
    return error


class Huge:
    def __repr__(self):
        return "x" * (4 * MiB)


class Broken:
    def __repr__(self):
        raise RuntimeError("no repr")


class Unprintable(Exception):
    __str__ = Broken.__repr__
    __notes__ = property(Broken.__repr__)


FAILURES = {
    "children that point back": family,
    "errors that all hold each other": siblings,
    "shared lists in an argument": lambda: ValueError("bad", doubled(1)),
    "shared lists in an attribute": lambda: with_attributes(ValueError("bad"), data=doubled(1)),
    "shared named tuples": lambda: KeyError(doubled(1, lambda item: Pair(item, item))),
    "shared lists in a deque": lambda: ValueError(deque([doubled(1)])),
    "shared errors": lambda: doubled(OSError(), lambda error: ValueError(error, error)),
    "shared groups": lambda: doubled(OSError(), lambda error: ExceptionGroup("g", [error, error])),
    "a wide group": lambda: ExceptionGroup("wide", [ValueError(n) for n in range(50_000)]),
    "a long chain": long_chain,
    "a huge message": lambda: ValueError("x" * (4 * MiB)),
    "huge bytes": lambda: ValueError(bytes(20 * MiB)),
    "a huge attribute": lambda: with_attributes(ValueError("bad"), body=bytes(50 * MiB)),
    "a huge repr": lambda: ValueError(Huge()),
    "a huge repr, many times": lambda: ValueError(*[Huge()] * 500),
    "a huge repr in a list": lambda: ValueError([Huge()] * 500),
    "a repr that raises": lambda: ValueError(Broken()),
    "a message and notes that raise": Unprintable,
}


@pytest.mark.parametrize("kind", FAILURES)
def test_any_failure_is_recorded(backend, kind):
    error = raised(throw, FAILURES[kind]())
    with at_most(16 * MiB):
        assert backend.mark_as_failure("t", error)
    meta = backend.get_task_meta("t")
    name = meta.result.name if isinstance(meta.result, RemoteError) else type(meta.result).__name__
    assert name == type(error).__name__
    assert "in throw" in meta.traceback


def test_a_cycle_comes_back_as_a_cycle(backend):
    backend.mark_as_failure("t", family())
    parent = backend.get_task_meta("t").result
    assert [(type(child), *child.args, child.parent) for child in parent.children] == [
        (KeyError, number, parent) for number in range(50)
    ]


class Order(pydantic.BaseModel):
    lines: list[int]


def refused_by_a_database():
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        connection.exec_driver_sql("SELECT * FROM nowhere")


def not_found():
    httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1:1/x")).raise_for_status()


_BRANCHES = [{"anyOf": [{"const": (n, m)} for m in range(6)]} for n in range(6)]
REAL = {
    "jsonschema": lambda: jsonschema.Draft7Validator({"anyOf": _BRANCHES}).validate("x"),
    "pydantic": lambda: Order(lines=["x"] * 1000),
    "sqlalchemy": refused_by_a_database,
    "httpx": not_found,
    "requests": lambda: requests.Request("GET", "no scheme").prepare(),
    "pandas": lambda: pandas.DataFrame({"a": range(1000)})[["b"]],
    "subprocess": lambda: subprocess.check_output([sys.executable, "-c", "print(1); exit(1)"]),
    "json": lambda: json.loads("[1," * 100 + "x" * MiB),
    "unicode": lambda: (bytes(MiB) + b"\xff").decode(),
}


@pytest.mark.parametrize("library", REAL)
def test_real_errors_keep_their_name_and_message(backend, library):
    error = raised(REAL[library])
    with at_most(16 * MiB):
        backend.mark_as_failure("t", error)
    shown = json.loads(backend.get_task_meta("t").to_json())["result"]
    assert (shown["type"], shown["message"][:5000]) == (type(error).__name__, str(error)[:5000])


def test_a_time_limit_that_strikes_while_an_error_is_printed_passes_through():
    class Slow(Exception):
        def __str__(self):
            raise TimeoutError

    backend = Backend.from_url("memory://", pass_through=TimeoutError)
    for error in Slow(), with_attributes(ValueError(), inner=Slow()):
        with pytest.raises(TimeoutError):
            backend.mark_as_failure("t", error)


OVERSIZE = {
    "text": lambda: "x" * (10 * MiB),
    "nested text": lambda: {"rows": [*range(1000), "x" * (10 * MiB)]},
    "one row many times": lambda: [{"a long name for a column": 1}] * 400_000,
    "floats": lambda: [0.5] * (10 * MiB // 9),
    "an ordered dict": lambda: OrderedDict.fromkeys(range(100), "x" * 100_000),
    "shared lists": lambda: doubled(1),
}


@pytest.mark.parametrize("serializer", ["msgpack", "json"])
@pytest.mark.parametrize("kind", OVERSIZE)
def test_a_value_far_over_the_limit_is_refused_before_it_is_encoded(kind, serializer):
    backend = Backend.from_url("memory://", max_result_bytes=MiB, serializer=serializer)
    value = OVERSIZE[kind]()
    with at_most(MiB), pytest.raises(ResultTooLarge, match=r"at least .*max_result_bytes is 1\.0"):
        backend.mark_as_done("t", value)


def test_a_value_that_only_looks_large_is_stored(backend):
    class Compact(list):
        pass

    register_type(Compact, "tests.Compact", len, lambda size: Compact([0] * size))
    skewed = ["x" * 500_000 if number == 99 else "" for number in range(3200)]
    for value in skewed, Compact([0] * 5 * MiB):
        backend.forget("t")
        assert backend.mark_as_done("t", value)
        assert backend.get_task_meta("t").result == value
    pickling = Backend.from_url("memory://", max_result_bytes=MiB, serializer="pickle")
    assert pickling.mark_as_done("t", doubled(1))


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {1: v}, lambda v: (v,)])
@pytest.mark.parametrize("leaf", [1, [], {}, (), 2**70])
def test_however_deep_what_is_stored_can_be_read(backend, wrap, leaf):
    value, stored = leaf, []
    for depth in range(1, 1040):
        value = wrap(value)
        if depth > 1010:
            try:
                backend.mark_as_started("t", value)
            except EncodeError:
                continue
            stored.append(type(backend.get_task_meta("t").result))
    assert 5 < len(stored) < 20
    assert set(stored) == {type(value)}


def test_not_a_time_is_refused_and_not_changed(backend):
    with pytest.raises(EncodeError, match="NaT is not a time"):
        backend.mark_as_done("t", {"due": pandas.NaT})
