import enum
import json
import pickle
import subprocess
import sys
import tracemalloc
import urllib.error
import zlib
from collections import Counter, OrderedDict, namedtuple
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from http import HTTPStatus
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from result_backends import (
    Backend,
    ConfigurationError,
    DecodeError,
    EncodeError,
    NotReady,
    RemoteError,
    ResultTooLarge,
    TaskRevoked,
    register_serializer,
    register_type,
)
from result_backends.codec import values
from result_backends.codec.payload import Codec
from result_backends.settings import Settings

any_text = st.text(st.characters(exclude_categories=()))
offsets = st.timedeltas(timedelta(hours=-23), timedelta(hours=23)).map(timezone)
zones = st.none() | offsets | st.sampled_from(["Europe/Berlin", "Asia/Kolkata"]).map(ZoneInfo)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | any_text
    | st.binary()
    | st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=zones)
    | st.dates()
    | st.times(timezones=zones)
    | st.timedeltas()
    | st.decimals(allow_nan=False)
    | st.uuids()
)
keys = st.recursive(
    scalars, lambda inner: st.tuples(inner, inner) | st.frozensets(inner), max_leaves=4
)
storable = st.recursive(
    keys | st.sets(keys),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


def exactly(value):
    """Equal only for values of the same types throughout; NaN equals NaN."""
    if isinstance(value, set | frozenset):
        return type(value), frozenset(map(exactly, value))
    if isinstance(value, dict):
        return dict, tuple(map(exactly, value.items()))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(exactly, value))
    return type(value), repr(value)


def through(value, **settings):
    backend = Backend.from_url("memory://", **settings)
    backend.store_result("t", value, "SUCCESS")
    return backend.get_task_meta("t").result


@given(storable, st.sampled_from([None, "zlib", "bz2"]))
def test_every_storable_value_comes_back_exactly(value, compression):
    assert exactly(through([value, "x" * 300], compression=compression)[0]) == exactly(value)


@given(
    st.binary(max_size=40),
    st.sampled_from([b"", b"rb1 msgpack - value 30\n", b"rb1 msgpack zlib error 9\n"]),
)
def test_any_bytes_decode_or_raise_decode_error(body, line):
    try:
        Settings().codec().result("t", line + body)
    except DecodeError as exc:
        assert "cannot decode the result of 't'" in str(exc)  # noqa: PT017


def test_payloads_of_one_length_are_each_read_by_their_own_first_line():
    reader = Codec("msgpack", None, (), 1000)
    writers = [Codec(name, None, (), 1000) for name in ("msgpack", "json")]
    written = [
        (text, writer.encode("t", text, traceback, None))
        for text in ("x" * size for size in range(120))
        for writer in writers
        for traceback in (None, "trace")
    ]
    for text, payload in written * 2:
        assert reader.result("t", payload) == text


def test_a_repeated_hour_keeps_its_fold():
    later = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    assert through(later).astimezone(UTC).hour == 1


def test_subclasses_come_back_as_their_base():
    class Colour(str, enum.Enum):  # noqa: UP042
        RED = "red"

    point = namedtuple("Point", "x y")(1, 2)
    moved = OrderedDict(a=1, b=2)
    moved.move_to_end("a")
    given = [Colour.RED, enum.IntEnum("N", "ONE").ONE, point, moved, Counter("aa"), bytearray(b"x")]
    assert exactly(through(given)) == exactly(["red", 1, (1, 2), {"b": 2, "a": 1}, {"a": 2}, b"x"])


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}])
def test_whatever_depth_is_written_can_be_read(wrap):
    value, written = 2**80, 990
    for _ in range(written):
        value = wrap(value)
    for _ in range(110):
        value = wrap(value)
        try:
            data = values.dumps(value)
        except RecursionError:
            break
        written += 1
        assert values.dumps(values.loads(data)) == data
    assert 1000 <= written < 1100


@dataclass
class Invoice:
    total: int


def test_a_registered_type_comes_back_and_fails_only_its_reader(monkeypatch):
    monkeypatch.setattr(values, "_encoders", {})
    monkeypatch.setattr(values, "_decoders", {})
    backend = Backend.from_url("memory://")
    with pytest.raises(EncodeError, match=r"complex is not storable.*register_type"):
        backend.mark_as_done("t", Invoice(3j))
    register_type(Invoice, "invoice", lambda invoice: (invoice.total,), lambda row: Invoice(*row))
    backend.mark_as_done("t", {"all": [Invoice(3)]}, extra={"user": 1})
    assert backend.get_task_meta("t").result == {"all": [Invoice(3)]}
    with pytest.raises(ConfigurationError, match="already names Invoice"):
        register_type(complex, "invoice", str, complex)
    values._decoders.clear()
    meta = backend.get_task_meta("t")
    assert (meta.status, meta.extra) == ("SUCCESS", {"user": 1})
    with pytest.raises(DecodeError, match="'invoice'; call register_type"):
        meta.unwrap()


def test_a_registered_serializer():
    register_serializer("upper", lambda value: value.upper().encode(), bytes.decode)
    assert through("abc", serializer=" Upper ") == "ABC"
    with pytest.raises(ConfigurationError, match="built-in"):
        register_serializer("pickle", bytes, bytes)


