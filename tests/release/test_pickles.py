"""What a release pickled still loads, and works."""

import asyncio
import base64
import json
import pickle

import pytest

import result_backends as rb
from tests.release.pickles import FILE, URLS, objects


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(name):
    return pickle.loads(base64.b64decode(json.loads(FILE.read_text())[name]))


@pytest.mark.parametrize("url", URLS)
def test_a_backend_keeps_its_store_and_settings(url):
    backend, fresh = load(url), objects()[url]
    assert (type(backend), backend.as_uri()) == (type(fresh), fresh.as_uri())
    assert (backend.settings.max_retries, backend.settings.namespace) == (7, "app")


def test_backends_and_trackers_work():
    with load(URLS[0]) as backend:
        assert load("tracker").run("t", sum, [1, 2]).result == 3
        assert backend.get_task_meta("t").result == 3
    front = load("async")
    assert asyncio.run(front.mark_as_done("t", 1))
    front.sync.close()


def test_a_policy_keeps_its_rules():
    runs = []

    def fail(error):
        runs.append(error)
        raise error

    for error in KeyError, ValueError:
        with pytest.raises(error):
            load("policy").call(fail, error)
    assert runs == [KeyError] * 4 + [ValueError]


def test_plain_values_are_equal():
    assert [load("curves"), load("write")] == [objects()["curves"], objects()["write"]]
    assert (load("health").status, load("page").items[0].task_id) == ("healthy", "revoked")


def test_metas_decode():
    done, failed, remote, revoked, unknown = load("metas").values()
    assert (done.unwrap(), done.name, done.extra) == ({"pages": (1, 2)}, "render", {"user": 7})
    assert (repr(failed.result), failed.traceback) == ("KeyError('page')", "Traceback")
    assert (remote.result.name, revoked.result, unknown.exists) == ("Gone", "no need", False)
    assert (done.date_done.tzname(), done.source) == ("UTC", "memory")


def test_errors_keep_their_class_and_facts():
    errors = load("errors")
    assert list(map(type, errors)) == list(map(type, objects()["errors"]))
    remote, _, _, timeout, too_large, _, _, write, read = errors
    assert (remote.name, remote.module, remote.message) == ("Gone", "app", "lost")
    assert (timeout.task_ids, isinstance(too_large, rb.ResultTooLarge)) == (("unknown",), True)
    assert (write.task_id, write.state, write.attempts, write.transient) == (
        "t",
        "SUCCESS",
        1,
        True,
    )
    assert (read.task_id, "memory" in str(read)) == ("t", True)
