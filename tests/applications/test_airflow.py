import json
import os
import subprocess
import sys

from tests.support import ROOT
from tests.support.proxy import Proxy

# Airflow reads its settings when it is imported, so each case has a process of its own.
PROGRAM = """
import json, sys
from airflow.providers.celery.executors import celery_executor_utils as utils
app, fetcher = utils.app, utils.BulkStateFetcher(1)
for number in range(300):
    app.backend.mark_as_done(f"t{number}", None)
app.backend.mark_as_failure("t0-failed", KeyError("k"))
results = list(map(app.AsyncResult, ["t0-failed", "queued", *(f"t{n}" for n in range(300))]))
print("\\nready", flush=True)
sys.stdin.readline()
print("\\nstates", json.dumps(fetcher.get_many(results)), flush=True)
"""


def test_the_bulk_state_fetch_takes_its_fast_path(store, url, shared_server, tmp_path):
    with Proxy(0 if store == "sqlite" else shared_server(store).port) as proxy:
        environment = os.environ | {
            "AIRFLOW_HOME": str(tmp_path),
            "AIRFLOW__CELERY__BROKER_URL": "memory://",
            "AIRFLOW__CELERY__RESULT_BACKEND": f"rb+{url}".replace(
                f":{proxy.target}", f":{proxy.port}"
            ),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", PROGRAM], cwd=ROOT, env=environment, **pipes
        ) as airflow:
            assert "ready\n" in airflow.stdout
            before = proxy.round_trips
            airflow.stdin.write("\n")
            airflow.stdin.flush()
            line = next(line for line in airflow.stdout if line.startswith("states "))
            assert proxy.round_trips - before <= 3
    states = {name: state for name, (state, _) in json.loads(line.removeprefix("states ")).items()}
    assert (states.pop("t0-failed"), states.pop("queued")) == ("FAILURE", "PENDING")
    assert list(states.values()) == ["SUCCESS"] * 300
