"""A job's output, streamed to a browser as server-sent events.

    pip install fastapi uvicorn
    uvicorn examples.stream_to_browser:app

Then open http://127.0.0.1:8000. A browser that loses its connection sends the id of the last event
that it had, and so gets the rest with no gap and no repeat.
"""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import BackgroundTasks, FastAPI, Header, HTTPException
from fastapi.responses import HTMLResponse, StreamingResponse

from result_backends import AsyncBackend

PAGE = """<!doctype html>
<title>Render</title>
<button>Render a report</button>
<pre></pre>
<script>
  const output = document.querySelector("pre");
  document.querySelector("button").onclick = async () => {
    const job = await (await fetch("jobs", {method: "POST"})).json();
    const events = new EventSource(`jobs/${job.id}/events`);
    events.onmessage = (event) => output.append(JSON.parse(event.data) + "\\n");
    events.addEventListener("end", (event) => {
      output.append(JSON.parse(event.data) + "\\n");
      events.close();
    });
  };
</script>
"""

app = FastAPI()
backend = AsyncBackend.from_url()  # $RESULT_BACKEND_URL, or a SQLite file


async def render(task_id: str) -> None:
    """This could as well be in another process, or on another machine."""
    if run := await backend.claim(task_id, name="render"):
        async with run:
            for page in range(1, 11):
                await asyncio.sleep(0.1)
                if not await run.emit_async(f"page {page} done"):
                    return  # it was cancelled
            await run.done_async("report.pdf")


@app.get("/", response_class=HTMLResponse)
def page() -> str:
    return PAGE


@app.post("/jobs")
async def start(background: BackgroundTasks) -> dict[str, str]:
    task_id = str(uuid.uuid4())
    await backend.store_result(task_id, None, "PENDING")
    background.add_task(render, task_id)
    return {"id": task_id}


@app.get("/jobs/{task_id}/events")
async def events(
    task_id: uuid.UUID, last_event_id: Annotated[int | None, Header(ge=0)] = None
) -> StreamingResponse:
    if not (await backend.get_task_meta(task_id, payload=False)).exists:
        raise HTTPException(404)

    async def lines() -> AsyncIterator[str]:
        async for entry in backend.stream(task_id, after=last_event_id):
            if entry.kind == "item":  # as JSON, so that no line break ends the event early
                yield f"id: {entry.seq}\ndata: {json.dumps(entry.value)}\n\n"
        meta = await backend.get_task_meta(task_id, payload=False)
        yield f"event: end\ndata: {json.dumps(meta.status)}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")
