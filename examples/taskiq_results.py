"""Taskiq's results and progress in any store. The tasks run in this process.

Usage: python examples/taskiq_results.py [URL]
"""

import asyncio
import sys
from typing import Annotated

from taskiq import InMemoryBroker, TaskiqDepends
from taskiq.depends.progress_tracker import ProgressTracker

from result_backends.integrations.taskiq import TaskiqBackend, TrackStarted


async def divide(
    x: int, y: int, tracker: Annotated[ProgressTracker[str], TaskiqDepends()]
) -> float:
    await tracker.set_progress("DIVIDING", f"{x} by {y}")
    return x / y


async def main(url: str) -> None:
    results = TaskiqBackend[float](url)
    # Any of Taskiq's brokers goes here.
    broker = InMemoryBroker().with_result_backend(results).with_middlewares(TrackStarted())
    job = broker.register_task(divide, "divide")
    await broker.startup()
    for x, y in (6, 3), (1, 0):
        task = await job.kiq(x, y)  # type: ignore[call-overload]
        meta = await results.backend.wait(task.task_id, timeout=60)
        result = await task.get_result()
        print(f"{meta.name} is {meta.status}: {result.error or result.return_value!r}")
        print(f"  last progress: {await task.get_progress()}")
    await broker.shutdown()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "memory://"))
