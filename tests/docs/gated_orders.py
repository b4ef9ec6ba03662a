"""examples/resumable_jobs.py, with a service that notes each call and answers when it is let."""

import asyncio
import os
from pathlib import Path

from examples import resumable_jobs

FOLDER = Path(os.environ["ORDERS_FOLDER"])


async def call_service(action, body, idempotency_key):
    with (FOLDER / "calls").open("a") as calls:
        calls.write(f"{idempotency_key}\n")
    while not (FOLDER / action).exists():
        await asyncio.sleep(0.01)
    if body.get("item") == "unicorn":
        raise LookupError("none in stock")
    return f"{action} by {os.getpid()}"


resumable_jobs.call_service = call_service
resumable_jobs.LEASE = float(os.environ["ORDERS_LEASE"])
app = resumable_jobs.app
