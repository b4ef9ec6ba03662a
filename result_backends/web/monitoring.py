"""``/healthz`` and ``/metrics``, which answer soon whatever the store does.

A request only starts a reading that is due, and waits a moment for it without holding a thread.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from result_backends._engine.engine import Engine
from result_backends._engine.health import start_check
from result_backends._engine.options import BRIEFLY, CallOptions
from result_backends._monitoring.census import CensusTaker
from result_backends._monitoring.readings import Reader
from result_backends._monitoring.workers import Workers, read_local_spool, read_workers
from result_backends._runtime import clock, deadline
from result_backends.web import metrics

HEALTH_PATH, METRICS_PATH = "/healthz", "/metrics"
#: Seconds from a reading's start for which requests wait for it. Kubernetes gives a probe 1 s.
_FOR_A_PROBE, _FOR_A_CENSUS, _FOR_THE_REST = 0.8, 1.0, 0.5
_LOOK_EVERY = 0.005
_NOT_CACHED = {"Cache-Control": "no-store"}


class Monitoring:
    """Answers for one store. It does nothing until it is asked."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._health = Reader("health", self._ping, rest=0)
        self._tasks = Reader("tasks", CensusTaker(engine).take)
        self._workers = Reader("workers", self._read_workers)
        self._spool = Reader("spool", partial(read_local_spool, engine))

    def _ping(self) -> bool:
        def ping() -> None:
            deadline.limit.set(BRIEFLY)  # or a silent store would gather threads and connections
            self._engine.store.ping()

        return bool(start_check(self._engine.store, BRIEFLY, ping)())

    def _read_workers(self) -> Workers:
        census = self._tasks.last()
        leased = census.value.leased if census and census.value else {}
        return read_workers(self._engine.using(CallOptions(deadline=BRIEFLY)), leased)

    async def _is_up(self, patience: float) -> bool:
        is_fresh = await _refreshed(self._health, patience)
        last = self._health.last()
        # A store that is always slower than a probe can wait is judged by the check before.
        return bool(last and last.value and (is_fresh or last.took > patience))

    async def health(self, request: Request) -> Response:
        if await self._is_up(_FOR_A_PROBE):
            return PlainTextResponse("ok\n", 200, _NOT_CACHED)
        return PlainTextResponse("unavailable\n", 503, _NOT_CACHED)

    async def metrics(self) -> Response:
        await _refreshed(self._spool, _FOR_THE_REST)
        is_up, can_list = await self._is_up(BRIEFLY), self._engine.store.search is not None
        if is_up and can_list:
            await _refreshed(self._tasks, _FOR_A_CENSUS)
        if is_up:
            await _refreshed(self._workers, _FOR_THE_REST)
        tasks, workers = (self._tasks.last(), self._workers.last()) if is_up else (None, None)
        scrape = metrics.Scrape(is_up, can_list, tasks, workers, self._spool.last())
        page = await run_in_threadpool(scrape.page)
        return Response(page, 200, _NOT_CACHED, metrics.MEDIA_TYPE)


async def _refreshed(reader: Reader[Any], patience: float) -> bool:
    """Start a reading if one is due, and return False if that is still under way."""
    reader.refresh()
    while (since := reader.busy_since) is not None:
        if clock.monotonic() >= since + patience:
            return False
        await anyio.sleep(_LOOK_EVERY)
    return True
