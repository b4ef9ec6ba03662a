"""A workflow's page."""

from playwright.sync_api import expect

from result_backends import Backend
from result_backends._display.workflow import WorkflowView
from result_backends._engine import changes
from result_backends._runtime import clock
from result_backends.testing.contract.helpers import eventually
from result_backends.testing.contract.workflows import store_step
from tests.support.browser import out_of_view, watched_page
from tests.support.commands import start
from tests.web.dashboards import client_for, go, serving, shows

HOSTILE = "<img src=x onerror=alert(1)>"


def test_the_demos_pipeline_is_resumed_by_keyboard_on_a_phone(browser, url, opened):
    process, phone = start("demo", "--web", "--port", "0", url), {"width": 360, "height": 740}
    with serving(process) as address, watched_page(browser, viewport=phone) as page:
        backend = opened(url)
        (last,) = eventually(lambda: backend.list_tasks(name="report.mail_report").items)
        page.goto(address)
        go(page, f"/task?id={last.task_id}")
        page.get_by_role("link", name="Show its workflow").press("Enter")
        expect(page.locator("#error")).to_contain_text("TimeoutError: the chart service")
        expect(page.locator(".steps .times").last).to_have_text("never ran")
        assert out_of_view(page, ".steps .step > :not(svg), #heading button") == []
        page.locator("#resume").press("Enter")
        page.get_by_role("button", name="Retry 1 task").press("Enter")
        page.get_by_role("link", name="Done").press("Enter")
        page.locator(".steps a").first.focus()
        expect(page.locator("h1 .state")).to_have_text("SUCCESS")
        expect(page.locator(".steps a").first).to_be_focused()
        expect(page.locator("#first-failure, #resume, #cancel")).to_have_count(0)
        expect(page.locator(".steps .name")).to_have_count(8)
        page.get_by_role("link", name="20 more of report.draw_page").click()
        expect(page.locator(".tasks tbody tr")).to_have_count(24)


def test_a_workflow_is_cancelled_from_its_page_and_its_text_stays_text(tasks, reader):
    tasks.mark_as_failure(HOSTILE, KeyError(HOSTILE), name=HOSTILE)
    for task_id in "ab":
        store_step(tasks, task_id, "PENDING", HOSTILE, HOSTILE, name=HOSTILE)
    go(reader, "/workflow?id=b")
    shows(reader, "#error", HOSTILE)
    expect(reader.locator(".steps .name")).to_have_text([HOSTILE] * 3)
    reader.locator("#cancel").click()
    reader.get_by_role("button", name="Cancel 2 tasks").click()
    reader.get_by_role("link", name="Done").click()
    expect(reader.locator(".steps .state")).to_have_text(["FAILURE", "REVOKED", "REVOKED"])


def test_a_read_only_page_has_no_buttons_and_an_unknown_id_is_not_found():
    backend = Backend.from_url("memory://")
    backend.mark_as_failure("t", KeyError())
    client = client_for(backend, read_only=True)
    assert "Resume" not in (page := client.get("/workflow?id=t").text)
    assert "First failure" in page
    assert client.get("/workflow?id=other").status_code == 404


def test_the_timeline_shows_each_steps_wait_run_and_attempts(monkeypatch):
    backend, start = Backend.from_url("memory://", history=True), clock.now()

    def at(second, task_id, state, attempt=None):
        monkeypatch.setattr(clock, "now", lambda: start + second * 10**6)
        links = {"root_id": "a", "parent_id": "a"} if task_id == "b" else {}
        terms = changes.Terms({**links, "attempt": attempt}, starts=state == "STARTED")
        change = changes.state(backend.rb_engine, task_id, None, state, terms=terms)
        assert backend.rb_engine.write(change, "store_result")

    for write in (0, "a", "PENDING"), (0, "b", "PENDING"), (1, "a", "STARTED"), (3, "a", "SUCCESS"):
        at(*write)
    for second, state, attempt in (4, "STARTED", 1), (5, "RETRY", 1), (7, "STARTED", 2):
        at(second, "b", state, attempt)
    at(10, "b", "SUCCESS", 2)
    first, second = WorkflowView(backend.rb_engine, "a").rows
    assert (first.words, first.wait_bar, first.run_bar) == ("queued 1s, ran 2s", (0, 10), (10, 30))
    assert second.words == "queued 2s, ran 3s, attempt 2"
    assert (second.marks, second.wait_bar, second.run_bar) == ([50], (50, 70), (70, 100))


def test_a_workflow_of_any_depth_and_variety_has_a_bounded_page():
    backend = Backend.from_url("memory://")
    for n in range(1500):  # each task sends two, of which one goes on
        for task_id in f"{n:04}", f"{n:04} leaf":
            store_step(backend, task_id, "SUCCESS", f"{n - 1:04}", name=task_id)
    view = WorkflowView(backend.rb_engine, "root")
    assert (len(view.rows), view.left_out) == (300, 2700)
    assert max(row.depth for row in view.rows) == 8
