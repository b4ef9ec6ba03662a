"""Large payloads in object storage, with pointers to them in the records.

An object is written before its pointer and removed after it, so no crash leaves a pointer alone.
A store writes and purges only in a folder of its own. It may *adopt* an object in another folder,
by putting a link to it in its own.
"""

from __future__ import annotations

import re
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from result_backends._engine.batches import read_batches
from result_backends._engine.describing import describe
from result_backends._engine.identity import identity_of, stored_identity
from result_backends._engine.layers.layer import Layer, converting
from result_backends._engine.layers.objects import ObjectFault, Objects
from result_backends._engine.store import DeleteCall, Fault, Searcher, Store
from result_backends._model import OMITTED, Change, Record, digest, is_internal_id
from result_backends._runtime.recent import put_newest
from result_backends.codec.payload import POINTER
from result_backends.errors import ResultTooLarge
from result_backends.settings import Settings

_FOLDER = r"[0-9a-f]{32}"
_FILE = r"(?P<task>[0-9a-f]{32})-[0-9a-f]{16}"
_POINTER = re.compile(rf"(?P<name>{_FOLDER}/{_FILE}) (?P<size>\d{{1,12}})".encode())
#: A link is named as its object is, and then for that object's folder.
_LINK = re.compile(rf"{_FOLDER}/(?P<file>{_FILE})\.(?P<folder>{_FOLDER})")
#: An object or a link, or the temporary file of either that a crash has left.
_OURS = re.compile(rf"{_FOLDER}/{_FILE}(\.{_FOLDER})?(\.[0-9a-f]{{8}})?")
#: A younger object may be waiting for its pointer.
_UNUSED_AFTER = 86400.0
_LONGEST_HEADER = 2 + 4 * 255
_MOST_NOTED = 10_000


def _header(task_id: str) -> bytes:
    """Return the start of an object or a link, which names its task for a purge."""
    key = task_id.encode("utf-8", "surrogatepass")
    return len(key).to_bytes(2) + key


def _target(record: Record) -> tuple[str, int] | None:
    """Return the name and size of a record's object. No pointer leads to another task's."""
    if not record.payload.startswith(POINTER) or is_internal_id(record.task_id):
        return None
    match = _POINTER.fullmatch(record.payload, len(POINTER))
    if match is None or match["task"].decode() != digest(record.task_id)[:32]:
        return None
    return match["name"].decode(), int(match["size"])


def _name(record: Record) -> str | None:
    return target[0] if (target := _target(record)) else None


def _as_heads(records: Iterable[Record]) -> list[Record]:
    return [record._replace(payload=OMITTED) if _target(record) else record for record in records]


def _is_over(change: Change, size: int) -> bool:
    return len(change.record.payload) > size and not is_internal_id(change.record.task_id)