def test_json_is_plain_json_that_other_languages_read():
    payload = Settings(serializer="json").codec().encode("t", {"é": [1, "\udc80"]}, "tb", {"k": 1})
    line, _, body = payload.partition(b"\n")
    length = int(line.split()[-1])
    assert json.loads(body[:length].decode()) == {"é": [1, "\udc80"]}
    assert json.loads(body[length:].decode()) == ["tb", {"k": 1}]
    with pytest.raises(EncodeError):
        through(float("nan"), serializer="json")


def test_max_result_bytes_counts_before_compression():
    with pytest.raises(ResultTooLarge, match=r"'t' is 2\.0 KiB; max_result_bytes is 1\.0 KiB"):
        through("x" * 2048, max_result_bytes="1KiB", compression="zlib")


def test_a_record_that_inflates_past_the_limit_takes_little_memory():
    payload = b"rb1 msgpack zlib value 1\n" + zlib.compress(bytes(100_000_000), 1)
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError, match="inflates past"):
            Settings(max_result_bytes=2**20).codec().result("t", payload)
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


class Outer:
    class Nested(LookupError):
        pass


class Slotted(Exception):
    __slots__ = ("code",)
    constructed = 0

    def __init__(self, *, code):
        Slotted.constructed += 1
        self.code = code

    def __str__(self):
        return f"code {self.code}"


class NeedsItsFile(Exception):
    def __str__(self):
        return self.file.name


def caught(job):
    try:
        job()
    except Exception as exc:
        return exc


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (Outer.Nested("a", (1, 2)), []),
        (KeyError(("a", 1)), []),
        (Slotted(code=7), ["code"]),
        (caught(lambda: json.loads("[1,")), ["pos", "doc", "lineno"]),
        (caught(lambda: open("/no/such/file")), ["errno", "filename"]),  # noqa: SIM115
        (caught(b"\xff".decode), ["object", "start", "reason"]),
        (caught(lambda: __import__("no_such_module")), ["name"]),
        (caught(lambda: compile("1 +", "f.py", "eval")), ["lineno", "filename"]),
        (subprocess.CalledProcessError(2, ["ls"], b"out"), ["returncode", "cmd", "output"]),
        (urllib.error.URLError(ConnectionRefusedError(111, "refused")), []),
        (StopIteration(3), ["value"]),
        (RuntimeError(ValueError("inner")), []),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("serializer", ["msgpack", "pickle"])
def test_an_exception_comes_back_without_its_constructor(error, attributes, serializer):
    before = Slotted.constructed
    again = through(error, serializer=serializer)
    assert (type(again), str(again), repr(again)) == (type(error), str(error), repr(error))
    assert [getattr(again, name) for name in attributes] == [getattr(error, n) for n in attributes]
    assert Slotted.constructed == before


def test_an_argument_that_comes_back_as_its_base_type_keeps_the_class():
    again = through(KeyError(HTTPStatus.OK))
    assert (type(again), str(again)) == (KeyError, "<HTTPStatus.OK: 200>")


def test_an_exception_group_keeps_its_members():
    again = through(
        ExceptionGroup("two", [KeyError("a"), ExceptionGroup("one", [OSError(1, "b")])])
    )
    assert repr(again.subgroup(OSError).exceptions[0].exceptions) == "(PermissionError(1, 'b'),)"


def test_an_exception_that_cannot_be_faithful_is_a_remote_error():
    class Local(Exception):
        pass

    needy = NeedsItsFile()
    with open(__file__) as needy.file:
        for error in Local("local"), SystemExit("exit"), needy:
            remote = through(through(error))
            assert isinstance(remote, RemoteError)
            assert isinstance(remote, type(error)) == (error is needy)
            assert (remote.name, remote.message) == (type(error).__qualname__, str(error))


@pytest.mark.parametrize(
    ("module", "name"), [("this", "Anything"), ("builtins", "print"), ("builtins", "dict")]
)
def test_reading_imports_and_calls_nothing(module, name, capsys):
    body = values.dumps({"module": module, "type": name, "message": "m", "args": [["value", "m"]]})
    error = Settings().codec().result("t", b"rb1 msgpack - error %d\n%b" % (len(body), body))
    assert (type(error), str(error)) == (RemoteError, f"{name}: m")
    assert "this" not in sys.modules
    assert capsys.readouterr().out == ""


def test_meta_is_frozen_and_reads_like_a_dict(result_backend):
    result_backend.mark_as_done("t", [1], name="n")
    meta = result_backend.get_task_meta("t")
    assert (meta["status"], meta.get("result"), meta.get("nothing", 5)) == ("SUCCESS", [1], 5)
    assert meta.to_dict()["name"] == dict(meta)["name"] == "n"
    assert pickle.loads(pickle.dumps(meta)).to_dict() == meta.to_dict()
    with pytest.raises(AttributeError):
        meta.status = "FAILURE"
    with pytest.raises(KeyError):
        meta["unwrap"]


def test_unwrap_says_why_there_is_no_value(result_backend):
    result_backend.mark_as_revoked("revoked", "by hand")
    result_backend.mark_as_started("started")
    result_backend.mark_as_failure("plain", {"code": 7})
    for task_id, error, message in [
        ("revoked", TaskRevoked, "by hand"),
        ("started", NotReady, "is STARTED"),
        ("unknown", NotReady, "unknown or has expired"),
        ("plain", RemoteError, "'code': 7"),
    ]:
        with pytest.raises(error, match=message):
            result_backend.get_task_meta(task_id).unwrap()
