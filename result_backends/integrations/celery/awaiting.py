"""Awaiting Celery's results."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from celery import states
from celery.result import ResultSet

from result_backends._waiting.awaiting import readings
from result_backends._waiting.waiting import Wait
from result_backends.errors import ConfigurationError, WaitTimeout
from result_backends.integrations.celery.backend import CeleryBackend
from result_backends.integrations.celery.internals import cache_meta, cached_meta
from result_backends.integrations.celery.joining import earlier, leaves
from result_backends.integrations.celery.migration import FIRST_LOOK
from result_backends.integrations.celery.translation import (
    Meta,
    celery_meta,
    our_id,
    translating,
)

_OLD_BACKEND_EVERY = 0.5


async def get_async(result: Any, timeout: float | None = None, *, propagate: bool = True) -> Any:
    """Await what ``result.get()`` would return, for an ``AsyncResult``, a set or a group."""
    wanted = [leaf for leaf in leaves(result) if not (cached_meta(leaf) or leaf.ignored)]
    if wanted:
        # A chain's last task never runs if an earlier one fails.
        await _fill(wanted, earlier(result) if propagate else [], timeout, propagate)
    return _value(result, propagate)


def _value(node: Any, propagate: bool) -> Any:
    if isinstance(node, ResultSet):
        return [_value(child, propagate) for child in node.results]
    if node.ignored:
        return None
    return node.maybe_throw(propagate=propagate)


async def _fill(
    wanted: list[Any], before: list[Any], timeout: float | None, propagate: bool
) -> None:
    """Wait until each wanted result has its meta, or a task before them has failed."""
    backend = wanted[0].backend
    if not isinstance(backend, CeleryBackend):
        raise ConfigurationError("get_async needs a result_backend that starts with rb+")
    nodes: dict[str, list[Any]] = {}
    for node in wanted + before:
        nodes.setdefault(our_id(node.id), []).append(node)
    left = {our_id(node.id) for node in wanted}
    with translating:
        async with aclosing(_ready_metas(backend, list(nodes), timeout)) as metas:
            async for meta in metas:
                for node in nodes[meta["task_id"]]:
                    cache_meta(node, meta)
                    if propagate and meta["status"] in states.PROPAGATE_STATES:
                        _value(node, propagate)
                left.discard(meta["task_id"])
                if not left:
                    return


async def _ready_metas(
    backend: CeleryBackend, task_ids: list[str], timeout: float | None
) -> AsyncGenerator[Meta, None]:
    in_tenant = await backend.tenants.awaited_binding()
    engine, old = in_tenant(backend.tenants.current).rb_engine, backend.old_backend
    clock = asyncio.get_running_loop().time
    deadline, left = clock() + (timeout or 0), dict.fromkeys(task_ids)
    pause = FIRST_LOOK
    while left:
        remaining = None if timeout is None else deadline - clock()
        last_round = old is None or (remaining is not None and remaining <= pause)
        wait = Wait(engine, list(left), remaining if last_round else pause, False)
        pause = _OLD_BACKEND_EVERY
        try:
            async with aclosing(readings(wait)) as metas:
                async for meta in metas:
                    del left[meta.task_id]
                    ours = celery_meta(meta)
                    if old and meta.status != states.SUCCESS:
                        ours = await asyncio.to_thread(in_tenant, old.merged, ours)
                    yield ours
        except WaitTimeout:
            ready = old and await asyncio.to_thread(in_tenant, list, old.ready(list(left)))
            for found in ready or ():
                del left[found["task_id"]]
                yield found
            if last_round and left:
                raise
