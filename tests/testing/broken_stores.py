"""Stores with one fault each, under the contract. Another test runs these, and they fail."""

import functools
import pickle
import threading
import time
from pathlib import Path

import pytest

from result_backends import Backend
from result_backends._model import digest
from result_backends.stores.memory import MemoryBackend
from result_backends.stores.sql import SQLBackend
from result_backends.testing import BackendContract, fake_backend

#: By the name of its class here: the test of the contract that must catch each store.
CAUGHT_BY = {}


def caught_by(test):
    def add(cls):
        class Contract(BackendContract):
            @pytest.fixture
            def another_backend(self, tmp_path):
                scheme = "sqlite:///" if issubclass(cls, SQLBackend) else "memory://"
                return functools.partial(cls, f"{scheme}{tmp_path}/store")

            @pytest.fixture
            def backend(self, another_backend):
                with another_backend() as backend:
                    yield backend

        globals()[f"Test{cls.__name__}"] = Contract
        CAUGHT_BY[cls.__name__] = test
        return cls

    return add


@caught_by("test_no_write_replaces_a_final_state[SUCCESS]")
class NoGuard(MemoryBackend):
    def _write(self, changes):
        return super()._write([c._replace(never=frozenset()) for c in changes])


@caught_by("test_racing_first_writes_have_one_winner[SUCCESS-False]")
class GuardIsNotAtomic(MemoryBackend):
    def _write(self, changes):
        stored = {r.task_id: r for r in self._read([c.record.task_id for c in changes])}
        allowed = [c.apply(stored.get(c.record.task_id)) is not None for c in changes]
        time.sleep(0.05)
        kept = [c for c, ok in zip(changes, allowed, strict=True) if ok]
        super()._write([c._replace(never=frozenset(), only=None) for c in kept])
        return allowed


@caught_by("test_racing_processes_have_one_winner")
class GuardIsOneThreadLock(Backend):
    """A file for each record. It is safe among threads, and so within one process."""

    lock = threading.Lock()

    def file(self, task_id):
        return Path(f"/{self.url.path}-{digest(task_id)}")

    def _write(self, changes):
        return list(map(self.swap, changes))

    def swap(self, change):
        with self.lock:
            task_id = change.record.task_id
            record = change.apply(next(iter(self._read([task_id])), None))
            if record is not None:
                draft = self.file(str(record.token))
                draft.write_bytes(pickle.dumps(record))
                draft.replace(self.file(task_id))
        return record is not None

    def _read(self, task_ids):
        return [pickle.loads(f.read_bytes()) for f in map(self.file, task_ids) if f.exists()]

    def _delete(self, task_ids):
        for task_id in task_ids:
            self.file(task_id).unlink(missing_ok=True)


@caught_by("test_racing_backends_have_one_winner")
class GuardIsALockForEachBackend(GuardIsOneThreadLock):
    def __init__(self, url, **settings):
        super().__init__(url, **settings)
        self.lock = threading.Lock()


@caught_by("test_namespaces_keep_records_apart")
class IgnoresNamespace(SQLBackend):
    def __init__(self, url, namespace=None):
        super().__init__(url)


@caught_by("test_each_record_has_its_own_expiry")
class NoExpiry(MemoryBackend):
    def _write(self, changes):
        return super()._write([c._replace(ttl=None) for c in changes])


@caught_by("test_ids_are_compared_exactly")
class FoldsCase(MemoryBackend):
    def _write(self, changes):
        folded = [c.record._replace(task_id=c.record.task_id.lower()) for c in changes]
        return super()._write([c._replace(record=r) for c, r in zip(changes, folded, strict=True)])

    def _read(self, task_ids):
        read = super()._read
        return [r._replace(task_id=i) for i in task_ids for r in read([i.lower()])]


@caught_by("test_a_delete_removes_its_own_id_alone[forget]")
class DeleteTrimsIds(MemoryBackend):
    def _delete(self, task_ids):
        super()._delete([task_id.strip() for task_id in task_ids])


@caught_by("test_a_delete_removes_its_own_id_alone[forget]")
class DeleteAlsoTakesTheTrimmedId(MemoryBackend):
    def _delete(self, task_ids):
        super()._delete([*task_ids, *(task_id.rstrip() for task_id in task_ids)])


