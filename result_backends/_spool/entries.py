"""An outcome as one file: its name and its bytes. docs/storage-format.md describes both."""

from __future__ import annotations

import re
import zlib
from typing import Any, NamedTuple

import msgpack

from result_backends._migrations import spool as format_2
from result_backends._model import READY_STATES, Change, Record, digest, is_internal_id
from result_backends._model.lifetimes import ByName
from result_backends._model.packed_fields import pack_fields, unpack_fields
from result_backends._runtime import clock

_MARKER = b"rbs3"
_CHECKSUM_AT, _BODY_AT = 4, 8
_PLAIN_FIELDS = Record._fields.index("source")
# No earlier release takes such a name for an entry's, and so none touches the file.
_NAME = re.compile(
    r"([0-9]{20})-[0-9a-f]{16}-([0-9]+)-([0-9a-f]{32})-(\w*)-(\w*)\.(?:entry|([0-9]+)\.doubtful)"
)
_NEVER = 2**63 - 1


class Damaged(ValueError):
    """The bytes are not what was written, as after a crash or a fault of the disk."""


class SpooledOutcome(NamedTuple):
    """Holds what an entry's file contains."""

    record: Record
    #: The states that it must not replace, as its writer had them.
    never: frozenset[str]
    #: Microseconds for which its call went on trying the store, before it was spooled.
    tried_for: int = 0
    #: As in ``Change``. The writer's rules count, whoever delivers it.
    by_name: ByName | None = None


class Owner(NamedTuple):
    """Says whose records a process sees at its store's address."""

    #: A digest of the login, or "" where there is none.
    login: str = ""
    #: The store's identity, or "" while it is not known.
    identity: str = ""

    def may_deliver(self, writer: Owner) -> bool:
        """Return whether an entry of that writer is meant for the store that this one sees."""
        return self._sees_store_of(writer) or writer.login in ("", self.login)

    def on_behalf_of(self, sender: Owner) -> Owner:
        """Return the sender if both see one store, so that all of its login's entries pass."""
        return sender if self._sees_store_of(sender) else self

    def _sees_store_of(self, other: Owner) -> bool:
        return bool(self.identity) and self.identity == other.identity


class EntryFile(NamedTuple):
    """Holds what an entry's name says, so that no file need be opened to count or order them."""

    written_at: int
    name: str
    size: int
    #: What ``task_key`` gives for its task, or None if the name does not say.
    task: str | None = None
    writer: Owner = Owner()
    #: When a doubtful entry expires, until which only a person may deliver it. Otherwise 0.
    doubtful_until: int = 0


def can_be_spooled(change: Change) -> bool:
    """Return whether this is an outcome with no condition, which needs no answer from the store."""
    record = change.record
    conditional = change.only is not None or change.before is not None or not change.create
    return record.state in READY_STATES and not (
        conditional or change.verbatim or is_internal_id(record.task_id)
    )


def task_key(task_id: str) -> str:
    """Return what stands for a task in a file's name."""
    return digest(task_id)[:32]


def file_for(record: Record, size: int, writer: Owner) -> EntryFile:
    task = task_key(record.task_id)
    parts = f"{record.updated_at:020d}", f"{record.token:016x}", str(size), task, *writer
    return EntryFile(record.updated_at, "-".join(parts) + ".entry", size, task, writer)


def doubtful_name(file: EntryFile, record: Record) -> str:
    """Return the name under which an entry waits for a person to decide on it."""
    stem = file_for(record, file.size, file.writer).name.removesuffix(".entry")
    return f"{stem}.{record.expires_at or _NEVER}.doubtful"


def file_named(name: str) -> EntryFile | None:
    """Return what a file's name says, or None if it is no entry's."""
    if found := _NAME.fullmatch(name):
        writer, doubtful_until = Owner(found[4], found[5]), int(found[6] or 0)
        return EntryFile(int(found[1]), name, int(found[2]), found[3], writer, doubtful_until)
    if found := format_2.NAME.fullmatch(name):
        return EntryFile(int(found[1]), name, int(found[2]))
    return None


def dump(change: Change) -> bytes:
    record = change.record
    tried_for = max(0, clock.now() - record.updated_at)
    fields = record[:_PLAIN_FIELDS], pack_fields(record), sorted(change.never), tried_for
    more = [change.by_name] if change.by_name else []
    body: bytes = msgpack.packb([*fields, *more], unicode_errors="surrogatepass")
    return _MARKER + _checksum(body) + body


def load(data: bytes) -> SpooledOutcome:
    """Return the outcome in a file's bytes, or raise ``Damaged``."""
    marker, checksum, body = data[:_CHECKSUM_AT], data[_CHECKSUM_AT:_BODY_AT], data[_BODY_AT:]
    if marker not in (_MARKER, format_2.MARKER) or checksum != _checksum(body):
        raise Damaged("its checksum is wrong")
    try:
        fields = msgpack.unpackb(body, use_list=False, unicode_errors="surrogatepass")
        if marker == format_2.MARKER:
            return SpooledOutcome(*format_2.unpack(fields))
        plain, optional, never, *more = fields
        record = Record._make((*plain, *unpack_fields(optional)))
        by_name = _by_name(*more[1:]) if more[1:] else None
        return SpooledOutcome(record, frozenset(never), int(more[0]) if more else 0, by_name)
    except (TypeError, ValueError, LookupError):
        raise Damaged("it holds no outcome") from None


def _by_name(pairs: Any) -> ByName:
    by_name = tuple((name and str(name), ttl and float(ttl)) for name, ttl in pairs)
    if by_name[-1][0] is not None:
        raise ValueError("no lifetime is for every name")
    return by_name


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4)
