"""Groups, on which Celery's chords are counted."""

from __future__ import annotations

import pytest

from result_backends._groups.groups import Group, groups_of
from result_backends._model import digest
from result_backends.backend import Backend
from result_backends.errors import UnsupportedOperation
from result_backends.testing.contract.helpers import needs, together

_GROUP, _OTHER = digest("group"), digest("other")


def _members(backend: Backend, group_id: str) -> dict[str, bytes]:
    return Group(backend.rb_engine, group_id).read_members()


class GroupContract:
    def test_groups_work_or_the_store_says_that_they_cannot(self, backend: Backend) -> None:
        if "groups" in backend.capabilities:
            store = groups_of(backend.rb_engine)
            store.drop(_GROUP)
            assert (store.size(_GROUP), _members(backend, "group")) == (0, {})
        else:
            with pytest.raises(UnsupportedOperation):
                groups_of(backend.rb_engine)

    def test_a_member_counts_once_and_keeps_its_first_payload(self, backend: Backend) -> None:
        needs(backend, "groups")
        store = groups_of(backend.rb_engine)
        first = {digest("a"): bytes(range(256)), digest("b"): b""}
        for count, (member, payload) in enumerate(first.items(), 1):
            assert store.add(_GROUP, member, payload, 60) >= count
            assert store.add(_GROUP, member, b"again", 60) >= count
            assert store.size(_GROUP) == count
        assert _members(backend, "group") == first

    def test_dropping_a_group_empties_it_and_no_other(self, backend: Backend) -> None:
        needs(backend, "groups")
        store = groups_of(backend.rb_engine)
        store.add(_GROUP, digest("a"), b"dropped", 60)
        store.add(_OTHER, digest("a"), b"kept", None)
        store.drop(_GROUP)
        backend.purge_expired()
        assert (store.size(_GROUP), store.size(_OTHER)) == (0, 1)
        assert _members(backend, "group") == {}
        assert _members(backend, "other") == {digest("a"): b"kept"}

    def test_a_large_group_is_read_whole(self, backend: Backend) -> None:
        needs(backend, "groups")
        store = groups_of(backend.rb_engine)
        members = {digest(str(n)): b"%d" % n for n in range(1050)}
        for member, payload in members.items():
            store.add(_GROUP, member, payload, 600)
        assert store.size(_GROUP) == len(members)
        assert _members(backend, "group") == members

    def test_of_racing_members_exactly_one_claims_the_full_group(self, backend: Backend) -> None:
        needs(backend, "groups")
        for group_id in "abc":
            group = Group(backend.rb_engine, group_id)
            group.set_size(12)
            claims = together(12, lambda n: group.report(str(n), b"%d" % n))  # noqa: B023
            winners = [sorted(map(int, claim.payloads())) for claim in claims if claim]
            assert winners == [list(range(12))]
        if "listing" in backend.capabilities:
            assert (backend.list_tasks().items, backend.count_by_state()) == ([], {})
