"""Checks that what ``unwrap`` has made of stored data is still the value that was stored."""

from __future__ import annotations

import dataclasses
import enum
import json
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

from result_backends.codec import arrays, plain
from result_backends.codec.equality import same
from result_backends.codec.instances import Label, Labelled, has_same_types

_SCALARS = {str, int, float, bool, bytes, type(None)}
_COLLECTIONS = list, tuple, set, frozenset, deque
_COMPARABLE = *_SCALARS, *_COLLECTIONS, dict, date, time, timedelta, Decimal, UUID
_MASKS = "**********", b"**********", b"b'**********'"
_MASKED = "it is a secret, and only its mask is stored"


class Rule(enum.Enum):
    """Says how far a value may differ from the data that it was made of."""

    #: Not at all, as in an instance that is read as its own class.
    EQUAL = enum.auto()
    #: In form alone: a list may become a tuple, text a date, and an instance its data.
    SAME_DATA = enum.auto()
    #: The same, but a dict was no instance, so a class that is given one may do as it likes.
    SAME_DATA_OR_VALIDATED = enum.auto()
    #: In any way, as inside such a class.
    VALIDATED = enum.auto()


class Changed(Exception):
    """A value is not the one that was stored. No message quotes either, as it may be a secret."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.path) or 'the value'}: {self.reason}"


class Lost(Changed):
    """Says that no other form can match: what is missing was never stored, or is the class."""


@dataclasses.dataclass
class Comparison:
    """Walks stored data and a value side by side. Raises ``Changed`` where they differ."""

    #: Finds the class that a label names, among those that were asked for.
    class_of: Callable[[Label], type | None]
    #: Validates data for a class's field of that name.
    validate_field: Callable[[type, str, Any], Any]

    def check(self, stored: Any, value: Any, rule: Rule) -> None:
        if type(stored) in _SCALARS and type(value) is type(stored) and value == stored:
            return
        _refuse_mask(value)
        if isinstance(stored, Labelled):
            self._check_labelled(stored.data, stored.label, value, rule)
        elif type(value) is type(stored) and not _is_comparable(stored):
            if hasattr(value, "__pydantic_fields__"):  # its validators run on an instance too
                self._check_fields({**(plain.fields_of(stored) or {})}, value, Rule.EQUAL)
        elif isinstance(value, enum.Enum) and rule is not Rule.EQUAL:
            self.check(stored, value.value, rule)
        elif _is_made_of(stored, value) and rule is not Rule.EQUAL:
            validated = rule is Rule.SAME_DATA_OR_VALIDATED
            self._check_instance(stored, value, Rule.VALIDATED if validated else rule)
        elif isinstance(stored, dict) and isinstance(value, Mapping):
            self._check_mapping(stored, value, rule)
        elif isinstance(stored, _COLLECTIONS) and isinstance(value, _COLLECTIONS):
            self._check_collection(stored, value, rule)
        elif type(value) is type(stored) and (parts := arrays.parts_of(stored)):
            self.check(
                parts, arrays.parts_of(value), rule if rule is Rule.VALIDATED else Rule.EQUAL
            )
        elif isinstance(value, _COLLECTIONS) and rule is not Rule.EQUAL and _is_ndarray(stored):
            self._check_collection(list(stored), value, rule)
        elif not (rule is Rule.VALIDATED or same(stored, value)) and (
            rule is Rule.EQUAL or not _is_other_form(stored, value)
        ):
            raise _changed(type(stored).__name__, value)

    def _check_at(self, place: object, stored: Any, value: Any, rule: Rule) -> None:
        try:
            self.check(stored, value, rule)
        except Changed as change:
            change.path.insert(0, str(place))
            raise

    def _check_labelled(self, data: Any, label: Label | None, value: Any, rule: Rule) -> None:
        if label is None:
            self.check(data, value, rule if rule is Rule.VALIDATED else Rule.SAME_DATA)
            return
        if label.content == "mask":
            raise Lost(_MASKED)
        if type(value) in _SCALARS or type(value) in (dict, *_COLLECTIONS):
            if rule is Rule.EQUAL:
                raise _changed(label.class_name, value)
            self.check(data, value, rule)
            return
        written = self.class_of(label)
        if written is not None and type(value) is not written:
            raise Lost(_changed(label.class_name, value).reason)
        is_own = type(value).__name__.partition("[")[0] == label.class_name.partition("[")[0]
        if is_own and label.content == "part":
            raise Lost(
                f"the {label.class_name} held more than was stored, in an excluded field, a "
                "private attribute, a subclass, or a field that its serializer changes"
            )
        fields, is_unchanged = _fields_of(value), is_own and has_same_types(type(value), label)
        if is_unchanged and label.content == "fields" and fields and fields.keys() == data.keys():
            self._check_fields(data, value, Rule.EQUAL)
        elif is_unchanged and getattr(value, "__pydantic_root_model__", False):
            self._check_instance(data, value, Rule.EQUAL)
        else:
            self.check(data, value, Rule.SAME_DATA)

    def _check_instance(self, stored: Any, value: Any, rule: Rule) -> None:
        """A model's data may be what its serializers made of its fields."""
        if not plain.is_model(value):
            self._check_fields(stored, value, rule)
            return
        dump = plain.as_data(value)
        if value.__pydantic_root_model__:
            self._check_fields({"root": stored}, value, rule, {"root": dump})
        elif isinstance(stored, dict) and isinstance(dump, dict):
            self._check_fields(stored, value, rule, dump)
        else:
            self.check(stored, dump, rule)

    def _check_fields(
        self, stored: dict[Any, Any], value: Any, rule: Rule, dump: Mapping[str, Any] = {}
    ) -> None:
        """A field that only one side has is the reader's to ignore, or to give its default."""
        unset = plain.left_out_of_init(value) if rule is not Rule.EQUAL else []
        for name, item in (_fields_of(value) or {}).items():
            key = next((key for key in _keys_for(value, name) if key in stored), None)
            if key is None:
                _refuse_mask(item)
                continue
            if name in unset and not same(stored[key], item):
                item = self.validate_field(type(value), name, stored[key])
                object.__setattr__(value, name, item)
            try:
                self._check_at(name, stored[key], item, rule)
            except Changed as change:
                if isinstance(change, Lost) or key not in dump or dump[key] is item:
                    raise
                self._check_at(name, stored[key], dump[key], rule)

    def _check_mapping(self, stored: dict[Any, Any], value: Mapping[Any, Any], rule: Rule) -> None:
        if len(stored) != len(value):
            _refuse_unless_validated(rule, "it would gain or lose keys")
            return
        pairs: Any = value.items()
        if stored.keys() == value.keys():  # a TypedDict has an order of its own
            pairs = ((key, value[key]) for key in stored)
        for (stored_key, stored_item), (key, item) in zip(stored.items(), pairs, strict=True):
            # JSON makes text of every key.
            if rule is Rule.EQUAL or not _is_key_for(stored_key, key):
                self.check(stored_key, key, rule)
            self._check_at(key if type(key) in (str, int) else "?", stored_item, item, rule)

    def _check_collection(self, stored: Any, value: Any, rule: Rule) -> None:
        if hasattr(value, "_fields") and rule is not Rule.EQUAL:
            value = value[: len(stored)]  # a named tuple's further fields have their defaults
        if len(stored) != len(value):
            _refuse_unless_validated(rule, "it would gain or lose items")
            return
        is_set = [isinstance(each, set | frozenset) for each in (stored, value)]
        if rule is Rule.EQUAL and not (all(is_set) or isinstance(value, type(stored))):
            raise _changed(type(stored).__name__, value)
        if any(is_set):
            self._check_in_any_order(stored, value, rule)
            return
        for number, (stored_item, item) in enumerate(zip(stored, value, strict=True)):
            self._check_at(number, stored_item, item, rule)

    def _check_in_any_order(self, stored: Any, value: Any, rule: Rule) -> None:
        unmatched, others = defaultdict(list), []
        for item in value:
            _refuse_mask(item)
            unmatched[_outline(item)].append(item)
        for stored_item in stored:
            alike = unmatched[_outline(stored_item)]
            for number, item in enumerate(alike):
                with suppress(Changed):
                    self.check(stored_item, item, rule)
                    del alike[number]
                    break
            else:
                others.append(stored_item)
        # A time or a URL need not print as the text that it was read from.
        if rule is not Rule.VALIDATED:
            for stored_item, item in zip(others, chain(*unmatched.values()), strict=True):
                self.check(stored_item, item, rule)


