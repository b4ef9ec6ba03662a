"""Objects that users pickle. ``python -m tests.release.pickles`` records them for a release."""

import base64
import json
import pickle

import result_backends as rb
from result_backends.testing import inject_failures
from tests.release.surface import GOLDEN

FILE = GOLDEN / "0.1.0.pickles.json"
# A pickle holds SQLite's absolute path. This one leads to the working folder of whoever loads it.
URLS = [
    "sqlite:////proc/self/cwd/golden.db?expires=1h",
    "redis://:pw@127.0.0.1:1/2",
    "mongodb://127.0.0.1:1/results",
    "postgresql://tester:pw@127.0.0.1:1/results",
    "memcached://127.0.0.1:1",
    "cosmos://:a2V5@127.0.0.1:1/results",
    "redis://127.0.0.1:1;sqlite:////proc/self/cwd/golden.db",
]


def _raised(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return error


def objects():
    found = {url: rb.Backend.from_url(url, max_retries=7, namespace="app") for url in URLS}
    found["async"] = rb.AsyncBackend.from_url(URLS[0], backoff=rb.Schedule([1, 2]))
    found["policy"] = rb.RetryPolicy(4, backoff=[0], budget=60, retry_on=KeyError)
    found["curves"] = [
        *(rb.Exponential(1, 60), rb.Linear(1, 2, 9), rb.ObanBackoff()),
        *(rb.Polynomial(), rb.Schedule([60, 120])),
    ]
    found["tracker"] = rb.Tracker(found[URLS[0]], found["policy"])
    found["write"] = rb.Write("t", (1, 2), "SUCCESS", name="render")

    backend = rb.Backend.from_url("memory://", max_retries=0, max_result_bytes=1000)
    backend.mark_as_done("done", {"pages": (1, 2)}, name="render", extra={"user": 7})
    backend.mark_as_failure("failed", KeyError("page"), "Traceback")
    backend.mark_as_failure("remote", type("Gone", (Exception,), {"__module__": "app"})("lost"))
    backend.mark_as_revoked("revoked", "no need")
    metas = found["metas"] = backend.get_many(["done", "failed", "remote", "revoked", "unknown"])
    found["page"] = backend.list_tasks(limit=1)
    found["health"] = backend.health()
    errors = found["errors"] = [
        *(_raised(metas[task_id].unwrap) for task_id in ("remote", "revoked", "unknown")),
        _raised(backend.wait, "unknown", 0),
        _raised(backend.mark_as_done, "t", "x" * 2000),
        _raised(backend.mark_as_done, "t", object()),
        _raised(rb.Backend.from_url, "nosuch://"),
    ]
    with inject_failures(backend, 2):
        errors += [_raised(backend.mark_as_done, "t"), _raised(backend.get_task_meta, "t")]
    return found


if __name__ == "__main__":
    texts = {name: base64.b64encode(pickle.dumps(it)).decode() for name, it in objects().items()}
    FILE.write_text(json.dumps(texts, indent=0) + "\n")
