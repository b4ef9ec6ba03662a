"""Naming the keys beside a record's, and patterns of keys."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import chain, count

from redis.crc import key_slot


def journal_key(key: bytes) -> bytes:
    return key_beside(key, b"rb:group:")


def key_beside(key: bytes, kind: bytes) -> bytes:
    """Return the key of this kind that belongs to a record, and is in its slot of a cluster."""
    prefix = key[: key.index(b"rb:task:")] + kind
    return _with_braces(prefix, key) if b"}" in key or b"{" in prefix else b"%b{%b}" % (prefix, key)


@lru_cache(1024)
def _with_braces(prefix: bytes, key: bytes) -> bytes:
    """Find a name that hashes as ``key`` does. A cluster hashes what the first braces enclose."""
    tags = chain([key.partition(b"{")[2].partition(b"}")[0]], (b"%d" % n for n in count()))
    names, slot = (b"%b{%b}%b" % (prefix, tag, key) for tag in tags), key_slot(key)
    return next(name for name in names if key_slot(name) == slot)


def escaped(key: bytes) -> bytes:
    """Return a pattern that matches only this key."""
    return re.sub(rb"[][*?\\]", rb"\\\g<0>", key)
