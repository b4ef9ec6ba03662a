"""A POST with an Idempotency-Key, a status URL, and a job that resumes after a restart.

    pip install fastapi uvicorn
    uvicorn examples.resumable_jobs:app
    curl -i localhost:8000/orders --json '{"item": "tea", "cents": 450}' \\
        -H 'Idempotency-Key: 6f1c2a9e-3b7d-4c58-9e04-a1d5b8c7f230'

Stop or kill the server while the job runs, and start it again. There is no queue: the job's record
holds its input, and any number of servers may share the store.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any
from uuid import UUID

from fastapi import FastAPI, Header, HTTPException, Request, Response
from pydantic import BaseModel, PositiveInt

from result_backends import AsyncBackend, BackendError, TaskMeta, current_task

NAME = "order"
LEASE = 10  # seconds for which a killed server still holds its jobs

backend = AsyncBackend.from_url()  # $RESULT_BACKEND_URL, or a SQLite file
logger = logging.getLogger(__name__)
running: dict[str, asyncio.Task[None]] = {}


class Order(BaseModel):
    item: str
    cents: PositiveInt


async def call_service(action: str, body: dict[str, Any], idempotency_key: str) -> str:
    """Stand in for another service, which acts once for each key."""
    print(action, body, idempotency_key, flush=True)
    await asyncio.sleep(3)
    return f"{action} done"


async def fulfil(order: Order) -> dict[str, str]:
    # A step that is cut short runs again, so each call has a key that is the same in every attempt.
    task = current_task()
    payment = await task.step_async(
        "charge", call_service, "charge", {"cents": order.cents}, f"{task.task_id}:charge"
    )
    parcel = await task.step_async(
        "ship", call_service, "ship", {"item": order.item}, f"{task.task_id}:ship"
    )
    return {"payment": payment, "parcel": parcel}


async def run_job(job_id: str) -> None:
    """Run a job, unless it has ended or another server holds it."""
    try:
        if run := await backend.claim(job_id, lease=LEASE, name=NAME):
            async with run:  # an error fails the job; a cancellation leaves it to be resumed
                try:
                    order = Order(**(await backend.get_task_meta(job_id)).extra["order"])
                    await run.done_async(await fulfil(order))
                except BackendError as error:
                    if not error.transient:
                        raise
                    logger.warning("%s will resume when the store is back", job_id)
    except Exception:
        logger.exception("%s has stopped", job_id)


def start(job_id: str) -> None:
    if job_id not in running:
        running[job_id] = asyncio.create_task(run_job(job_id))
        running[job_id].add_done_callback(lambda _: running.pop(job_id))


async def resume_jobs() -> None:
    """Keep trying every unfinished job, since a dead server's lease may outlast the restart."""
    cursor = None
    while True:
        try:
            page = await backend.list_tasks(
                name=NAME, state=["PENDING", "STARTED"], cursor=cursor, payload=False
            )
        except BackendError:
            logger.exception("cannot look for unfinished jobs")
            cursor = None
        else:
            cursor = page.next_cursor
            for job in page.items:
                start(job.task_id)
        if cursor is None:
            await asyncio.sleep(LEASE / 2)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with backend:
        resuming = asyncio.create_task(resume_jobs())
        yield
        tasks = [resuming, *running.values()]
        for task in tasks:
            task.cancel()  # which gives up a job's lease, so that the next server need not wait
        await asyncio.wait(tasks)


app = FastAPI(lifespan=lifespan)


def describe(job: TaskMeta) -> dict[str, Any]:
    result = job.result if job.status == "SUCCESS" else None
    return {"status": job.status, "result": result, "error": job.error_type}


@app.post("/orders", status_code=202)
async def place_order(
    order: Order, idempotency_key: Annotated[UUID, Header()], request: Request, response: Response
) -> dict[str, Any]:
    job_id = f"{NAME}:{idempotency_key}"  # if you have users, put the user's id in it too
    body = order.model_dump(mode="json")
    # One atomic write accepts the job and keeps its input. Only the first request's is stored.
    is_new = await backend.store_result(
        job_id, None, "PENDING", name=NAME, extra={"order": body}, if_absent=True
    )
    if is_new:
        start(job_id)
    job = await backend.get_task_meta(job_id)
    if job.extra.get("order", body) != body:  # a cancelled job may have lost its extra
        raise HTTPException(422, "This Idempotency-Key has been used for another order.")
    response.headers["Location"] = str(request.url_for("order_status", key=idempotency_key))
    return describe(job)


@app.get("/orders/{key:uuid}")
async def order_status(key: UUID) -> dict[str, Any]:
    job = await backend.get_task_meta(f"{NAME}:{key}")
    if not job.exists:
        raise HTTPException(404, "There is no such order.")
    return describe(job)
