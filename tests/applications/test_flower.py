import subprocess

import httpx
import pytest

from tests.support.celery_workers import broker_config, celery_command, worker
from tests.support.servers import eventually, free_port


@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb"])
def test_flower_runs_tasks_and_shows_their_results(url, shared_server, monkeypatch):
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    config, port = (
        {**broker_config(shared_server("redis")), "result_backend": f"rb+{url}"},
        free_port(),
    )
    command = celery_command(config, "flower", "--address=127.0.0.1", f"--port={port}")
    api = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    with worker(config) as app, api, subprocess.Popen(**command) as flower:
        try:
            eventually(lambda: api.get("/healthcheck").is_success)
            added = api.post("/api/task/apply/add", json={"args": [1, 2]}).json()
            assert (added["state"], added["result"]) == ("SUCCESS", 3)
            task_id = api.post("/api/task/async-apply/fail", json={}).json()["task-id"]
            app.backend.store.wait(task_id, 30)
            response = api.get(f"/api/task/result/{task_id}", params={"timeout": 30})
            assert response.is_success, response.text
            failed = response.json()
            assert (failed["state"], failed["result"]) == ("FAILURE", "KeyError('boom')")
            assert "in fail" in failed["traceback"]
        finally:
            flower.kill()