class Offload(Layer):
    """Keeps each payload that is over ``offload_over`` as an object."""

    def __init__(self, inner: Store, settings: Settings) -> None:
        super().__init__(inner)
        self._objects = Objects(settings.offload or "", settings.attempt_timeout)
        self._over = settings.offload_over
        self._namespace = settings.namespace
        #: For each task that is being deleted: its objects, with their records' first tokens.
        self._noted: OrderedDict[str, dict[str, int]] = OrderedDict()

    def _folder(self, identity: str) -> str:
        """Return the folder of the store with this identity.

        The identity tells apart two stores at one address, and the address tells a store from its
        restored dump. The identity is read for each use, since an emptied store gets a new one.
        """
        address = self.inner.address() or f"{self.inner.uri()} {self._namespace}"
        return digest(f"{identity} {address}")[:32]

    # Writing.

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        try:
            return self._write(changes, self._over)
        except ResultTooLarge:  # the store's own limit is lower
            largest = max(len(change.record.payload) for change in changes)
            if not 1000 < largest <= self._over:
                raise
            return self._write(changes, largest // 2)

    def _write(self, changes: Sequence[Change], over: int) -> Sequence[bool]:
        sent, created = list(changes), {}
        if large := [index for index, change in enumerate(changes) if _is_over(change, over)]:
            folder = self._folder(identity_of(self.inner))
            for index in large:
                record = changes[index].record
                name = f"{folder}/{digest(record.task_id)[:32]}-{record.token:016x}"
                if self._objects.put(name, _header(record.task_id), record.payload):
                    created[index] = name
                pointer = POINTER + f"{name} {len(record.payload)}".encode()
                sent[index] = changes[index]._replace(record=record._replace(payload=pointer))
        if deleted := [change.record.task_id for change in changes if change.deletes]:
            self._note_objects(self._heads(deleted))
        accepted = self.inner.write(sent)
        if deleted:
            self._remove_noted(deleted)
        for index, name in created.items():
            if not accepted[index]:
                self._remove_refused(name, changes[index].record.task_id)
        return accepted

    def _remove_refused(self, name: str, task_id: str) -> None:
        """Remove the object that a refused attempt has created.

        One that an earlier attempt created stays, since that attempt may still reach the store.
        """
        if name not in self._pointed_to([task_id]):  # two processes may deliver the same write
            with suppress(ObjectFault):  # a purge finds it
                # A writer who may not read objects cannot have seen an earlier attempt's.
                self._objects.get(name, 0, 1)
                self._objects.remove(name)

    def delete(self, task_ids: Sequence[str], call: DeleteCall) -> None:
        self._note_objects(self._heads(task_ids))  # a ``_delete`` hook tells of no records
        self.inner.delete(task_ids, call._replace(on_replacing=self._note_objects))
        self._remove_noted(task_ids)

    def _note_objects(self, heads: Iterable[Record]) -> None:
        """Remember these records' objects, since a delete's retry may find the pointers gone."""
        for head in heads:
            if name := _name(head):
                names = {**self._noted.get(head.task_id, {}), name: head.first_token}
                put_newest(self._noted, head.task_id, names, _MOST_NOTED)

    def _remove_noted(self, task_ids: Sequence[str]) -> None:
        """Remove these tasks' noted objects, if their records are gone or have been made anew."""
        noted = {k: names for k in task_ids if (names := self._noted.get(k))}
        heads = {head.task_id: head for head in self._heads(list(noted))}
        for task_id, names in noted.items():
            head = heads.get(task_id)
            for name, first_token in names.items():
                if head is None or (head.first_token != first_token and _name(head) != name):
                    self._remove_forgotten(name)
            self._noted.pop(task_id, None)

    def _remove_forgotten(self, name: str) -> None:
        """Try twice to remove an object. Its task is gone, so a failure is not the call's."""
        for _ in range(2):
            with suppress(ObjectFault):  # a purge finds it
                self._objects.remove(name)
                return

    def _pointed_to(self, task_ids: Sequence[str]) -> set[str]:
        """Return the names of the objects that these tasks' records point to now."""
        return set(filter(None, map(_name, self._heads(task_ids))))

    def _heads(self, task_ids: Sequence[str]) -> Iterable[Record]:
        batches = read_batches(self.inner, task_ids)
        return (head for batch in batches for head in self.inner.heads(batch, True))

    # Reading.

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self._with_payloads(self.inner.read(task_ids, fresh))

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return _as_heads(self.inner.heads(task_ids, fresh))

    @cached_property
    def search(self) -> Searcher | None:
        return converting(self.inner.search, self._with_payloads, _as_heads)

    def _with_payloads(self, records: Iterable[Record]) -> list[Record]:
        return [whole for record in records if (whole := self._with_payload(record))]

    def _with_payload(self, record: Record) -> Record | None:
        """Return the record with its object's payload, or None if it has just been forgotten.

        A record whose object is lost keeps its pointer, and so cannot be decoded.
        """
        if (target := _target(record)) is None:
            return record
        (name, size), start = target, len(_header(record.task_id))
        try:
            data = self._objects.get(name, start, start + size)
        except ObjectFault as fault:
            # Without the right to list the bucket, S3 denies access to a missing object.
            if fault.transient or name in self._pointed_to([record.task_id]):
                raise
            data = None
        if data is not None and len(data) == size:
            return record._replace(payload=data)
        if name in self._pointed_to([record.task_id]):
            return record
        return next(iter(self.read([record.task_id], True)), None)

    # Purging.

    def old_objects(self) -> Sequence[str]:
        """Return the store's own objects and links that are old enough to be purged."""
        identity = stored_identity(self.inner)
        moment = time.time() - _UNUSED_AFTER
        return self.written_before(self._folder(identity), moment) if identity else []

    def written_before(self, folder: str, moment: float) -> Sequence[str]:
        """Return the objects and links in a folder that are older than this Unix time."""
        return [*filter(_OURS.fullmatch, self._objects.written_before(folder, moment))]

    def remove_unused(self, names: Sequence[str]) -> None:
        """Remove those of the store's own objects and links that no record points to."""
        used = self._pointed_to(sorted(set(self._tasks_of(names).values())))
        for name in names:
            link = _LINK.fullmatch(name)
            target = f"{link['folder']}/{link['file']}" if link else name
            if target not in used:
                self._objects.remove(target)
                if link:
                    self._objects.remove(name)

    def adopt(self, names: Sequence[str]) -> int:
        """Link to those of these objects that records point to, and return how many are new."""
        tasks = self._tasks_of(names)
        used = self._pointed_to(sorted(set(tasks.values())))
        own_folder, count = self._folder(identity_of(self.inner)), 0
        for name in used.intersection(tasks):
            folder, file = name.split("/")
            count += self._objects.put(f"{own_folder}/{file}.{folder}", _header(tasks[name]), b"")
        return count

    def _tasks_of(self, names: Sequence[str]) -> dict[str, str]:
        """Return the id of the task of each of these objects and links, unless it is damaged."""
        tasks = {}
        for name in names:
            start = self._objects.get(name, 0, _LONGEST_HEADER) or b""
            key = start[2 : 2 + int.from_bytes(start[:2])]
            with suppress(UnicodeDecodeError):
                tasks[name] = key.decode(errors="surrogatepass")
        return {name: task_id for name, task_id in tasks.items() if task_id}

    # Errors.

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
