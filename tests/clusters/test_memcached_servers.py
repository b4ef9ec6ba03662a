import asyncio
from types import SimpleNamespace

import pytest

from result_backends import AsyncBackend, BackendGetMetaError, BackendStoreError, Write
from tests.clusters import common
from tests.clusters.chords import check_chords
from tests.clusters.groups import namespaced
from tests.support.load import Load
from tests.support.servers import Memcached
from tests.support.timing import timed

pytestmark = pytest.mark.slow

IDS = [f"t{n}" for n in range(90)]


def joined(servers):
    return "memcached://" + ";".join(f"127.0.0.1:{server.port}" for server in servers)


@pytest.fixture(scope="module")
def group(start):
    nodes = [start(Memcached()) for _ in range(3)]
    return SimpleNamespace(nodes=nodes, url=lambda: joined(nodes), settings={})


@pytest.fixture
def spread(group, connect):
    """The URL of some stored results, the ids of those on the first server, and the rest."""
    url = namespaced(group.url())
    backend = connect(url)
    backend.store_many(Write(task_id, task_id, "SUCCESS") for task_id in IDS)
    alone = connect(group.nodes[0].url(), namespace=backend.settings.namespace)
    first = [task_id for task_id, meta in alone.get_many(IDS).items() if meta.exists]
    assert 0 < len(first) < len(IDS)
    return url, first, [task_id for task_id in IDS if task_id not in first]


class TestContract(common.Contract):
    pass


def test_order_of_the_servers_does_not_matter(group, spread, connect):
    backend = connect(f"{joined(group.nodes[::-1])}?{spread[0].partition('?')[2]}")
    assert [meta.result for meta in backend.get_many(IDS).values()] == IDS


def test_dead_server_is_an_error_and_never_a_miss(group, spread, front, connect):
    url, dead, alive = spread
    backend = connect(url, front, max_retries=1, attempt_timeout=30)
    with group.nodes[0].killed():
        for task_id in dead * 2:
            assert isinstance(timed(backend.get_task_meta, task_id)[0], BackendGetMetaError)
            assert isinstance(timed(backend.mark_as_started, task_id)[0], BackendStoreError)
        with pytest.raises(BackendGetMetaError) as raised:
            backend.get_many(alive + dead)
        assert {i: meta.result for i, meta in raised.value.outcomes.items()} == {
            i: i for i in alive
        }
        assert backend.wait(alive[0], 60).result == alive[0]
        assert backend.health().status == "unhealthy"


def test_awaited_calls_do_not_queue_behind_a_silent_server(group, spread, connect):
    url, silent, alive = spread
    backend = AsyncBackend(connect(url, attempt_timeout=60))

    def calls(task_ids):
        reads, writes = map(backend.get_task_meta, task_ids), map(backend.mark_as_started, task_ids)
        return asyncio.gather(*reads, *writes)

    async def both():
        with group.nodes[0].paused():
            stuck = calls(silent)
            await asyncio.wait_for(calls(alive), 20)
            assert not stuck.done()
        return await stuck

    assert [meta.result for meta in asyncio.run(both())[: len(silent)]] == silent


def test_chords_finish_through_a_pause(group, spread, shared_server, connect):
    url, silent, _ = spread

    def pause():
        with group.nodes[0].paused(), pytest.raises(BackendGetMetaError):
            connect(url, max_retries=1).get_task_meta(silent[0])

    check_chords(shared_server("redis"), group.url(), {}, pause)


def test_paused_server_under_load_loses_nothing(group, front, connect, retries):
    with Load(connect(namespaced(group.url()), front)) as load, group.nodes[0].paused():
        retries.felt(3)
    assert load.violations() == []
