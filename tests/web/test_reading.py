"""Finding a task and reading it, in Chromium."""

import signal
from datetime import UTC, datetime
from unittest.mock import patch
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from result_backends import Write
from result_backends._display.query import TaskQuery
from result_backends._display.words import percent
from result_backends._runtime import clock
from result_backends.testing.contract.helpers import PATIENCE, eventually
from tests.support.attempts import LONG_NAME, a_traceback, long_error, ran, tried_three_times
from tests.support.browser import copied_by, out_of_view
from tests.support.commands import run, run_json, start
from tests.web.dashboards import client_for, go, serving


def test_one_button_copies_pythons_own_traceback(tasks, reader):
    tasks.mark_as_failure("t", KeyError(), a_traceback())
    go(reader, "/task?id=t")
    expect(reader.locator("#traceback .library:not([open])").first).to_be_visible()
    assert copied_by(reader.get_by_role("button", name="Copy")) == a_traceback()


def test_every_attempt_is_shown_whole_under_its_workers_one_name(tasks, reader, dashboard):
    tried_three_times(tasks, "t")
    go(reader, "/task?id=t")
    expect(reader.locator("pre.error")).to_have_text(
        [f"OSError: {long_error(n)}" for n in (3, 1, 2)]
    )
    steps, worker = reader.locator(".timeline li"), tasks.get_task_meta("t").worker
    expect(steps.locator("b")).to_have_text([*["Started", "Retry"] * 2, "Started", "Failure"])
    expect(steps).to_contain_text([worker] * 6)
    reader.get_by_text("Where it happened").first.click()
    assert copied_by(reader.locator("#errors [data-copy]").first) == a_traceback()
    assert {each["worker"] for each in run_json("history", "t", "--url", dashboard.url)} == {worker}


def test_a_task_with_very_many_attempts_shows_only_the_last(tasks):
    for n in range(230):
        tasks.mark_as_retry("t", OSError(f"<{n}>"), a_traceback())
    page = client_for(tasks).get("/task?id=t").text
    errors = page.partition('id="errors"')[2].partition('class="timeline"')[0]
    assert [n for n in range(230) if f"&lt;{n}&gt;</pre>" in errors] == list(range(129, 229))
    assert "the first 129 errors" in page
    assert "leaves out 30 early states" in page


def test_an_error_before_very_many_states_is_still_shown(tasks):
    tasks.mark_as_retry("t", OSError("<early>"))
    for n in range(210):
        tasks.store_result("t", None, ["FETCH", "PARSE"][n % 2])
    assert "&lt;early&gt;</pre>" in client_for(tasks).get("/task?id=t").text


def test_errors_without_an_attempts_number_are_all_kept_and_masked(tasks):
    tasks.mark_as_retry("t", OSError("first"))
    tasks.mark_as_retry("t", OSError("second"), "cannot reach redis://app:hunter2@db/0")
    tasks.mark_as_done("t")
    text = client_for(tasks).get("/task?id=t").text
    assert (text.count("The whole error"), "hunter2" in text) == (2, False)


def test_a_share_and_a_cut_line_are_counted_right(tasks, reader):
    tasks.mark_as_started("t", {"done": 57, "total": 100})
    tasks.emit("t", "x" * 5000)
    go(reader, "/task?id=t")
    expect(reader.locator(".share")).to_have_text("57%")
    expect(reader.locator("#output")).to_contain_text("[4500 characters cut]")
    assert [percent(n / 1000, 1, 1) for n in range(1001)] == [f"{n / 10:g}%" for n in range(1001)]
    assert percent(10**15 - 1, 10**15) == "99%"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (("17:00", "18:00"), ("03-01T17:00:00", "03-01T18:00:00")),
        (("9:00", ""), ("03-01T09:00:00",)),
        (("", "18:00"), ("03-01T18:00:00",)),
        (("23:00", "1:00"), ("02-28T23:00:00", "03-01T01:00:00")),
        (("18:00", "19:00"), ("02-28T18:00:00", "02-28T19:00:00")),
        (("05:10:30 PM", ""), ("03-01T17:10:30",)),
        (("2026-02-03 9:00", "10:00"), ("02-03T09:00:00", "02-03T10:00:00")),
        (("yesterday", "2026-12-31 17"), ("02-28T00:00:00", "12-31T17:00:00")),
    ],
)
def test_times_that_are_typed_at_17_23_in_tokyo(typed, meant):
    then = round(datetime(2026, 3, 1, 8, 23, tzinfo=UTC).timestamp() * 1e6)
    for keys in ("since", "until"), ("finished_since", "finished_until"):
        with patch.object(clock, "now", return_value=then):
            query = TaskQuery(dict(zip(keys, typed, strict=True))).in_zone(ZoneInfo("Asia/Tokyo"))
        assert list(query.given.values()) == [f"2026-{each}+09:00" for each in meant]


