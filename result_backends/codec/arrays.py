"""NumPy's and pandas' values, each as plain data and a hint of how to build it again.

The plain data may hold more such values.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from result_backends.codec import zones

#: Up to this many numbers are stored as lists, which any reader can use.
_MOST_AS_A_LIST = 1000


def size_of(value: Any) -> int:
    """The least bytes that a large array takes, or 0."""
    numpy = sys.modules.get("numpy")
    return int(value.nbytes) if numpy and type(value) is numpy.ndarray and value.size > 1000 else 0


def as_number(value: Any) -> Any:
    """Return one of NumPy's numbers as Python's own, which compare exactly. Return others as is."""
    numpy = sys.modules.get("numpy")
    is_number = numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biuf"
    return value.item() if is_number else value


def exact(value: Any) -> Any:
    """Return a NumPy integer as an int if Pydantic, which makes it a float, would round it."""
    number = as_number(value)
    return (
        number if number is not value and isinstance(number, int) and abs(number) > 2**53 else value
    )


def parts_of(value: Any) -> tuple[Any, list[Any]] | None:
    """Return ``split`` of a value that ``==`` cannot compare whole, such as an array."""
    return None if isinstance(value, str | bytes | datetime | timedelta) else split(value)


def split(value: Any) -> tuple[Any, list[Any]] | None:
    if numpy := sys.modules.get("numpy"):
        if type(value) in (numpy.ndarray, numpy.memmap):
            return _split_array(numpy, value, "ndarray")
        if isinstance(value, numpy.generic):
            return _split_array(numpy, numpy.asarray(value), "scalar")
    pandas = sys.modules.get("pandas")
    return _split_pandas(pandas, value) if pandas else None


def _split_array(numpy: Any, array: Any, kind: str) -> tuple[Any, list[Any]]:
    dtype, shape = array.dtype, list(array.shape)
    if dtype.kind in "OT":  # objects, and strings of any length
        missing = [dtype.na_object] if hasattr(dtype, "na_object") else []
        return array.ravel().tolist(), [kind, dtype.kind, shape, *missing]
    if dtype.hasobject:
        raise TypeError("a structured array with objects in it is not storable")
    small = dtype.kind in "biuf" and dtype.itemsize <= 8 and array.size <= _MOST_AS_A_LIST
    described = numpy.lib.format.dtype_to_descr(dtype)
    return array.tolist() if small else array.tobytes(), [kind, described, shape]


def _build_array(numpy: Any, data: Any, described: Any, shape: list[int], *missing: Any) -> Any:
    if described in ("O", "T"):
        items = numpy.fromiter(data, object, len(data))
        dtype = numpy.dtypes.StringDType(na_object=missing[0]) if missing else described
        return items.astype(dtype).reshape(shape)
    dtype = numpy.lib.format.descr_to_dtype(described)
    if isinstance(data, bytes):
        return numpy.frombuffer(data, dtype).reshape(shape).copy()
    if dtype.kind not in "biuf":
        raise ValueError("its array is damaged")
    return numpy.array(data, dtype).reshape(shape)


def _values(column: Any) -> Any:
    is_numpys = type(column.dtype).__module__.startswith("numpy")
    return column.to_numpy() if is_numpys else column.array


def _split_pandas(pandas: Any, value: Any) -> tuple[Any, list[Any]] | None:
    if value is pandas.NA:
        return None, ["NA"]
    if isinstance(value, pandas.Timestamp):
        zone = _in_zone(value.tz, [value]), getattr(value.tz, "zone", None)
        return str(value), ["Timestamp", value.asm8, *zone]
    if isinstance(value, pandas.Timedelta):
        return str(value), ["Timedelta", value.asm8]
    if isinstance(value, pandas.DataFrame):
        columns = [_values(column) for _, column in value.items()]
        return {"columns": value.columns, "index": value.index, "data": columns}, ["DataFrame"]
    if isinstance(value, pandas.Series):
        return {"name": value.name, "index": value.index, "data": _values(value)}, ["Series"]
    if isinstance(value, pandas.RangeIndex):
        return [value.start, value.stop, value.step], ["RangeIndex", value.name]
    if isinstance(value, pandas.MultiIndex):
        return [value.get_level_values(n) for n in range(value.nlevels)], ["MultiIndex"]
    if isinstance(value, pandas.Index):
        return _values(value), ["Index", value.name, _step(pandas, value)]
    if not isinstance(value, pandas.api.extensions.ExtensionArray):
        return None
    if isinstance(value, pandas.Categorical):
        return [value.codes, value.categories], ["Categorical", value.ordered]
    if isinstance(value, pandas.arrays.IntervalArray):
        return [value.left, value.right], ["IntervalArray", value.closed]
    if isinstance(value.dtype, pandas.DatetimeTZDtype):
        if name := getattr(value.tz, "zone", None):  # pytz's, which pandas 2 uses
            return value.tz_convert(ZoneInfo(name)), ["pytz", name]
        in_its_zone = _in_zone(value.tz, value[~value.isna()])
        return value.tz_convert(None).to_numpy(), ["zoned", in_its_zone]
    if isinstance(value, pandas.arrays.SparseArray):
        return _dense(value), ["SparseArray", str(value.dtype.subtype), value.fill_value]
    plain = str if isinstance(value.dtype, pandas.PeriodDtype) else lambda item: item
    items = zip(value.astype(object), value.isna(), strict=True)
    return [None if gap else plain(item) for item, gap in items], ["array", str(value.dtype)]


def _dense(sparse: Any) -> Any:
    """Return a sparse array as a dense one, of objects if its type cannot hold its gaps."""
    is_whole = sparse.dtype.subtype.kind in "biu"
    return sparse.to_numpy(object) if is_whole and sparse.isna().any() else sparse.to_dense()


def _step(pandas: Any, index: Any) -> str | None:
    """The name of its frequency, unless that leaves something out, such as business hours."""
    name: str | None = getattr(index, "freqstr", None)
    if name is None or isinstance(index, pandas.PeriodIndex):
        return None
    with suppress(ValueError):
        if pandas.tseries.frequencies.to_offset(name) == index.freq:
            return name
    return None


def _in_zone(zone: tzinfo | None, times: Iterable[datetime]) -> datetime:
    """Return any time in that zone, or else in one that can be stored and reads the same."""
    if not (zone is None or isinstance(zone, timezone) or zones.name_of(zone)):
        offsets = {time.utcoffset() or timedelta() for time in times}
        if len(offsets) > 1:
            raise TypeError(
                f"a column's zone, {zone!r}, has no name to store. Give tz_convert() a named one"
            )
        zone = timezone(offsets.pop()) if offsets else zone
    return datetime(2000, 1, 1, tzinfo=zone)


def _timestamp(pandas: Any, _: str, utc: Any, at: datetime, pytz_name: str | None) -> Any:
    if at.tzinfo is None:
        return pandas.Timestamp(utc)
    time = pandas.Timestamp(utc).tz_localize("UTC").tz_convert(at.tzinfo)
    return _in_pytz(pandas, time, pytz_name) if pytz_name else time


def _in_pytz(pandas: Any, times: Any, name: str) -> Any:
    with suppress(ImportError):
        return times.tz_convert(importlib.import_module("pytz").timezone(name))
    return times


def _series(pandas: Any, values: Any, **keywords: Any) -> Any:
    return pandas.Series(values, dtype=values.dtype, **keywords)  # or it would guess another


def _frame(pandas: Any, data: dict[str, Any]) -> Any:
    columns = {n: _series(pandas, values) for n, values in enumerate(data["data"])}
    frame = pandas.DataFrame(columns) if columns else pandas.DataFrame(index=data["index"])
    frame.index, frame.columns = data["index"], data["columns"]
    return frame


def _index(pandas: Any, values: Any, name: Any, step: str | None) -> Any:
    index = pandas.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if step:
        try:
            index.freq = step
        except ValueError:  # another version's name for it
            return index
    return index


def _extension_array(pandas: Any, items: list[Any], dtype: str) -> Any:
    if dtype not in ("Float32", "Float64"):
        return pandas.array(items, dtype=dtype)
    numbers = pandas.Series(items, dtype=dtype.lower()).to_numpy(copy=True)
    gaps = pandas.Series([item is None for item in items], dtype=bool).to_numpy(copy=True)
    return pandas.arrays.FloatingArray(numbers, gaps)  # array() would make a gap of NaN too


_BUILDERS: dict[str, Any] = {
    "ndarray": _build_array,
    "scalar": lambda *arguments: _build_array(*arguments)[()],
    "NA": lambda pandas, _: pandas.NA,
    "Timestamp": _timestamp,
    "Timedelta": lambda pandas, _, length: pandas.Timedelta(length),
    "DataFrame": _frame,
    "Series": lambda pandas, d: _series(pandas, d["data"], index=d["index"], name=d["name"]),
    "RangeIndex": lambda pandas, bounds, name: pandas.RangeIndex(*bounds, name=name),
    "MultiIndex": lambda pandas, levels: pandas.MultiIndex.from_arrays(levels),
    "Index": _index,
    "Categorical": lambda pandas, d, ordered: pandas.Categorical.from_codes(*d, ordered=ordered),
    "IntervalArray": lambda pandas, d, closed: pandas.arrays.IntervalArray.from_arrays(*d, closed),
    "SparseArray": lambda pandas, d, *dtype: pandas.array(d, dtype=pandas.SparseDtype(*dtype)),
    "zoned": lambda pandas, utc, at: pandas.array(utc).tz_localize("UTC").tz_convert(at.tzinfo),
    "pytz": _in_pytz,
    "array": _extension_array,
}


def join(data: Any, hint: list[Any] | None, lenient: bool = False) -> Any:
    """Build what ``split`` took apart. If ``lenient``, its plain data will do."""
    if not hint or hint[0] not in _BUILDERS:  # such as an instance's label
        return data
    kind, *details = hint
    name = "numpy" if kind in ("ndarray", "scalar") else "pandas"
    try:
        library = importlib.import_module(name)
    except ImportError:
        is_numbers = name == "numpy" and details[0] not in ("O", "T") and type(data) is not bytes
        if lenient or is_numbers:
            return data
        raise LookupError("it holds a value of NumPy's or pandas'; install that here") from None
    return _BUILDERS[kind](library, data, *details)
