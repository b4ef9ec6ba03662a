import pytest
from redis.crc import key_slot

from result_backends.stores._shared.naming import key_prefix
from result_backends.stores._shared.packing import utf8
from result_backends.stores.redis.keys import ReadKeys, facts_key


def test_a_plain_ids_facts_are_under_the_key_that_the_write_script_builds():
    keys = ReadKeys(b"app:rb:task:").of(["7"])
    assert keys == [b"app:rb:task:7", b"app:rb:group:f{app:rb:task:7}"]


@pytest.mark.parametrize("namespace", ["", "app", "{app}", "a{b", "a}b", "100%s"])
@pytest.mark.parametrize("odd", ["{a}", "a}", "}", "{a", "{}", "%b", "\xff", "\0", "\udcff"])
def test_a_read_names_each_ids_facts_as_a_write_does(namespace, odd):
    prefix = key_prefix(namespace, "task")
    for task_ids in [odd], ["plain", odd, "last"]:
        keys = [prefix + utf8(task_id) for task_id in task_ids]
        beside = list(map(facts_key, keys))
        assert ReadKeys(prefix).of(task_ids) == keys + beside
        assert list(map(key_slot, beside)) == list(map(key_slot, keys))