def test_typed_times_are_read_in_the_browsers_zone_or_refused(tasks, reader, dashboard):
    def apply(since, until):
        go(reader, "/tasks")
        reader.get_by_text("Filters", exact=True).click()
        reader.get_by_label("Created since").fill(since)
        reader.get_by_label("Created before").fill(until)
        with reader.expect_navigation():
            reader.keyboard.press("Enter")
        return dict(parse_qsl(urlsplit(reader.url).query))

    tasks.mark_as_done("t")
    at = tasks.get_task_meta("t").created_at
    hour = at.astimezone(ZoneInfo("Asia/Tokyo")).hour
    apply(f"{hour}:00", f"{(hour + 1) % 24}:00")
    expect(reader.locator("tbody tr")).to_have_count(1)
    assert apply("1h", "2026-12-31 17") == {"since": "1h", "until": "2026-12-31T17:00:00+09:00"}
    apply("2026-02-31", "")
    expect(reader.get_by_role("alert")).to_contain_text("got '2026-02-31'")
    in_utc = "--since", f"{at.hour}:00", "--until", f"{(at.hour + 1) % 24}:00"
    assert len(run_json("list", *in_utc, "--url", dashboard.url)["items"]) == 1


def test_a_zone_that_the_server_does_not_know_is_taken_by_its_offset(tasks):
    client = client_for(tasks)
    answer = client.get("/tasks?since=2026-03-01&zone=../Nowhere&offset=-210")
    assert answer.url.params["since"] == "2026-03-01T00:00:00-03:30"
    assert client.get("/tasks?zone=Nowhere&offset=9999").status_code == 400


def test_the_search_box_finds_tags_and_the_start_of_an_id(tasks, reader, dashboard):
    tasks.mark_as_done("6f1c22ab", name="mail", tags=["customer:42"])
    tasks.mark_as_done("90ab77cd", name="report", tags=["periodic:Every night"])
    go(reader, "/tasks")
    for text, tag in ("customer:42",) * 2, ("Every night", "periodic:Every night"), ("6f1c", "cus"):
        reader.get_by_label("Search").fill(text)
        with reader.expect_navigation():
            reader.keyboard.press("Enter")
        expect(reader.locator("tbody tr")).to_have_count(1)
        expect(reader.locator(".tags a")).to_contain_text(tag)
        expect(reader.locator("#tab")).to_have_text("All 1")
    assert "customer:42" in run("list", "--url", dashboard.url).stdout


@pytest.mark.parametrize("width", [1280, 900, 375])
def test_nothing_is_hidden_or_pushed_out_of_a_window(tasks, reader, width):
    tasks.store_many(Write(f"t{n}", n, "SUCCESS", name=LONG_NAME) for n in range(4))
    about = {"name": LONG_NAME, "extra": {"worker": "celery@a-node"}, "tags": ["customer:42"]}
    ran(tasks, "6f1c22ab-0000-4000-8000-1234567890ab", KeyError("page"), **about)
    tasks.mark_as_retry("again", OSError(long_error(1)), **about)
    tasks.store_result("last", None, "UPLOADING", **about)
    reader.set_viewport_size({"width": width, "height": 800})
    for path, last in ("/", "#by-name"), ("/tasks", "#tab-UPLOADING"), ("/task?id=again", "#task"):
        go(reader, path)
        expect(reader.locator(last)).to_be_visible()
        assert out_of_view(reader, "tbody :is(th, td), #tabs a, .segments a, h1, dd") == []
        assert reader.evaluate("document.documentElement.scrollWidth") <= width
        if path == "/":
            expect(reader.locator("#by-name [data-label=Failed]")).to_have_text("1")
        elif path == "/tasks":
            name = reader.locator("tbody .task span").first
            assert name.evaluate("name => name.scrollWidth <= name.clientWidth")


def test_the_demo_removes_its_records_after_sigterm(backend, url):
    process = start("demo", "--web", "--port", "0", url)
    with serving(process):
        eventually(backend.count_tasks)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(PATIENCE), backend.count_tasks()) == (0, 0)


def test_a_tasks_steps_are_listed_with_their_replays_and_without_their_values(tasks, reader):
    for names in ["reserve", "<b>pay</b>"], ["reserve"], ["reserve", "<b>pay</b>", "mail"]:
        with tasks.claim("t") as run:
            for name in names:
                run.step(name, str, "tok_private")
            run.fail(ConnectionError())
    go(reader, "/task?id=t")
    rows = reader.locator("#steps tbody tr")
    expect(rows.locator("th")).to_have_text(["reserve", "<b>pay</b>", "mail"])
    expect(rows.locator("td:nth-of-type(3)")).to_have_text(["1", "1", "3"])
    expect(rows.locator("td:last-child")).to_have_text(["in attempts 2, 3", "in attempt 3", ""])
    expect(rows.locator("time")).to_have_count(3)
    assert "tok_private" not in reader.content()
