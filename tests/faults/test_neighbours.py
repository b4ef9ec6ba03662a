"""Awaited calls travel together, and one's trouble must not become another's."""

import asyncio

import pytest

from result_backends import AsyncBackend, BackendStoreError
from tests.support.servers import eventually

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("store", ["postgresql", "mariadb"])]


def test_write_merged_with_a_locked_id_does_not_fail(site, connect):
    connect(site.url()).mark_as_started("locked")
    backend = AsyncBackend(connect(site.url(), max_retries=0, attempt_timeout=3))

    async def both():
        writes = backend.mark_as_done("locked"), backend.mark_as_done("free")
        return await asyncio.gather(*writes, return_exceptions=True)

    with site.row_locked("locked"):
        locked, free = asyncio.run(both())
    assert isinstance(locked, BackendStoreError)
    assert free is True


def test_later_write_does_not_queue_behind_a_locked_id(site, connect):
    backend = AsyncBackend(connect(site.url(), attempt_timeout=60))
    backend.sync.mark_as_started("locked")

    async def overtake():
        with site.row_locked("locked"):
            stuck = asyncio.create_task(backend.mark_as_done("locked"))
            await asyncio.to_thread(eventually, site.waiting_sessions)
            assert await asyncio.wait_for(backend.mark_as_done("free"), 20)
            assert not stuck.done()
        assert await stuck

    asyncio.run(overtake())
