import pytest
from redis.crc import key_slot

from result_backends.stores._shared.naming import key_prefix
from result_backends.stores.redis.keys import facts_key, facts_keys


def test_a_plain_ids_facts_are_under_the_key_that_the_write_script_builds():
    assert facts_keys(b"app:rb:task:", [b"app:rb:task:7"]) == [b"app:rb:group:f{app:rb:task:7}"]


@pytest.mark.parametrize("namespace", ["", "app", "{app}", "a{b", "a}b", "100%s"])
def test_a_batch_names_each_ids_facts_as_a_single_write_does(namespace):
    prefix = key_prefix(namespace, "task")
    keys = [prefix + task_id for task_id in (b"plain", b"{a}", b"a}", b"{a", b"{}", b"%b")]
    beside = facts_keys(prefix, keys)
    assert beside == [facts_key(key) for key in keys]
    assert list(map(key_slot, beside)) == list(map(key_slot, keys))
