"""``cancel`` and ``watch``."""

import json

import pytest

from tests.support.commands import run, run_json, start


@pytest.fixture
def url(url_of):
    return url_of("sqlite")


def test_cancel_revokes_what_has_not_finished_and_keeps_its_facts(backend, url):
    backend.store_result("queued", None, "PENDING", name="n", extra={"a": 1}, expires=None)
    backend.mark_as_failure("failed", KeyError())
    task = backend.claim("running")
    done = run("cancel", "queued", "running", "failed", "--reason", "a slip", "--url", url)
    assert done.stdout.splitlines() == [
        "Cancelled queued.",
        "Cancelled running.",
        "Left failed: it has ended in FAILURE.",
    ]
    meta = backend.get_task_meta("queued")
    assert (meta.status, meta.result, meta.name) == ("REVOKED", "a slip", "n")
    assert (meta.extra, meta.expires_at, task.done(1)) == ({"a": 1}, None, False)


def test_cancel_takes_an_unknown_id_for_a_slip_unless_told(backend, url):
    backend.health()
    assert "--unknown" in run("cancel", "t", "--url", url, code=3).stderr
    assert not backend.get_task_meta("t").exists
    told = run_json("cancel", "t", "--unknown", "--url", url)
    assert told == {"task_id": "t", "done": True, "reason": None, "dry_run": False}
    assert backend.get_task_meta("t").status == "REVOKED"


@pytest.mark.parametrize("store", ["sqlite", "redis", "mongodb"])
def test_watch_shows_every_update_and_item_once(store, url_of, opened):
    url = url_of(store)
    backend = opened(url, history=True)
    backend.mark_as_started("t", 0)
    with start("watch", "t", "--json", "--url", url) as watching:
        lines = [watching.stdout.readline()]
        for n in range(1, 200):
            assert backend.mark_as_started("t", n) if n % 5 else backend.emit("t", n)
        backend.mark_as_done("t", "the result")
        lines += watching.stdout
        assert watching.wait(60) == 0
    assert [json.loads(line)["value"] for line in lines] == [*range(200), "the result"]


@pytest.mark.parametrize("store", ["sqlite", "memcached"])
def test_watch_without_history_shows_what_it_sees(store, url_of, opened):
    url = url_of(store)
    backend = opened(url)
    backend.mark_as_started("t", "half\x1b[2J")
    assert "not ready" in run("watch", "t", "--timeout", "50ms", "--url", url, code=5).stderr
    for end, code in (backend.forget, 3), (lambda i: backend.mark_as_failure(i, KeyError("k")), 4):
        backend.mark_as_started("t", "half\x1b[2J")
        with start("watch", "t", "--url", url) as watching:
            assert watching.stdout.readline().endswith("STARTED   half\\x1b[2J\n")
            end("t")
            rest = watching.stdout.read()
            assert watching.wait(60) == code
    assert rest.endswith("FAILURE   KeyError: 'k'\n")


def test_watch_ends_with_the_outcome_though_a_hot_copy_is_stale(url, url_of, opened, monkeypatch):
    monkeypatch.setattr("result_backends._engine.layers.tiers._BRIEF", 600)
    pair = f"{url_of('redis')};{url}"
    opened(pair).mark_as_started("t")
    opened(url).mark_as_done("t", "the result")
    assert run("watch", "t", "--url", pair).stdout.endswith("SUCCESS   the result\n")


@pytest.mark.parametrize("options", ["", "--dry-run", "--json"])
def test_a_sweep_names_and_leaves_a_task_that_it_cannot_decode(url, opened, options):
    writer = opened(url, serializer="pickle")
    writer.mark_as_started("pickled", extra={"user": 7})
    opened(url).mark_as_started("plain", extra={"user": 8})
    done = run("sweep", "--older-than", 0, *options.split(), "--url", url, code=1)
    assert "Left pickled: cannot decode" in done.stderr
    assert ("plain" in done.stdout, "pickled" in done.stdout) == (True, False)
    meta = writer.get_task_meta("pickled")
    assert (meta.status, meta.extra) == ("STARTED", {"user": 7})


def test_a_sweep_leaves_a_task_whose_extra_it_would_turn_into_text(url_of, opened, caplog):
    writer = opened(url := url_of("sqlite"), serializer="pickle")
    writer.mark_as_started("t", extra={"type": KeyError})
    assert opened(url, accept="pickle").fail_stuck(0) == []
    assert "'t' is stuck, and is left as it is: cannot keep the extra" in caplog.text
    assert writer.fail_stuck(0) == ["t"]
    assert writer.get_task_meta("t").extra == {"type": KeyError}


@pytest.mark.parametrize("command", ["get", "wait", "watch"])
def test_a_result_that_cannot_be_read_is_no_success(url, opened, command):
    opened(url, serializer="pickle").mark_as_done("t", 1)
    assert "pickle" in run(command, "t", "--url", url, code=1).stderr


def test_what_needs_an_app_says_so(tmp_path):
    url = f"sqlite:///{tmp_path}/r.db"
    assert "give -A yourapp" in run("retry", "t", "--url", url, code=2).stderr
    assert "No module named" in run("-A", "no_such_app", "list", code=2).stderr
    app = "tests.support.celery_tasks"
    assert "does not start with rb+" in run("list", "--app", app, code=2).stderr
