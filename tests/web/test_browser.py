"""The main flows in Chromium, against the commands as people start them."""

import re
import signal
import subprocess
from datetime import timedelta

import httpx
from playwright.sync_api import expect

from result_backends import Write
from result_backends.testing.contract.helpers import PATIENCE, ago
from tests.support.browser import watched_page
from tests.support.celery_tasks import fails_until
from tests.support.celery_workers import broker_config, celery_command, worker
from tests.support.commands import start
from tests.support.servers import Redis
from tests.web.dashboards import go, serving

NASTY = "<img src=x onerror=alert(1)>'\"/../?&#%41\r\n{{7*7}}"


def test_the_token_and_the_hosts_name_are_checked(address, page):
    home, _, token = address.partition("?token=")
    assert httpx.get(home + "tasks", trust_env=False).status_code == 401
    assert httpx.get(address, headers={"Host": "other.test"}, trust_env=False).status_code == 400
    page.goto(home + "tasks?state=FAILURE")
    for given, outcome in ("wrong", "That token is wrong"), (f" {token} ", "No task matches"):
        page.get_by_label("Token").fill(given)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(outcome)
    page.goto(address)
    assert page.url == home


def test_from_the_overview_to_a_failure_and_running_it_again(page, shared_server, url, tmp_path):
    config = {
        **broker_config(shared_server("redis")),
        "result_backend": f"rb+{url}",
        "result_extended": True,
    }
    command = celery_command(config, "result-backend", "web", "--port", "0")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with worker(config) as app, serving(subprocess.Popen(**command, **pipes)) as address:
        app.set_current()
        task_ids = [fails_until.delay(str(tmp_path), n).id for n in range(3)]
        list(app.backend.store.as_completed(task_ids, PATIENCE))
        page.goto(address)
        expect(page.locator(".tile.bad")).to_contain_text("3")
        page.get_by_role("link", name="KeyError").click()
        expect(page.locator("#tab-FAILURE")).to_have_text("Failure 3")
        group = page.url
        page.get_by_role("link", name=task_ids[0]).click()
        expect(page.locator(".traceback")).to_contain_text('raise KeyError("broken")')
        expect(page.locator("#args")).to_contain_text(str(tmp_path))
        (tmp_path / "mended").touch()
        page.get_by_role("button", name="Retry").click()
        page.get_by_role("button", name="Retry 1 task").click()
        page.get_by_role("link", name="Done").click()
        expect(page.locator("h1 .state")).to_have_text("SUCCESS")
        page.goto(group)
        page.get_by_label("Act on").select_option("filter")
        page.get_by_role("button", name="Retry").click()
        page.get_by_role("button", name="Retry 2 tasks").click()
        expect(page.locator("h1")).to_have_text("Retried 2 tasks")
        assert {app.backend.store.wait(each, PATIENCE).status for each in task_ids} == {"SUCCESS"}


def test_refresh_keeps_selection_focus_and_scroll(backend, address, page):
    backend.store_many(Write(f"t{n:02}", None, "STARTED") for n in range(60))
    page.goto(address)
    go(page, "/tasks")
    for task_id in "t10", "t30":
        page.get_by_label(f"Select {task_id}").check()
    scrolled = page.evaluate("scrollY")
    backend.mark_as_started("newest")
    expect(page.locator("#tab")).to_have_text("All 61")
    expect(page.locator("#held")).to_be_visible()
    expect(page.locator("#selected")).to_have_text("2 selected")
    expect(page.locator("#tick-t30")).to_be_focused()
    assert 0 < scrolled == page.evaluate("scrollY")
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Cancel 2 tasks").click()
    page.get_by_role("link", name="Done").click()
    assert backend.count_tasks(state="REVOKED") == 2
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody tr")).to_have_count(11)


def test_progress_and_output_come_live(backend, address, page):
    page.goto(address)
    go(page, "/task?id=t")
    expect(page.locator("main")).to_contain_text("No such task")
    with backend.claim("t") as run:
        run.progress({"done": 1, "total": 4})
        run.emit("first line")
        expect(page.locator(".share")).to_contain_text("25%")
        expect(page.locator("#output")).to_contain_text("first line")
        run.done("all of it")
    expect(page.locator("#result")).to_have_text("all of it")


def test_users_text_stays_text_and_any_id_works_by_keyboard(backend, address, page):
    extra = {"args": [NASTY], "worker": NASTY, NASTY: NASTY}
    backend.mark_as_failure(NASTY, KeyError(NASTY), NASTY, name=NASTY, tags=[NASTY], extra=extra)
    page.goto(address)
    expect(page.locator("#groups")).to_contain_text("<img src=x")
    expect(page.locator("#by-name")).to_contain_text("<img src=x")
    go(page, "/tasks")
    for key in "j", "Enter":
        page.keyboard.press(key)
    expect(page.locator(".traceback")).to_contain_text("{{7*7}}")
    expect(page.locator("main img")).to_have_count(0)
    page.go_back()
    page.get_by_label("Select all").press("Space")
    page.get_by_role("button", name="Delete").press("Enter")
    page.get_by_role("button", name="Delete 1 task").press("Enter")
    expect(page.locator("h1")).to_have_text("Deleted 1 task")
    assert backend.count_tasks() == 0


def test_the_slash_key_goes_from_the_overview_to_the_search_box(address, page):
    page.goto(address)
    page.keyboard.press("/")
    expect(page.locator("#q")).to_be_focused()
    expect(page.locator("#q")).to_have_value("")
    assert page.url.endswith("/tasks")


def test_times_are_the_readers_own(backend, address, page):
    with ago(7200):
        backend.mark_as_done("earlier")
    backend.mark_as_done("later")
    in_tokyo = backend.get_task_meta("later").created_at + timedelta(hours=9)
    page.goto(address)
    go(page, "/tasks")
    expect(page.locator("tbody time").first).to_contain_text(f"{in_tokyo:%H:%M:%S}")
    page.get_by_text("Filters", exact=True).click()
    page.get_by_label("Created since").fill(f"{in_tokyo - timedelta(hours=1):%H:%M}")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert re.fullmatch(r"since=[^&]+%2B09%3A00", page.url.partition("?")[2])


def test_an_outage_is_shown_and_ends(own_server, page):
    server = own_server(Redis())
    with serving(start("web", "--port", "0", "--url", server.url())) as address:
        page.goto(address)
        with server.paused():
            expect(page.locator("#banner")).to_contain_text("The store does not answer")
            expect(page.locator("#banner")).to_contain_text("This page is old")
            expect(page.locator("#live")).to_have_text("Not live")
            assert "healthy" not in page.locator("body").inner_text()
        expect(page.locator("#banner")).to_be_hidden()
        expect(page.locator("#live")).to_have_text("Live")


def test_the_demo_is_alive_fits_a_phone_and_ends_cleanly(browser):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    process = start("demo", "--web", "--port", "0")
    with serving(process) as address, watched_page(browser, **phone) as page:
        page.goto(address)
        for step, sign in ("#by-name", "shop."), (".tasks", "SUCCESS"), ("#task", "Timeline"):
            expect(page.locator(step)).to_contain_text(sign)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            page.locator(".tasks .task > a" if step == ".tasks" else ".top nav a").last.click()
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
