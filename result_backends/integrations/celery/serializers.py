"""Celery's ``result_serializer``, ``result_accept_content`` and ``result_compression``."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from kombu import serialization
from kombu.utils import json as kombu_json

from result_backends.codec import values
from result_backends.codec.formats import parse_compression, refuse_merged_keys, register_serializer
from result_backends.codec.payload import Codec
from result_backends.errors import ConfigurationError
from result_backends.integrations.celery.internals import kombu_formats

_OURS = ("json", "msgpack", "pickle")


class _KombuJSON(NamedTuple):
    """Holds a value of a type that was registered with kombu."""

    text: str


values.register_type(_KombuJSON, "kombu-json", lambda value: value.text, kombu_json.loads)


def _as_kombu_would(value: Any) -> Any:
    """Simplify a value as kombu does, so that a task can return what it could on Celery's own."""
    simpler = kombu_json.JSONEncoder().default(value)
    tagged = isinstance(simpler, dict) and simpler.keys() == {"__type__", "__value__"}
    return _KombuJSON(kombu_json.dumps(simpler)) if tagged else simpler


def _dump_json(value: Any) -> bytes:
    text: str = kombu_json.dumps(value)
    refuse_merged_keys(text)
    return text.encode()


def _bridge(name: str) -> str:
    """Register one of kombu's serializers with us, and return our name for it."""
    if name in _OURS:
        return name
    formats = kombu_formats()
    if name not in formats:
        raise ConfigurationError(f"result_serializer {name!r} is not registered with kombu")
    content_type, encoding = formats[name]
    ours = f"celery.{name.lower().replace('/', '.')}"[:40]
    register_serializer(
        ours,
        lambda value: serialization.dumps(value, serializer=name)[2],
        lambda data: serialization.loads(data, content_type, encoding, accept={content_type}),
        safe=False,
    )
    return ours


def _accepted(given: Mapping[str, Any]) -> list[str]:
    listed = given.get("result_accept_content") or given.get("accept_content") or ()
    names = (serialization.registry.type_to_name.get(entry, entry) for entry in listed)
    return [_bridge(name) for name in names if name in kombu_formats()]


def settings(given: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"accept": _accepted(given)}
    if serializer := given.get("result_serializer"):
        found["serializer"] = _bridge(serializer)
    if compression := given.get("result_compression"):
        try:
            found["compression"] = parse_compression(compression)
        except ValueError:
            warnings.warn(f"result_compression {compression!r}: using zlib instead", stacklevel=2)
            found["compression"] = "zlib"
    return found


def adapt(codec: Codec, given: Mapping[str, Any]) -> None:
    codec.extend(_as_kombu_would)
    codec.substitute("json", _dump_json, kombu_json.loads)
    codec.exclusive = given.get("result_serializer") == "auth"
    if given.get("result_accept_content"):
        codec.accept = set(_accepted(given))  # as in Celery, this may exclude our own serializer
