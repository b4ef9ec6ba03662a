"""Users' text in the keys, columns and table names of stores that cannot hold all of it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence

# Each escape starts with the nearest storable character, so that text keeps its order.
_UNSAFE = re.compile("[\x00\x01\ud7ff-\udfff]")
_ESCAPED = re.compile("[\x01\ud7ff]([0-9a-f]{4})")
#: The most UTF-8 bytes that one character can become.
ESCAPED_BYTES = 7


def escape(text: str) -> str:
    """Text without NUL and lone surrogates. Ordinary text is unchanged."""
    return text if text.isascii() and text.isprintable() else _UNSAFE.sub(_escape_one, text)


def escape_all(texts: Sequence[str]) -> Sequence[str]:
    """``escape`` of each, with no work for each if all are ordinary."""
    whole = "".join(texts)
    ordinary = whole.isascii() and "\x00" not in whole and "\x01" not in whole
    return texts if ordinary else list(map(escape, texts))


def _escape_one(match: re.Match[str]) -> str:
    return ("\x01" if match[0] <= "\x01" else "\ud7ff") + f"{ord(match[0]):04x}"


def unescape(text: str) -> str:
    if "\x01" not in text and "\ud7ff" not in text:
        return text
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)


def key_prefix(namespace: str, kind: str) -> bytes:
    return f"{namespace}{namespace and ':'}rb:{kind}:".encode()


def table_name(namespace: str, kind: str) -> str:
    """A name that every database takes unquoted, and that differs for each namespace."""
    if not re.fullmatch(r"([a-z0-9]+(_[a-z0-9]+)*)?", namespace) or len(namespace) > 40:
        slug = re.sub(r"[^a-z0-9]+", "_", namespace.lower())[:22]
        namespace = f"{slug}__{hashlib.sha256(namespace.encode()).hexdigest()[:16]}"
    return f"rb_{kind}{namespace and '_'}{namespace}"
