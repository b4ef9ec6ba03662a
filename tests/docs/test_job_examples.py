import subprocess
import sys
import uuid
from itertools import islice

import httpx
import pytest

from tests.support.servers import eventually, free_port
from tests.support.workers import ROOT, worker

EXPECTED = {
    "track_jobs": ["SUCCESS on try 2: 1229", "FAILURE on try 1: ValueError", "still 1229"],
    "dramatiq_results": ["2.0", "actor raised ZeroDivisionError", "FAILURE, named divide"],
    "taskiq_results": ["SUCCESS: 2.0", "divide is FAILURE: ZeroDivisionError", "meta='1 by 0'"],
}


@pytest.mark.parametrize("store", [None, "redis"])
@pytest.mark.parametrize("name", EXPECTED)
def test_an_example_prints_its_outcomes(name, store, url_of, tmp_path):
    command = [
        sys.executable,
        ROOT / "examples" / f"{name}.py",
        *([url_of(store)] if store else []),
    ]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert [line for line in EXPECTED[name] if line not in output] == []


def test_a_jobs_output_streams_as_server_sent_events_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("RESULT_BACKEND_URL", f"sqlite:///{tmp_path}/r.db")
    port = free_port()
    serve = "uvicorn", "examples.stream_to_browser:app", "--port", str(port)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    with worker(tmp_path / "log", *serve), client:
        assert "EventSource" in eventually(lambda: client.get("/")).text
        path = f"/jobs/{client.post('/jobs').json()['id']}/events"
        with client.stream("GET", path) as response:
            first = list(islice(response.iter_lines(), 9))
        rest = client.get(path, headers={"Last-Event-ID": first[6].removeprefix("id: ")})
        assert client.get(f"/jobs/{uuid.uuid4()}/events").status_code == 404
    data = [line for line in [*first, *rest.text.splitlines()] if line.startswith("data: ")]
    assert data == [*(f'data: "page {n} done"' for n in range(1, 11)), 'data: "SUCCESS"']