def _changed(was: str, value: Any) -> Changed:
    becomes = type(value).__name__
    return Changed(
        f"the stored {was} would change" + ("" if was == becomes else f" into a {becomes}")
    )


def _refuse_unless_validated(rule: Rule, reason: str) -> None:
    if rule is not Rule.VALIDATED:
        raise Changed(reason)


def _refuse_mask(value: Any) -> None:
    if plain.is_secret(value) and value.get_secret_value() in _MASKS:
        raise Lost(_MASKED)


def _is_comparable(value: Any) -> bool:
    """Return whether it is of the format's own types.

    A pickled or registered one may have no ``==``.
    """
    return isinstance(value, _COMPARABLE) or arrays.parts_of(value) is not None


def _is_ndarray(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


def _fields_of(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return plain.fields_of(value)


def _is_made_of(stored: Any, value: Any) -> bool:
    """Return whether the value is an instance that was built from that data."""
    return plain.is_model(value) or (isinstance(stored, dict) and _fields_of(value) is not None)


def _keys_for(value: Any, name: str) -> Iterator[str]:
    yield name
    field = getattr(type(value), "__pydantic_fields__", {}).get(name)
    if isinstance(alias := getattr(field, "validation_alias", None), str):
        yield alias


def _is_other_form(stored: Any, value: Any) -> bool:
    """Return whether the value was read from its text, or is an iterator over the stored items."""
    if isinstance(value, Iterator):
        return isinstance(stored, _COLLECTIONS)
    if not isinstance(stored, str) or isinstance(value, str | bytes | int | float | None):
        return False
    is_time = isinstance(value, date | time | timedelta)
    return not (is_time and re.search(r"[.,]\d{6}0*[1-9]", stored))  # under a microsecond


def _is_key_for(stored: Any, key: Any) -> bool:
    key = key.value if isinstance(key, enum.Enum) else key
    return isinstance(stored, str) and isinstance(key, int | float) and stored == json.dumps(key)


def _outline(value: Any) -> Hashable:
    """Return something that is the same for an item of a set and for its stored form."""
    value = arrays.as_number(value)
    if isinstance(value, Labelled | enum.Enum):
        return _outline(value.data if isinstance(value, Labelled) else value.value)
    if isinstance(value, _COLLECTIONS):
        return frozenset(Counter(map(_outline, value)).items())
    if (fields := value if isinstance(value, dict) else plain.fields_of(value)) is not None:
        return _outline(list(fields.values()))
    if isinstance(value, int | float) and value == value:
        return value
    return value.isoformat() if isinstance(value, date | time) else str(value)
