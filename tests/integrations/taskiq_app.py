"""Tasks for the test and for its worker process."""

import asyncio
import os
from datetime import date
from types import SimpleNamespace
from typing import Annotated

from pydantic import BaseModel
from redis.asyncio import Redis
from taskiq import AsyncBroker, Context, SimpleRetryMiddleware, TaskiqDepends, TaskiqMiddleware
from taskiq.depends.progress_tracker import ProgressTracker

from result_backends.integrations.taskiq import TaskiqBackend, TrackStarted
from tests.support import functions


class ListBroker(AsyncBroker):
    """A Redis list. Every broker that Taskiq offers between processes needs another package."""

    def __init__(self):
        super().__init__()
        self.redis = Redis.from_url(os.environ["TEST_BROKER"])
        self.queue = os.environ["TEST_QUEUE"]

    async def kick(self, message):
        await self.redis.rpush(self.queue, message.message)

    async def listen(self):
        while True:
            if popped := await self.redis.blpop(self.queue, 1):
                yield popped[1]

    async def shutdown(self):
        await super().shutdown()
        await self.redis.aclose()


class NoteSaves(TaskiqMiddleware):
    async def post_save(self, message, result):
        await self.broker.redis.set(f"saved:{message.task_id}", 1)


class Invoice(BaseModel):
    due: date
    lines: list[int]


def build():
    # With no_result_on_retry off, each failed attempt is stored, and the next must replace it.
    retries = SimpleRetryMiddleware(no_result_on_retry=False)
    broker = ListBroker().with_result_backend(
        TaskiqBackend(heartbeat=os.environ.get("TEST_HEARTBEAT"))
    )
    broker.add_middlewares(retries, TrackStarted(), NoteSaves())

    async def gate():
        while not await broker.redis.blpop(f"{broker.queue}:gate", 1):
            pass

    @broker.task("until_cancelled")
    def until_cancelled(folder):
        return functions.until_cancelled(folder)

    @broker.task("killed_at")
    def killed_at(gate):
        functions.killed_at(gate)

    @broker.task("in_steps", retry_on_error=True, max_retries=4)
    def in_steps(folder, then):
        return functions.in_steps(folder, then)

    @broker.task("add")
    def add(x, y):
        return x + y

    @broker.task("decline", retry_on_error=True, max_retries=1)
    async def decline():
        functions.decline()

    @broker.task("tallied")
    def tallied(value, folder, context: Annotated[Context, TaskiqDepends()]):
        return functions.tallied(value, folder, context.message.task_id)

    @broker.task("unstorable")
    async def unstorable():
        return object()

    @broker.task("endless", timeout=0.01)
    async def endless():
        await asyncio.Event().wait()

    @broker.task("invoice")
    async def invoice(progress: Annotated[ProgressTracker, TaskiqDepends()]) -> Invoice:
        await progress.set_progress("RENDERING", {"page": 1})
        await gate()
        return Invoice(due=date(2030, 1, 2), lines=[1, 2])

    @broker.task("second_time_lucky", retry_on_error=True)
    async def second_time_lucky(context: Annotated[Context, TaskiqDepends()]):
        if "_retries" not in context.message.labels:
            raise ConnectionError("reset")
        await gate()
        return "lucky"

    return SimpleNamespace(
        broker=broker,
        open_gate=lambda: broker.redis.rpush(f"{broker.queue}:gate", 1),
        **broker.local_task_registry,
    )


def broker():
    """The worker calls this."""
    return build().broker
