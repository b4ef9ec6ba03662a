"""What a refresh keeps, and what a page says when it cannot refresh."""

import signal

from playwright.sync_api import expect

from result_backends.testing.contract.helpers import eventually
from tests.web.dashboards import go, shows


def test_a_page_says_that_it_is_old_while_its_server_is_silent(tasks, reader, dashboard):
    go(reader, "/")
    shows(reader, "#nothing", "No task finished")
    dashboard.process.send_signal(signal.SIGSTOP)
    try:
        shows(reader, "#banner", "This page is old")
        expect(reader.locator("#live")).to_have_text("Not live")
        assert "healthy" not in reader.locator("body").inner_text()
    finally:
        dashboard.process.send_signal(signal.SIGCONT)
    shows(reader, "#health", "healthy")
    expect(reader.locator("#banner")).to_be_hidden()


def test_a_request_that_is_never_answered_is_made_again(tasks, reader):
    go(reader, "/task?id=t")
    reader.route("**/task?id=t", lambda route: None, times=1)
    shows(reader, "#banner", "does not answer")
    tasks.mark_as_done("t", "at last")
    reader.clock.run_for(30_000)
    shows(reader, "#result", "at last")


def test_a_task_catches_up_while_its_text_is_selected(tasks, reader):
    extra = {"args": ["copy me"]}
    tasks.mark_as_started("t", extra=extra)
    go(reader, "/task?id=t")
    reader.locator("#args").select_text()
    tasks.mark_as_failure("t", KeyError(), "a traceback", extra=extra)
    shows(reader, "h1 .state", "FAILURE")
    assert reader.evaluate("String(getSelection())") == "['copy me']"


def test_a_ticked_row_catches_up_after_it_has_left_the_filter(tasks, reader):
    long_ids = [f"{n}{'é/' * 120}" for n in range(8)]
    for task_id in "done", "deleted", "running", *long_ids:
        tasks.mark_as_started(task_id)
    go(reader, "/tasks?state=STARTED")
    reader.get_by_label("Select done").check()
    tasks.forget("deleted")
    for task_id in "done", *long_ids:
        tasks.mark_as_done(task_id, "the result")
    states = reader.locator("tbody .state")
    expected = [*["SUCCESS"] * 8, "STARTED", "GONE", "SUCCESS"]
    eventually(lambda: states.all_inner_texts() == expected or reader.clock.run_for(500))
    expect(reader.locator("#row-done")).to_contain_text("the result")
    expect(reader.get_by_label("Select done")).to_be_checked()


def test_a_refresh_between_press_and_release_keeps_the_click(tasks, reader):
    tasks.mark_as_failure("aimed-at", KeyError(), name="export")
    go(reader, "/")
    reader.get_by_role("link", name="KeyError").hover()
    reader.mouse.down()
    for n in range(2):  # a larger group, which will take the first row
        tasks.mark_as_failure(f"t{n}", OSError(), name="mail")
    answers = []
    reader.on("requestfinished", lambda request: answers.append(request.url))
    eventually(lambda: "/part/activity" in str(answers) or reader.clock.run_for(500))
    reader.clock.run_for(500)
    reader.mouse.up()
    expect(reader.locator("tbody .task .mono")).to_have_text(["aimed-at"])


def test_a_refresh_keeps_the_keyboards_focus(tasks, reader):
    tasks.mark_as_failure("t", KeyError(), name="export")
    go(reader, "/")
    for n, link in enumerate([".tile.bad", "[id='group-export/KeyError'] th a"], 1):
        reader.locator(link).focus()
        for task_id in f"a{n}", f"b{n}":
            tasks.mark_as_failure(task_id, OSError(), name="mail")
        tasks.mark_as_failure(f"c{n}", KeyError(), name="export")
        shows(reader, ".tile.bad", str(1 + 3 * n))
        expect(reader.locator(link)).to_be_focused()
    expect(reader.locator("#groups tbody th")).to_have_text(["OSError", "KeyError"])


def test_a_button_stays_pressed_while_its_task_reports_progress(tasks, reader):
    tasks.mark_as_started("t", 0.1)
    go(reader, "/task?id=t")
    reader.locator("#cancel").focus()
    reader.keyboard.down("Space")
    tasks.mark_as_started("t", 0.2)
    shows(reader, ".share", "20%")
    reader.keyboard.up("Space")
    expect(reader.locator("h1")).to_have_text("Cancel 1 task?")
