"""Bad bytes and bad text give a typed error. For a longer run: --hypothesis-profile=long."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import msgpack
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from result_backends import Backend, ConfigurationError, DecodeError, RemoteError, TaskMeta
from result_backends._model import Change, new_record
from result_backends._spool import entries
from result_backends.codec.payload import Codec
from result_backends.settings import READERS
from result_backends.stores._shared.packing import pack, unpack

CODEC = Codec("msgpack", None, (), 2**20)
VALUE = {
    (1, 2): [
        {3},
        2**70,
        Decimal("1.5"),
        UUID(int=1),
        timedelta(1),
        datetime(2030, 1, 2, tzinfo=UTC),
    ],
    "text": "é" * 300,
}
ERROR = ExceptionGroup("g", [OSError(2, "gone", "a.txt"), UnicodeDecodeError("a", b"b", 0, 1, "c")])
PAYLOADS = [
    Codec(serializer, compression, (), 2**20).encode("t", value, "trace", {"a": 1})
    for serializer, values in [("msgpack", [VALUE, ERROR]), ("json", [["é" * 300], ERROR])]
    for compression in (None, "zlib", "bz2", "lzma")
    for value in values
]


@st.composite
def mutated(draw, originals, pieces):
    data = draw(st.sampled_from(originals))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)) | st.integers(0, min(len(data), 60)))
        piece = draw(pieces)
        data = data[:at] + piece + data[at + draw(st.sampled_from([len(piece), 0, 1, 10**6])) :]
    return data


def damaged(originals):
    return mutated(originals, st.binary(max_size=8)) | st.binary(max_size=100)


def look_at(record):
    meta = TaskMeta("t", record, CODEC, "test")
    for read in meta.to_dict, meta.to_json, lambda: meta.traceback and meta.traceback.strip():
        with suppress(DecodeError):
            read()
    assert isinstance(repr(meta), str)


@given(damaged(PAYLOADS))
@example(b"rb1 msgpack - value 1\n\x01\x92\x01\x01")
def test_payloads(payload):
    look_at(new_record("t", "FAILURE", payload, None))


@given(damaged([pack(new_record("t", "SUCCESS", PAYLOADS[0], 60, "name"))]))
@example(b"\x01" + b"\x7f" * 48 + bytes(4))
def test_packed_records(data):
    look_at(unpack("t", data))


_PLAIN = st.recursive(
    st.none() | st.integers(-(2**62), 2**62) | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
_FIELDS = st.tuples(st.sampled_from(["value", "value", "repr", "error", "list"]), _PLAIN)
_FAR_BEFORE = [["value", item] for item in ("a", b"b", -(2**50), 1 - 2**50, "c")]


@given(
    st.sampled_from(["OSError", "SyntaxError", "UnicodeDecodeError", "ExceptionGroup", "open"]),
    st.lists(_FIELDS, max_size=5),
    st.dictionaries(st.sampled_from(["start", "object", "filename", "exceptions", "x"]), _FIELDS),
)
@example("UnicodeDecodeError", _FAR_BEFORE, {})
def test_stored_errors(name, args, attributes):
    data = {"module": "builtins", "type": name, "message": "m", "args": args}
    body = msgpack.packb({**data, "attributes": attributes})
    error = CODEC.result("t", b"rb1 msgpack - error %d\n%b" % (len(body), body))
    assert isinstance(error, RemoteError) or str(error) == "m"


_ENTRY = entries.dump(Change(new_record("t", "SUCCESS", PAYLOADS[0], None), None))


@given(damaged([_ENTRY]).filter(lambda data: data != _ENTRY))
def test_spool_entries(data):
    with pytest.raises(entries.Damaged):
        entries.load(data)


URLS = [
    "redis://user:pw@host:6379/0?expires=1h30m&max_result_bytes=1MiB",
    "sentinel://:pw@a:1;b:2/0?master_name=m",
    "redis+cluster://a:1;[::1]:2",
    "memcached://a:1,b:2;postgresql+psycopg://u:p@h:5432/db?sslmode=require&pool_size=3",
    "mongodb://u:p@a:1,b:2/db?replicaSet=rs&maxPoolSize=5&backoff=1,2",
    "mysql://u:p@h/db?charset=utf8&final_states=SUCCESS",
    "cosmos://:a2V5@account.example/db?tls=false",
    "sqlite:///a.db?timeout=1&namespace=n",
]
_PIECES = st.text(":/@?&=;,%[]#+.~ \0\n\ud800²é0af", max_size=4)


@given(mutated(URLS, _PIECES | st.just("9" * 5000)))
def test_urls(url):
    with suppress(ConfigurationError):
        assert "pw@" not in Backend.from_url(url).as_uri()


@given(st.sampled_from(sorted(READERS.keys() - {"spool"})), _PIECES | st.text(max_size=10) | _PLAIN)
@example("max_result_bytes", "9" * 100_000)
@example("max_result_bytes", "9" * 100_000 + "!")
@example("expires", "9" * 100_000 + "!")
@example("call_timeout", "9" * 400 + "s")
def test_settings(name, value):
    with suppress(ConfigurationError):
        assert Backend.from_url("memory://", **{name: value}).settings.call_timeout != float("inf")
