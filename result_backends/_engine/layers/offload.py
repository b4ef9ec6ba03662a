"""Large payloads in object storage, with pointers to them in the records.

An object is written before its pointer and removed after it, so no crash leaves a pointer alone.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from result_backends._engine.batches import read_batches
from result_backends._engine.describing import describe
from result_backends._engine.layers.layer import Layer
from result_backends._engine.layers.objects import ObjectFault, Objects
from result_backends._engine.store import Fault, Store
from result_backends._model import OMITTED, Change, Query, Record, digest, is_internal_id
from result_backends._model.search import Found, Search
from result_backends.codec.payload import POINTER
from result_backends.errors import ResultTooLarge
from result_backends.settings import Settings

_NAME = r"[0-9a-f]{32}/([0-9a-f]{32})-[0-9a-f]{16}"
_TARGET = re.compile(rf"({_NAME}) (\d{{1,12}})".encode())
#: Ours, or the draft of one that a crash has left in a folder.
_OBJECT = re.compile(_NAME + r"(\.[0-9a-f]{8})?")
#: A younger object may be waiting for its pointer.
_UNUSED_AFTER = 86400.0
_LONGEST_HEADER = 2 + 4 * 255


def _header(task_id: str) -> bytes:
    """An object starts with its task's id, so that a purge can find the record."""
    key = task_id.encode("utf-8", "surrogatepass")
    return len(key).to_bytes(2) + key


def _target(record: Record) -> tuple[str, int] | None:
    """The name and size of its object. A record can lead to no object but one of its own."""
    if not record.payload.startswith(POINTER) or is_internal_id(record.task_id):
        return None
    match = _TARGET.fullmatch(record.payload, len(POINTER))
    own = match and match[2].decode() == digest(record.task_id)[:32]
    return (match[1].decode(), int(match[3])) if match and own else None


def _head(record: Record) -> Record:
    return record._replace(payload=OMITTED) if _target(record) else record


class Offload(Layer):
    def __init__(self, inner: Store, settings: Settings) -> None:
        super().__init__(inner)
        self._objects = Objects(settings.offload or "", settings.attempt_timeout)
        self._over = settings.offload_over
        self._namespace = settings.namespace
        #: Objects that we have written for writes whose outcome is not known yet.
        self._undecided: set[str] = set()

    @property
    def _folder(self) -> str:
        return digest(self.inner.address() or f"{self.inner.uri()} {self._namespace}")[:32]

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        try:
            return self._write(changes, self._over)
        except ResultTooLarge:  # the store's own limit is lower
            largest = max(len(change.record.payload) for change in changes)
            if not 1000 < largest <= self._over:
                raise
            return self._write(changes, largest // 2)

    def _write(self, changes: Sequence[Change], over: int) -> Sequence[bool]:
        sent = [self._put(c) if len(c.record.payload) > over else c for c in changes]
        removed = [change.record.task_id for change in changes if change.deletes]
        names = self._pointed_to(removed) if removed else set()
        accepted = self.inner.write(sent)
        for name in names and names - self._pointed_to(removed):
            self._remove_forgotten(name)
        for change, ok in zip(sent, accepted, strict=True):
            if (target := _target(change.record)) and target[0] in self._undecided:
                # An earlier attempt may have landed, and so be what refused this one.
                if not (ok or target[0] in self._pointed_to([change.record.task_id])):
                    with suppress(ObjectFault):  # a purge finds it
                        self._objects.remove(target[0])
                self._undecided.discard(target[0])
        return accepted

    def _put(self, change: Change) -> Change:
        record = change.record
        if is_internal_id(record.task_id):
            return change
        name = f"{self._folder}/{digest(record.task_id)[:32]}-{record.token:016x}"
        if self._objects.put(name, _header(record.task_id), record.payload):
            self._undecided.add(name)
        pointer = POINTER + f"{name} {len(record.payload)}".encode()
        return change._replace(record=record._replace(payload=pointer))

    def _pointed_to(self, task_ids: Sequence[str]) -> set[str]:
        batches = read_batches(self.inner, task_ids)
        heads = (head for batch in batches for head in self.inner.heads(batch, True))
        return {target[0] for head in heads if (target := _target(head))}

    def _whole(self, records: Iterable[Record]) -> Iterator[Record]:
        """One whose object is lost keeps its pointer, and so cannot be decoded."""
        for record in records:
            if target := _target(record):
                name, size = target
                start = len(_header(record.task_id))
                try:
                    data = self._objects.get(name, start, start + size)
                except ObjectFault as fault:
                    # Without the right to list the bucket, S3 denies access to a missing object.
                    if fault.transient or name in self._pointed_to([record.task_id]):
                        raise
                    data = None
                if data is not None and len(data) == size:
                    record = record._replace(payload=data)
                elif name not in self._pointed_to([record.task_id]):
                    yield from self.read([record.task_id], True)  # it has just been forgotten
                    continue
            yield record

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self._whole(self.inner.read(task_ids, fresh))

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return map(_head, self.inner.heads(task_ids, fresh))

    def list(self, query: Query) -> Sequence[Record]:
        return [*self._whole(self.inner.list(query))]

    def find(self, search: Search, heads: bool) -> Found:
        records, below = self.inner.find(search, heads)
        return Found([*map(_head, records)] if heads else [*self._whole(records)], below)

    def delete(self, task_ids: Sequence[str]) -> None:
        names = self._pointed_to(task_ids)
        self.inner.delete(task_ids)
        for name in names:
            self._remove_forgotten(name)

    def _remove_forgotten(self, name: str) -> None:
        """A retry of the whole call would find no pointer, and so is no help."""
        for _ in range(2):
            with suppress(ObjectFault):  # a purge finds it
                self._objects.remove(name)
                return

    def old_objects(self) -> Sequence[str]:
        names = self._objects.written_before(self._folder, time.time() - _UNUSED_AFTER)
        return [name for name in names if _OBJECT.fullmatch(name)]

    def remove_unused(self, names: Sequence[str]) -> None:
        task_ids = set()
        for name in names:
            start = self._objects.get(name, 0, _LONGEST_HEADER) or b""
            with suppress(UnicodeDecodeError):
                task_ids.add(
                    start[2 : 2 + int.from_bytes(start[:2])].decode(errors="surrogatepass")
                )
        for name in set(names) - self._pointed_to(sorted(task_ids - {""})):
            self._objects.remove(name)

    def classify(self, error: Exception) -> Fault:
        if isinstance(error, ObjectFault):
            return Fault(error.transient, error.transient, outcome_unknown=False)
        return self.inner.classify(error)

    def reset(self, error: Exception) -> None:
        if not isinstance(error, ObjectFault):
            self.inner.reset(error)

    def describe(self, error: BaseException) -> str:
        if isinstance(error, ObjectFault):
            return "offload: " + describe(error.__cause__ or error, self.traits.secrets)
        return self.inner.describe(error)
