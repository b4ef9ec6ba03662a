"""The HTTP interface."""

from __future__ import annotations

import logging
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from result_backends import BackendError, TaskMeta

from . import heartbeat, runs, tasks
from .app import app, store

logger = logging.getLogger(__name__)
api = FastAPI(title="Job service")
Body = dict[str, Any]
#: Longer than any id of ours, and short enough for the store to take with a step's name added.
_LONGEST_ID = 100


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid")

    csv: str = Field(min_length=1, max_length=1_000_000)
    column: str = Field(min_length=1, max_length=200)
    resamples: int = Field(default=1000, ge=10, le=10_000_000)
    seed: int = 0


@api.exception_handler(BackendError)
def _store_failed(_: Request, exc: BackendError) -> Response:
    logger.error("%s", exc)
    return JSONResponse({"detail": "the result store failed; try again"}, 503)


@api.exception_handler(RequestValidationError)
def _bad_request(_: Request, exc: RequestValidationError) -> Response:
    # FastAPI's own answer repeats the input, which may be large, or no valid text.
    problems = (f"{str(error['loc'][-1])!a}: {error['msg']}" for error in exc.errors())
    return JSONResponse({"detail": "; ".join(problems)}, 422)


def _find_run(run_id: str) -> runs.Run:
    if len(run_id) <= _LONGEST_ID and (found := runs.load([run_id])):
        return found[0]
    raise HTTPException(404, "there is no such run")


def _find_task(task_id: str) -> TaskMeta:
    if len(task_id) <= _LONGEST_ID and (meta := store().get_task_meta(task_id)).name in runs.STEPS:
        return meta
    raise HTTPException(404, "there is no such task")


FoundRun = Annotated[runs.Run, Depends(_find_run)]
FoundTask = Annotated[TaskMeta, Depends(_find_task)]


def _show_task(meta: TaskMeta) -> Body:
    shown = {field: meta[field] for field in ("task_id", "status", "ready", "source")}
    return {**shown, **meta.result} if meta.status == "STARTED" else shown


def _show_run(run: runs.Run) -> Body:
    return {
        "run_id": run.run_id,
        "status": run.status,
        "ready": run.deciding_step.ready,
        "created_at": run.steps[0].created_at,
        "steps": dict(zip(runs.STEPS, map(_show_task, run.steps), strict=True)),
    }


@api.post("/api/runs", status_code=202)
def submit(job: Job) -> Body:
    """Queue a job. Its ids can be asked for from this moment."""
    run_id = runs.record_as_queued()
    try:
        tasks.send(run_id, job.csv, job.column, job.resamples, job.seed)
    except Exception as exc:  # each broker's driver has errors of its own
        logger.error("could not send the run %s: %s", run_id, type(exc).__name__)
        runs.end(_find_run(run_id), "FAILURE", "the broker did not take the job")
        raise HTTPException(503, "the broker did not take the job; try again") from exc
    return {"run_id": run_id, "task_ids": runs.task_ids(run_id)}


@api.get("/api/runs")
def list_runs(limit: Annotated[int, Query(ge=1, le=1000)] = 50, cursor: str | None = None) -> Body:
    """Newest first. Pass `next_cursor` as `cursor` for the next page."""
    try:
        page, next_cursor = runs.newest(limit, cursor)
    except ValueError as exc:
        raise HTTPException(422, str(exc)) from exc
    return {"runs": list(map(_show_run, page)), "next_cursor": next_cursor}


@api.get("/api/runs/{run_id}")
def read_run(run: FoundRun) -> Body:
    return _show_run(run)


@api.post("/api/runs/{run_id}/cancel")
def cancel_run(run: FoundRun) -> Body:
    """Revoke the steps that have not finished. A running one stops at its next report."""
    runs.end(run, "REVOKED", "cancelled")
    return _show_run(_find_run(run.run_id))


@api.delete("/api/runs/{run_id}", status_code=204)
def delete_run(run: FoundRun) -> None:
    if run.open_steps:
        raise HTTPException(409, "the run has not finished; cancel it first")
    runs.delete(run)


@api.get("/api/task/{task_id}")
def read_task(meta: FoundTask) -> Body:
    return _show_task(meta)


@api.get("/api/task/result/{task_id}")
def read_result(meta: FoundTask, response: Response) -> Body:
    """The step's `result` or `error`, or status 202 while it has neither."""
    shown = _show_task(meta)
    if meta.status == "SUCCESS":
        shown["result"] = meta.result
    elif meta.status == "FAILURE":
        shown["error"] = f"{type(meta.result).__name__}: {meta.result}"
    elif meta.status == "REVOKED":
        shown["error"] = str(meta.result)
    else:
        response.status_code = 202
    return shown


def _broker_answers() -> bool:
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except Exception:  # as in submit
        return False
    return True


@api.get("/api/health")
def health(response: Response) -> Body:
    """Unhealthy (503) unless a job sent now would be run. Degraded without the hot tier."""
    report = store().health()
    workers = heartbeat.live_workers() if report else []
    problems = [report.cause] if report.cause else []
    if report and not workers:
        problems.append("no worker is alive")
    if not (broker := _broker_answers()):
        problems.append("the broker does not answer")
    works = bool(workers) and broker
    response.status_code = 200 if works else 503
    status = report.status if works else "unhealthy"
    return {"status": status, "problems": problems, "workers": workers}
