"""The keys beside a record's, which are in the same slot of a cluster, and patterns of keys."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import chain, count

from redis.crc import key_slot

_CLOSING_BRACE = ord("}")


def journal_key(key: bytes) -> bytes:
    return _beside(key, b"rb:group:")


def facts_key(key: bytes) -> bytes:
    return _beside(key, b"rb:group:f")


def facts_keys(prefix: bytes, keys: list[bytes]) -> list[bytes]:
    """Of keys that start with ``prefix``, quickly, since every read needs them."""
    start = _facts_prefix(prefix)
    return [
        start + key + b"}" if start and _CLOSING_BRACE not in key else facts_key(key)
        for key in keys
    ]


@lru_cache(256)
def _facts_prefix(prefix: bytes) -> bytes | None:
    return None if b"{" in prefix else prefix.removesuffix(b"task:") + b"group:f{"


def _beside(key: bytes, kind: bytes) -> bytes:
    prefix = key[: key.index(b"rb:task:")] + kind
    return _with_braces(prefix, key) if b"}" in key or b"{" in prefix else b"%b{%b}" % (prefix, key)


@lru_cache(1024)
def _with_braces(prefix: bytes, key: bytes) -> bytes:
    """A cluster hashes what is between a key's first braces, so find text that hashes alike."""
    tags = chain([key.partition(b"{")[2].partition(b"}")[0]], (b"%d" % n for n in count()))
    names, slot = (b"%b{%b}%b" % (prefix, tag, key) for tag in tags), key_slot(key)
    return next(name for name in names if key_slot(name) == slot)


def escaped(key: bytes) -> bytes:
    """As a pattern that matches only itself."""
    return re.sub(rb"[][*?\\]", rb"\\\g<0>", key)
