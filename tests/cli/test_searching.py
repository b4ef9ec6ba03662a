"""Filters, ``failures``, ``stats --by-name``, ``history``, CSV and acting in bulk."""

import csv
import io
import sys

import pytest

from result_backends._actions import actions, targets
from result_backends.testing.contract.helpers import listed
from tests.support.commands import run, run_json, start


@pytest.fixture
def url(url_of):
    return url_of("sqlite")


@pytest.fixture(autouse=True)
def _tasks(backend):
    for n in range(6):
        backend.mark_as_started(f"t{n}", name=f"export.{n % 2}", tags=[f"c:{n % 3}"])
    for task_id in "t0", "t2":
        backend.mark_as_failure(task_id, KeyError("=1+1"), extra={"worker": "w"})
    backend.mark_as_done("t1", "done")


def rows(*arguments):
    return list(csv.DictReader(io.StringIO(run(*arguments, "--csv").stdout)))


@pytest.mark.parametrize(
    ("filters", "numbers"),
    [
        ("--tag c:0", "30"),
        ("--name-like *.1 --state started", "53"),
        ("--error-type KeyError --worker w", "20"),
        ("--finished-since 1h", "210"),
    ],
)
def test_list_takes_every_filter(url, filters, numbers):
    found = rows("list", *filters.split(), "--url", url)
    assert [row["task_id"] for row in found] == [f"t{n}" for n in numbers]


def test_no_cell_is_a_formula(backend, url):
    backend.mark_as_done("=cmd()", name=" @sum", tags=["+1"], extra={"worker": "-a\x1b\n"})
    row = rows("list", "--url", url)[0]
    cells = [row[key] for key in ("task_id", "name", "tags", "worker")]
    assert cells == ["'=cmd()", "' @sum", "'+1", "'-a\\x1b\\n"]
    assert "not both" in run("list", "--csv", "--json", "--url", url, code=2).stderr


def test_failures_and_stats_by_name(url):
    (group,) = run_json("failures", "--since", "1h", "--url", url)["items"]
    assert (group["name"], group["count"], group["example"]) == ("export.0", 2, "t2")
    assert rows("failures", "--url", url)[0]["error_type"] == "KeyError"
    assert "KeyError" in run("failures", "--url", url).stdout
    counts = [(r["name"], r["FAILURE"], r["STARTED"]) for r in rows("stats", "--url", url)]
    assert counts == [("export.0", "2", "1"), ("export.1", "0", "2")]
    table = run("stats", "--name", "export.1", "--every", "3650d", "--url", url).stdout
    assert [line.split()[0] for line in table.splitlines()] == ["name", "export.1"]


def test_history(backend, url):
    backend.emit("t3", {"page": 1})
    assert run_json("history", "t3", "--url", url)["value"] == {"page": 1}
    assert rows("history", "t3", "--url", url)[0]["value"] == "{'page': 1}"
    assert "history=True" in run("history", "t4", "--url", url).stderr
    run("history", "nobody", "--url", url, code=3)


@pytest.mark.parametrize(("verb", "count"), [("cancel", "1 task"), ("forget", "2 tasks")])
def test_a_filter_is_confirmed_or_tried_first(backend, url, verb, count):
    before, call = backend.list_tasks(), (verb, "--tag", "c:0", "--url", url)
    assert f"{count}? Add --yes" in run(*call, code=2).stderr
    assert f"Would {verb} {count}." in run(*call, "--dry-run").stderr
    assert "give task ids" in run(verb, "--url", url, code=2).stderr
    assert "not both" in run(*call, "t3", code=2).stderr
    assert backend.list_tasks() == before
    run(*call, "--yes")
    assert listed(backend, state="STARTED") == ["t5", "t4"]
    assert backend.get_task_meta("t0").exists == (verb == "cancel")


def test_import_makes_a_users_type_known(backend, url, tmp_path, monkeypatch):
    (tmp_path / "money.py").write_text(
        "from result_backends import register_type\n"
        "class Money(int):\n    __repr__ = lambda self: f'EUR {int(self)}'\n"
        "register_type(Money, 'money', int, Money)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    backend.mark_as_done("m", __import__("money").Money(3))
    del sys.modules["money"]
    with start("get", "m", "--import", "money", "--url", url, PYTHONPATH=str(tmp_path)) as done:
        assert "EUR 3" in done.stdout.read()
    assert "No module named" in run("get", "m", "--import", "mony", "--url", url, code=2).stderr


def test_forgetting_spares_an_outcome_that_came_after_the_choice(opened):
    backend = opened("memory://", final_states="SUCCESS")
    backend.mark_as_failure("t", KeyError())
    chosen = targets.named(backend.rb_engine, ["t"])
    backend.mark_as_failure("t", ValueError())
    (outcome,) = actions.Operator(backend.rb_engine).forget(chosen)
    assert outcome.reason == "it has changed meanwhile"
    assert backend.get_task_meta("t").error_type == "ValueError"
