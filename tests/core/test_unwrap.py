"""A value comes back equal, or there is an error: one example of each way to lose something."""

import enum
import json
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import asdict, dataclass, field
from datetime import UTC, date, datetime, time
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar
from uuid import UUID

import attrs
import numpy as np
import pandas as pd
import pytest
import pytz
from bson import Binary
from celery import Celery
from dateutil import tz
from django.utils.datastructures import MultiValueDict
from django.utils.functional import lazy, lazystr
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    Json,
    PrivateAttr,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
    model_validator,
)
from typing_extensions import TypedDict

from result_backends import DecodeError, EncodeError, TaskMeta, register_type
from result_backends._display.values import download
from result_backends._model import new_record
from result_backends.meta import parts_of
from result_backends.settings import Settings
from tests.support.classes import (
    Animal,
    Bumped,
    Cat,
    Colour,
    Doubled,
    Fox,
    Hiding,
    Holder,
    Job,
    Login,
    Puppy,
    Rounded,
    Scaled,
    Strict,
    stored,
    with_attributes,
)

T = TypeVar("T")
BIG = 2**60 + 1
LONDON = tz.gettz("Europe/London")
UNNAMED = tz.tzstr("EST5EDT,M3.2.0,M11.1.0")


@dataclass
class Count:
    n: int


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Appending:
    items: Any

    def __post_init__(self):
        self.items.append("end")


@dataclass
class Caching:
    n: int

    def __post_init__(self):
        self.n *= 2
        self.square = self.n**2


@dataclass
class HoldsAttrs:
    scaled: Scaled


@attrs.define
class Late:
    done: Path | None = attrs.field(init=False, default=None)


class Derived(BaseModel):
    n: int
    _twice: int = PrivateAttr()

    def model_post_init(self, _):
        self._twice = 2 * self.n

    @computed_field
    def twice(self) -> int:
        return self._twice


class Encoded(BaseModel):
    raw: Base64Bytes
    parsed: Json[list[int]]
    at: datetime

    @field_serializer("at")
    def _as_seconds(self, at):
        return at.timestamp()


class User(BaseModel):
    name: str


class Admin(User):
    password: str


class Team(BaseModel, extra="allow"):
    members: list[User]


class Zoo(BaseModel):
    animals: list[Cat | Fox]


class Reshaped(BaseModel):
    n: int

    @model_validator(mode="before")
    @classmethod
    def _from_a_dict(cls, data):
        return {"n": data["n"]}


class Point(TypedDict):
    x: int


EQUAL = {
    "a large NumPy integer": (np.int64(BIG), int),
    "the largest": ([np.uint64(2**64 - 1)], list[int]),
    "as a key": ({np.int64(BIG): 1}, dict[int, int]),
    "as itself": (np.int64(BIG), np.int64),
    "in a field": (Count(np.int64(BIG)), Count),
    "init=False": (with_attributes(Job("a"), tries=3), Job),
    "init=False in attrs": (with_attributes(Late(), done=Path("a")), Late),
    "init=False in a generic class": (Box(with_attributes(Job("a"), tries=3)), Box[Job]),
    "a converter": (Scaled(3), Scaled),
    "attrs in a dataclass": (HoldsAttrs(Scaled(3)), HoldsAttrs),
    "__post_init__": (Appending([1]), Appending),
    "a field's validator": ({"a": [Doubled(n=3)]}, dict[str, list[Doubled]]),
    "a model's validator": (Bumped(n=1, inner=Doubled(n=1)), Bumped),
    "a validator that wants a dict": (Reshaped(n=1), Reshaped),
    "a strict model": (Strict(colour=Colour.RED, path=Path("a")), Strict),
    "private and computed": (Derived(n=2), Derived),
    "hidden fields as they began": (Hiding(name="a"), Hiding),
    "serializers that are read back": (
        Encoded(raw=b"YQ==", parsed="[1]", at=datetime(2030, 1, 2, tzinfo=UTC)),
        Encoded,
    ),
    "extra fields": (Team(members=[User(name="a")], motto=(1, 2)), Team),
    "a root model": (RootModel[list[Doubled]]([Doubled(n=1)]), RootModel[list[Doubled]]),
    "twins in a union": ([Fox("a"), Cat("a")], list[Cat | Fox]),
    "twins in a model": (Zoo(animals=[Fox("a"), Cat("a")]), Zoo),
    "a subclass": (Puppy("a", weeks=3), Animal),
    "a path in a field of any type": (Holder([Path("a"), "a"]), Holder),
    "a field that its annotation would convert": (Count("3"), Count),
    "a set of enums": ({Colour.RED, Colour.BLUE}, set[Colour]),
    "an empty secret": (Login(user="a", password=""), Login),
    "nanoseconds": (pd.Timestamp("2030-01-02 00:00:00.000000001", tz="Asia/Tokyo"), datetime),
    "nanoseconds of a duration": (pd.Timedelta(1001), pd.Timedelta),
}