@caught_by("test_a_record_is_found_under_its_own_id_alone")
class ReadFallsBackOnTheTrimmedId(MemoryBackend):
    def _read(self, task_ids):
        read = super()._read
        return [r._replace(task_id=i) for i in task_ids for r in read([i]) or read([i.strip()])]


@caught_by("test_a_write_changes_its_own_id_alone")
class WriteAlsoUpdatesTheTrimmedId(MemoryBackend):
    def _write(self, changes):
        for change in changes:
            if (trimmed := change.record.task_id.strip()) != change.record.task_id:
                record = change.record._replace(task_id=trimmed)
                super()._write([change._replace(record=record, create=False)])
        return super()._write(changes)


@caught_by("test_a_delete_removes_its_own_journal_alone")
class DropsTheTrimmedIdsJournal(MemoryBackend):
    def _delete(self, task_ids):
        super()._delete(task_ids)
        for task_id in task_ids:
            for other in [key for key in self._rb_tables.logs if key.strip() == task_id.strip()]:
                del self._rb_tables.logs[other]


@caught_by("test_an_id_may_be_longer_than_a_tasks")
class DeleteCutsIds(MemoryBackend):
    def _delete(self, task_ids):
        super()._delete([task_id[:255] for task_id in task_ids])


@caught_by("test_groups_and_members_go_by_their_whole_names")
class CutsMembersNames(MemoryBackend):
    def _group_add(self, group, member, payload, ttl):
        return super()._group_add(group, member[:40].ljust(64, "0"), payload, ttl)


@caught_by("test_no_write_of_a_run_replaces_a_later_one")
class LosesTheRun(MemoryBackend):
    def _write(self, changes):
        return super()._write([c._replace(record=c.record._replace(run=None)) for c in changes])


@caught_by("test_a_write_recognises_itself_after_a_lost_reply")
class NoTokens(MemoryBackend):
    def _read(self, task_ids):
        return [r._replace(token=0, first_token=0) for r in super()._read(task_ids)]


@caught_by("test_a_member_counts_once_and_keeps_its_first_payload")
class CountsAMemberTwice(MemoryBackend):
    def _group_add(self, group, member, payload, ttl):
        return super()._group_add(group, digest(member + payload.hex()), payload, ttl)


@caught_by("test_of_racing_members_exactly_one_claims_the_full_group")
class UndercountsMembers(MemoryBackend):
    def _group_add(self, *arguments):
        return super()._group_add(*arguments) - 1


@caught_by("test_a_large_group_is_read_whole")
class ReadsOnePageOfAGroup(MemoryBackend):
    def _group_read(self, group, cursor):
        members, _ = super()._group_read(group, cursor)
        return dict(list(members.items())[:1000]), None


@caught_by("test_dropping_a_group_empties_it_and_no_other")
class KeepsDroppedGroups(MemoryBackend):
    def _group_drop(self, group):
        pass


class Subscription:
    """Confirms each id, and then says what ``news`` gives."""

    def __init__(self, news):
        self.news, self.ids, self.unconfirmed = news, [], []

    def add(self, task_ids):
        self.ids += task_ids
        self.unconfirmed += task_ids

    def poll(self, timeout):
        time.sleep(timeout)
        confirmed, self.unconfirmed = self.unconfirmed, []
        return confirmed or self.news(self.ids)

    def remove(self, task_ids):
        pass

    def close(self):
        pass


@caught_by("test_each_write_to_a_subscribed_id_is_announced")
class PushesNothing(MemoryBackend):
    def _subscribe(self):
        return Subscription(lambda task_ids: [])


@caught_by("test_each_write_to_a_subscribed_id_is_announced")
class PushesEverythingAlways(MemoryBackend):
    def _subscribe(self):
        return Subscription(list)


@caught_by("test_purge_keeps_every_record_that_has_not_expired")
class PurgesLiveRecords(MemoryBackend):
    def _purge(self, limit):
        self._delete(
            [record.task_id for record in self._scan(None)[0] if record.state == "STARTED"]
        )
        return super()._purge(limit)


@caught_by("test_purge_removes_expired_records_and_counts_them")
class PurgesNothing(MemoryBackend):
    def _purge(self, limit):
        return 0

    def _count_expired(self):
        return 0


@caught_by("test_purge_removes_expired_records_and_counts_them")
class IgnoresThePurgeLimit(MemoryBackend):
    def _purge(self, limit):
        return super()._purge(10**9)


class TestWithOneFixture(BackendContract):
    @pytest.fixture
    def backend(self):
        return fake_backend()
