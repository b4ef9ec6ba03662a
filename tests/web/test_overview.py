"""The overview's figures, in Chromium and in the commands that give the same."""

from datetime import datetime

import pytest
from playwright.sync_api import expect

from result_backends import Write
from result_backends.testing.contract.helpers import ago, eventually
from tests.support.attempts import ran
from tests.support.commands import run, run_json
from tests.web.dashboards import client_for, go, shows


def figure(page, name, label):
    return page.locator(f"#name-{name} [data-label='{label}']")


def test_first_seen_is_when_the_failures_began(tasks, reader, dashboard):
    for minutes in 80, 50, 5:
        ran(tasks, f"t{minutes}", KeyError(), ended=60 * minutes, name="export")
    began = tasks.get_task_meta("t80").date_done
    go(reader, "/?period=1h")
    first = reader.locator("#groups [data-label='First seen'] time")
    expect(first).to_have_attribute("datetime", began.isoformat())
    expect(reader.locator("#groups [data-label=Tasks]")).to_have_text("2")
    (group,) = run_json("failures", "--since", "1h", "--url", dashboard.url)["items"]
    assert (group["count"], datetime.fromisoformat(group["first_seen"])) == (2, began)


def test_every_name_can_be_reached_and_the_table_sorted(tasks, reader):
    tasks.store_many(Write(f"t{n}", n, "SUCCESS", name=f"n{n % 57:02}") for n in range(114))
    ran(tasks, "slow", took=90, name="rare")
    go(reader, "/")
    names = reader.locator("#by-name tbody th")
    expect(names).to_have_count(50)
    reader.get_by_role("link", name="Run, 95th").click()
    expect(names.first).to_have_text("rare")
    expect(names.first).to_be_in_viewport()
    reader.get_by_role("link", name="Show all 58 names").click()
    expect(names).to_have_count(58)
    for first in "n00", "rare":
        reader.locator("#sort-name").click()
        expect(names.first).to_have_text(first)


def test_a_period_is_exactly_as_long_as_it_says(tasks, reader):
    for task_id, seconds in ("within", 86400 - 30), ("before", 86400 + 1):
        with ago(seconds):
            tasks.mark_as_done(task_id)
    go(reader, "/?period=24h")
    assert tasks.count_tasks(since="1d") == 1
    expect(reader.locator(".tile strong")).to_have_text(["1", "1", "0", "0%"])


def test_tasks_that_were_queued_long_ago_count_when_they_fail(tasks, reader, dashboard):
    for n in range(5):
        ran(tasks, f"t{n}", KeyError(), queued=7200, name="late")
    with ago(7200):
        tasks.store_result("waiting", None, "PENDING", name="late")
    go(reader, "/?period=1h")
    expect(reader.locator(".tile strong")).to_have_text(["0", "0", "5", "100%"])
    expect(reader.locator("#unfinished a")).to_have_text("Pending 1")
    expect(reader.locator("#groups [data-label=Tasks]")).to_have_text("5")
    expect(figure(reader, "late", "Failed")).to_have_text("5")
    expect(figure(reader, "late", "Queued, median")).to_have_text("2h")
    bars = reader.locator(".chart a title").all_text_contents()
    assert sum(int(bar.split()[2]) for bar in bars) == 5
    reader.locator(".tile.bad").click()
    expect(reader.locator("tbody tr")).to_have_count(5)
    assert "5 older tasks failed" in run("failures", "--since", "1h", "--url", dashboard.url).stderr


@pytest.mark.parametrize("kind", ["redis", "mongodb", "postgresql", "mariadb"])
def test_every_store_charts_a_task_when_it_finished(url_of, opened, kind):
    backend = opened(url_of(kind))
    ran(backend, "late", KeyError(), queued=7200, took=42, name="late")
    ran(backend, "early", KeyError(), ended=7200, name="late")
    backend.mark_as_retry("again", OSError("busy"), name="mail")
    text = client_for(backend).get("/part/activity").text
    for expected in "0 succeeded, 1 failed", "Median 42s", "OSError: busy":
        assert expected in text
    assert backend.get_task_meta("early").date_done.isoformat() in text


def test_errors_before_a_retry_and_the_run_times_of_failures_are_shown(tasks, reader, dashboard):
    for n, error in enumerate(
        [ConnectionError("no route"), KeyError("k"), ConnectionError("gone")]
    ):
        tasks.mark_as_retry(f"r{n}", error, name="mail")
    ran(tasks, "limit", TimeoutError(), took=300, name="report")
    go(reader, "/")
    expect(reader.locator("#retries .errors a")).to_have_text(
        ["ConnectionError: gone", "KeyError: 'k'"]
    )
    expect(reader.locator("#retries [data-label=Tasks]")).to_have_text("3")
    expect(figure(reader, "report", "Failed after, 95th")).to_have_text("5m")
    expect(reader.locator("#charts .scale").last).to_have_text("5m")
    expect(reader.locator("main")).not_to_contain_text("No run times")
    assert "Waiting for a retry: 3 tasks" in run("failures", "--url", dashboard.url).stderr
    assert "failed after  median 5m" in run("stats", "--url", dashboard.url).stdout
    assert run("stats", "--name", "report", "--url", dashboard.url).stdout.split()[-1] == "5m"


def test_a_group_without_a_name_or_a_class_leads_to_its_own_tasks(tasks, reader):
    tasks.mark_as_failure("named", KeyError(), name="export")
    tasks.mark_as_failure("nameless", KeyError())
    tasks.store_result("classless", "oops", "FAILURE", name="export")
    for link, task_id in (
        ("[id='group-/KeyError'] th a", "nameless"),
        ("[id='group-export/'] th a", "classless"),
        ("#name- [data-label=Failed] a", "nameless"),
    ):
        go(reader, "/")
        reader.locator(link).click()
        expect(reader.locator("tbody .task .mono")).to_have_text([task_id])
    reader.get_by_role("button", name="Search").click()
    reader.get_by_label("Act on").select_option("filter")
    reader.get_by_role("button", name="Delete").click()
    expect(reader.locator("#chosen small")).to_have_text(["nameless"])


def test_lost_tasks_follow_the_name_filter(tasks, reader, opened, dashboard):
    with opened(dashboard.url) as worker:
        for name in "export", "mail":
            worker.claim(f"lost-{name}", lease=0.05, name=name)
    client = client_for(tasks)
    eventually(lambda: client.get("/part/lapsed").text.count("<tr id") == 2)
    go(reader, "/?name=mail")
    shows(reader, "#lapsed-tasks", "lost-mail")
    expect(reader.locator("#lapsed-tasks tbody tr")).to_have_count(1)