@pytest.mark.parametrize("case", EQUAL)
def test_unwrap_gives_an_equal_value(case):
    value, kind = EQUAL[case]
    back = stored(value).unwrap(kind)
    assert back == value
    assert isinstance(back, np.integer) == (kind is np.int64)


def test_a_large_numpy_integer_in_a_plain_dict_is_not_rounded():
    assert stored({"n": np.int64(BIG)}).unwrap(Count) == Count(BIG)


LOST = {
    "a secret": (Login(user="a", password="s3cret"), Login, "password: it is a secret"),
    "a secret alone": (SecretStr("s3cret"), SecretStr, "only its mask"),
    "a secret as text": ([SecretStr("s3cret")], list[str], "only its mask"),
    "secret bytes": (SecretBytes(b"s3cret"), SecretBytes, "only its mask"),
    "a secret in a dict": ({"user": "a", "password": SecretStr("s3cret")}, Login, "its mask"),
    "an excluded field": (Hiding(name="a", token="s3cret"), Hiding, "held more than was stored"),
    "a private attribute": (with_attributes(Hiding(name="a"), _seen=1), Hiding, "held more"),
    "a subclass's field": (Team(members=[Admin(name="a", password="s3cret")]), Team, "held more"),
    "a serializer that rounds": (Rounded(price=1.234), Rounded, "held more"),
    "a class that no annotation names": (Holder(Colour.RED), Holder, "Colour would change"),
    "the same in a frame": (pd.Series([Colour.RED]), pd.Series, "Colour would change"),
    "state that depends on a changed field": (Caching(1), Caching, "int would change"),
    "an integer as a float": (BIG, float, "int would change"),
    "a NumPy integer as a float": (np.int64(BIG), float, "would change"),
    "a Decimal as a float": ([Decimal("0.1")], list[float], "0: the stored Decimal"),
    "text as a number": ("007", int, "str would change"),
    "text as a bool": ("yes", bool, "str would change"),
    "bytes as text": (b"s3cret", str, "bytes would change"),
    "a number as a time": (1, datetime, "int would change"),
    "a datetime as a date": (datetime(2030, 1, 2), date, "datetime would change"),
    "nanoseconds in text": ("2030-01-02T00:00:00.000000001", datetime, "str would change"),
    "a set's item": (["1", "02"], set[int], "str would change"),
    "an array's integer as a float": (np.array([BIG]), list[float], "would change"),
    "repeats in a set": ([1, 1], set[int], "lose items"),
    "two keys as one": ({1: "a", "1": "b"}, dict[int, str], "lose keys"),
    "a key that is not named": ({"x": 1, "y": 2}, Point, "lose keys"),
    "a validator": ("A", Annotated[str, AfterValidator(str.lower)], "str would change"),
}


@pytest.mark.parametrize("case", LOST)
def test_unwrap_refuses_a_value_that_would_differ(case):
    value, kind, words = LOST[case]
    meta = stored(value)
    with pytest.raises(DecodeError, match=words) as raised:
        meta.unwrap(kind)
    assert "s3cret" not in str(raised.value)
    assert isinstance(value, bytes) or b"s3cret" not in parts_of(meta)[1].payload


@pytest.mark.parametrize(
    ("data", "kind", "value"),
    [
        ([1, 2], tuple[int, int], (1, 2)),
        ([str(UUID(int=1))], set[UUID], {UUID(int=1)}),
        ({"1": "2030-01-02"}, dict[int, date], {1: date(2030, 1, 2)}),
        (["2030-01-02T00:00:00Z"], set[datetime], {datetime.fromisoformat("2030-01-02T00:00Z")}),
        (np.array([[1.5], [2.0]]), list[list[float]], [[1.5], [2.0]]),
        (np.array(["a"]), list[str], ["a"]),
        ((1,), namedtuple("Grown", "old new", defaults=[2]), (1, 2)),
        (Path("a"), str, "a"),
        ({"n": "3"}, Doubled, Doubled(n=3)),
        ({"user": "a", "password": "pw"}, Login, Login(user="a", password="pw")),
        (asdict(with_attributes(Job("a"), tries=3)), Job, with_attributes(Job("a"), tries=3)),
        (Admin(name="a", password="pw"), Animal, Animal("a")),
        (Hiding(name="a", token="t"), User, User(name="a")),
    ],
)
def test_data_still_takes_the_form_that_is_asked_for(data, kind, value):
    assert stored(data).unwrap(kind) == value


