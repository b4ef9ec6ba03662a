"""Every call of a store compares ids exactly, however alike they are."""

from __future__ import annotations

import pytest

from result_backends._engine import changes
from result_backends._groups.groups import groups_of
from result_backends._model import LONGEST_ID, digest, new_record
from result_backends.backend import Backend
from result_backends.meta import Write
from result_backends.testing.contract.helpers import needs
from result_backends.testing.contract.records import IDS

#: Some of these meet if a store trims, cuts, folds, normalises or matches them as patterns.
_ALIKE = [*IDS, "job\n", "\tjob", "job\xa0", "\uff4aob", "x" * 254, "a%", "a*", "1.0"]


def _present(backend: Backend, payload: bool = True) -> set[str]:
    return {key for key, meta in backend.get_many(_ALIKE, payload=payload).items() if meta.exists}


def _start_all(backend: Backend) -> None:
    assert all(backend.store_many(Write(each, n, "STARTED") for n, each in enumerate(_ALIKE)))


def _delete(backend: Backend, task_id: str, guarded: bool) -> None:
    """Delete a task as ``forget`` does, or as an operator's action does."""
    engine = backend.rb_engine
    if not guarded:
        backend.forget(task_id)
        return
    head = engine.read_head(task_id, "forget")
    assert head is not None
    assert engine.write(changes.deleting(task_id, head, lasts=True), "forget")


class IdContract:
    def test_a_record_is_found_under_its_own_id_alone(self, backend: Backend) -> None:
        for count, task_id in enumerate(_ALIKE):
            assert not backend.get_task_meta(task_id).exists
            assert not backend.mark_as_done(task_id, if_state="STARTED")
            assert backend.mark_as_started(task_id, if_absent=True)
            assert _present(backend, payload=bool(count % 2)) == set(_ALIKE[: count + 1])

    def test_a_write_changes_its_own_id_alone(self, backend: Backend) -> None:
        _start_all(backend)
        expected = {task_id: n for n, task_id in enumerate(_ALIKE)}
        for task_id in _ALIKE:
            expected[task_id] += len(_ALIKE)
            assert backend.mark_as_started(task_id, expected[task_id], if_state="STARTED")
            assert {k: meta.result for k, meta in backend.get_many(_ALIKE).items()} == expected

    @pytest.mark.parametrize("guarded", [False, True], ids=["forget", "guarded"])
    def test_a_delete_removes_its_own_id_alone(self, backend: Backend, guarded: bool) -> None:
        _start_all(backend)
        for task_id in _ALIKE:
            _delete(backend, task_id, guarded)
            assert _present(backend) == set(_ALIKE) - {task_id}
            assert not backend.get_task_meta(task_id).exists
            assert backend.mark_as_started(task_id, if_absent=True)

    def test_a_delete_removes_its_own_journal_alone(self, backend: Backend) -> None:
        needs(backend, "journal")
        journal = backend.rb_engine.store.journal
        assert journal is not None
        _start_all(backend)
        assert all(backend.emit(task_id, n) for n, task_id in enumerate(_ALIKE))
        for count, task_id in enumerate(_ALIKE):
            assert [entry.value for entry in backend.history(task_id)] == [count]
            _delete(backend, task_id, guarded=bool(count % 2))
            left = {span.record.task_id for span in journal.ranges(_ALIKE) if span.last}
            assert left == set(_ALIKE[count + 1 :])

    def test_an_id_may_be_longer_than_a_tasks(self, backend: Backend) -> None:
        """The library's own records have such ids."""
        engine, ids = backend.rb_engine, ["x" * LONGEST_ID + end for end in ("", "a", "b")]
        records = [new_record(each, "STARTED", b"%d" % n, 60) for n, each in enumerate(ids)]
        assert all(engine.write(changes.copying(record, 60), "copy") for record in records)
        engine.delete(ids[1:2], "forget")
        found = engine.read_many(ids, "get_many")
        assert {key: record.payload for key, record in found.items()} == {
            ids[0]: b"0",
            ids[2]: b"2",
        }

    def test_groups_and_members_go_by_their_whole_names(self, backend: Backend) -> None:
        needs(backend, "groups")
        groups, middle = groups_of(backend.rb_engine), digest("group")[1:-1]
        names = [f"0{middle}0", f"0{middle}1", f"1{middle}0"]
        for group in names:
            for member in names:
                groups.add(group, member, (group + member).encode(), 60)
        groups.drop(names[1])
        assert [groups.size(group) for group in names] == [3, 0, 3]
        for group in names[::2]:
            members, cursor = groups.read(group, None)
            while cursor is not None:
                page, cursor = groups.read(group, cursor)
                members = {**members, **page}
            assert members == {member: (group + member).encode() for member in names}
