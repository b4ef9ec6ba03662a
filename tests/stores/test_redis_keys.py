import pytest
from redis.crc import key_slot

from result_backends.stores._shared.naming import key_prefix
from result_backends.stores._shared.packing import utf8
from result_backends.stores.redis.keys import journal_key


def test_a_journals_key_names_its_record():
    assert journal_key(b"app:rb:task:7") == b"app:rb:group:{app:rb:task:7}"


@pytest.mark.parametrize("namespace", ["", "app", "{app}", "a{b", "a}b", "100%s"])
def test_each_journal_has_a_key_of_its_own_in_its_records_slot(namespace):
    task_ids = ["plain", "{a}", "a}", "}", "{a", "{}", "%b", "\xff", "\0", "\udcff"]
    keys = [key_prefix(namespace, "task") + utf8(task_id) for task_id in task_ids]
    journals = list(map(journal_key, keys))
    assert list(map(key_slot, journals)) == list(map(key_slot, keys))
    assert len(set(journals)) == len(keys)