def test_a_class_that_has_gained_a_field_reads_the_old_one():
    @dataclass
    class Job:
        name: Path
        tags: list[str] = field(default_factory=list)

    assert stored(globals()["Job"]("a")).unwrap(Job) == Job(Path("a"))


def order_class(maker, kind, module="shop"):
    return maker(type("Order", (), {"__annotations__": {"id": kind}, "__module__": module}))


def as_model(cls):
    return create_model("Order", __module__=cls.__module__, id=(cls.__annotations__["id"], ...))


@pytest.mark.parametrize("maker", [dataclass, attrs.define, as_model])
def test_a_field_whose_type_has_changed_is_read_as_that_type(maker):
    meta = stored([order_class(maker, str)(id=str(UUID(int=1)))])
    assert meta.unwrap(list[order_class(maker, UUID)])[0].id == UUID(int=1)
    with pytest.raises(DecodeError, match="id: the stored str would change"):
        stored(order_class(maker, str)(id="007")).unwrap(order_class(maker, int))


def test_a_class_that_has_only_moved_keeps_its_written_fields():
    def classes_in(module):
        kind = Annotated[
            int, AfterValidator(lambda n: n + 1), type("Mark", (), {"__module__": module})
        ]
        return order_class(dataclass, kind, module)

    assert stored(classes_in("__main__")(1)).unwrap(classes_in("shop")).id == 1


def test_a_registered_type_needs_no_equality():
    class Row:
        pass

    register_type(Row, "tests.unwrap.row", lambda row: 1, lambda data: Row())
    register_type(Fraction, "fraction", str, Fraction)
    assert isinstance(stored(Holder(Row())).unwrap(Holder).item, Row)
    with pytest.raises(DecodeError, match="Fraction would change"):
        stored(Fraction(1, 3)).unwrap(float)


def test_a_pickled_value_is_compared_too():
    array, error = stored([np.ones(2), KeyError(1)], serializer="pickle").unwrap(list)
    assert (array.tolist(), error.args) == ([1, 1], (1,))
    assert stored(Doubled(n=1), serializer="pickle").unwrap(Doubled) == Doubled(n=1)
    with pytest.raises(DecodeError, match="n: the stored int would change"):
        stored(Bumped(n=1, inner=Doubled(n=1)), serializer="pickle").unwrap(Bumped)


def test_unwrap_leaves_the_result_as_it_was():
    meta = stored({"items": [1]})
    assert (meta.unwrap(Appending).items, meta.result) == ([1, "end"], {"items": [1]})


def old_record(body):
    """As versions without labels stored an instance."""
    payload = b"rb1 msgpack - value %d\n\x92\xd4\x01=%b" % (len(body) + 4, body)
    return TaskMeta("t", new_record("t", "SUCCESS", payload, None), Settings().codec(), "test")


def test_a_record_without_labels_is_read_and_checked():
    assert old_record(b"\x82\xa4name\xa1a\xa5tries\x03").unwrap(Job).tries == 3
    with pytest.raises(DecodeError, match="only its mask"):
        old_record(b"\x82\xa4user\xa1a\xa8password\xaa**********").unwrap(Login)
    with pytest.raises(DecodeError, match="n: the stored int would change"):
        old_record(b"\x81\xa1n\x06").unwrap(Doubled)


def test_json_gives_an_equal_instance_or_an_error():
    job = with_attributes(Job("a"), tries=3)
    assert stored(job, serializer="json").unwrap(Job) == job
    for value in Doubled(n=3), Scaled(3), Login(user="a", password="pw"):
        with pytest.raises(DecodeError):
            stored(value, serializer="json").unwrap(type(value))
    for value in Hiding(name="a", token="t"), Rounded(price=1.234):
        with pytest.raises(EncodeError, match="would not come back equal"):
            stored(value, serializer="json")


@pytest.mark.parametrize(
    "value",
    [
        pd.Timestamp("2030-01-02 00:00:00.000000001"),
        pd.Timestamp("2030-10-27 00:30:00.000000001", tz="UTC").tz_convert(LONDON),
        pd.Timestamp("2030-10-27 01:00", tz="UTC").tz_convert(pytz.timezone("Europe/London")),
        pd.Timedelta(1),
        datetime(2030, 10, 27, 1, 30, tzinfo=LONDON),
        datetime(2030, 10, 27, 1, 30, tzinfo=LONDON, fold=1),
        datetime(2030, 7, 1, tzinfo=UNNAMED),
        time(1, 30, tzinfo=LONDON),
        OrderedDict(a=1),
    ],
    ids=str,
)
def test_the_result_is_equal(value):
    back = stored(value).result
    assert back == value
    assert isinstance(value, dict) or back in {value}
    assert str(back) == str(value) or isinstance(value, dict)


@pytest.mark.parametrize("zone", [LONDON, pytz.timezone("Europe/London")])
def test_a_column_keeps_its_zone(zone):
    column = pd.Series(pd.date_range("2030-10-26", periods=60, freq="h", tz=zone))
    pd.testing.assert_series_equal(stored(column).result, column)


def test_a_nullable_column_keeps_nan_apart_from_its_gaps():
    column = pd.arrays.FloatingArray(np.array([np.nan, 0, 1]), np.array([False, True, False]))
    assert stored(column).result.isna().tolist() == [False, True, False]


def test_a_record_cannot_name_a_file_as_its_zone():
    payload = parts_of(stored(datetime(2030, 7, 1, tzinfo=LONDON)))[1].payload
    other = payload.replace(b"Europe/London", b"Europe/..//GB")
    assert Settings().codec().result("t", other).tzname() == "UTC+01:00"


class Shade(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (datetime(2030, 11, 3, 1, 30, tzinfo=UNNAMED), "repeats or skips"),
        (MultiValueDict({"a": [1, 2]}), "does not equal the built-in"),
        (Binary(b"a", 5), "does not equal the built-in"),
        ({Colour.RED: 1, "red": 2}, "another that it has already"),
        ({Colour.RED, Shade.RED}, "another that it has already"),
        ([{(Path("a"),): 1, ("a",): 2}], "another that it has already"),
    ],
)
def test_what_would_come_back_as_another_value_is_refused(value, words):
    with pytest.raises(EncodeError, match=words):
        stored(value)


def test_a_column_in_a_zone_without_a_name_is_refused_if_its_offsets_differ():
    with open(LONDON._filename, "rb") as file:
        zone = tz.tzfile(file, "London")
    times = pd.DatetimeIndex(["2030-01-01", "2030-07-01"], tz=zone)
    assert stored(times[1:]).result[0].isoformat() == "2030-07-01T00:00:00+01:00"
    with pytest.raises(EncodeError, match="has no name to store"):
        stored(times)


@pytest.mark.parametrize("serializer", ["msgpack", "json"])
def test_lazy_text_is_stored_as_its_text(serializer):
    back = stored({"a": [lazystr("é")], "b": Holder(lazystr("x"))}, serializer=serializer)
    assert repr(back.result) == repr({"a": ["é"], "b": {"item": "x"}})
    with pytest.raises(EncodeError):
        stored(lazy(list, list)(), serializer=serializer)


def test_django_is_not_imported_to_look_for_lazy_text():
    program = """
import pathlib, sys, result_backends
result_backends.Backend.from_url("memory://").mark_as_done("t", pathlib.Path("a"))
print("django" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(
    ("value", "document"),
    [
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        ([{None: 1, "null": 2}, {1: "a"}], [[[None, 1], ["null", 2]], {"1": "a"}]),
        (pd.Series([1, 2], ["a", "a"]), {"index": ["a", "a"], "data": [1, 2]}),
        (pd.Series([1, 2]), [1, 2]),
    ],
)
def test_a_download_and_to_json_keep_every_key(value, document):
    meta = stored(value)
    assert json.loads(download(meta)[0]) == json.loads(meta.to_json())["result"] == document


@pytest.mark.parametrize(
    "value", [{1: "a", "1": "b"}, [{"true": 1, True: 2}], {1e100: 1, "1e+100": 2}, "\ud83d\ude00"]
)
def test_json_refuses_what_it_would_merge(value):
    with pytest.raises(EncodeError, match="JSON would make one"):
        stored(value, serializer="json")


def test_json_still_makes_text_of_other_keys():
    assert stored({1: {1: '"1":'}, "2": 0}, serializer="json").result == {
        "1": {"1": '"1":'},
        "2": 0,
    }


def test_json_under_celery_refuses_two_keys_as_one():
    app = Celery(backend="rb+memory://", set_as_current=False)
    app.conf.result_serializer = "json"
    with pytest.raises(Exception, match="one key of two"):
        app.backend.store_result("t", {1: "a", "1": "b"}, "SUCCESS")
