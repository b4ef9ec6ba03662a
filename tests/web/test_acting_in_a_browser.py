"""Retry, cancel and delete in Chromium, while tasks arrive and change."""

import subprocess
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from result_backends import Write
from result_backends.testing.contract.helpers import eventually, listed
from tests.support.arrivals import arriving
from tests.support.browser import watched_page
from tests.support.celery_workers import broker_config, celery_command
from tests.support.commands import start
from tests.support.servers import Redis, free_port
from tests.web.dashboards import go, serving


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def ticked(page):
    return page.locator("input[name=id]:checked").evaluate_all("all => all.map(box => box.value)")


def test_the_list_holds_still_and_back_ticks_no_other_row(backend, address, page):
    backend.store_many(Write(f"t{n}", None, "STARTED") for n in range(4))
    page.goto(address)
    with arriving(backend) as arrivals:
        go(page, "/tasks")
        page.get_by_label("Select t1").hover()
        expect(page.locator("#held")).to_be_visible()
        box = page.get_by_label("Select t1").bounding_box()
        backend.mark_as_done("t1", "finished")
        expect(page.locator("tr", has_text="t1")).to_contain_text("finished")
        page.mouse.click(box["x"] + 5, box["y"] + 5)
        assert ticked(page) == ["t1"]

        page.get_by_label("Select t2").check()
        page.locator("#open-t3").click()
        expect(page.locator("#task")).to_be_visible()
        page.go_back()
        expect(page.locator("#open-t3")).to_be_visible()
        assert ticked(page) in ([], ["t2", "t1"])

        for task_id in "t1", "t2":
            page.get_by_label(f"Select {task_id}").check()
        press(page, "Delete")
        expect(page.locator("#chosen small")).to_have_text(["t2", "t1"])
        press(page, "Delete 2 tasks")
        expect(page.locator("h1")).to_have_text("Deleted 2 tasks")
        page.get_by_role("link", name="Done").click()
        page.mouse.move(0, 0)
        expect(page.locator(f"#open-new{len(arrivals) + 3}")).to_be_visible()
    assert sorted(listed(backend)) == sorted([*arrivals, "t0", "t2", "t3"])
    assert (backend.get_task_meta("t2").status, backend.get_task_meta("t2").name) == (
        "REVOKED",
        None,
    )


def test_all_that_match_are_those_that_were_counted(url, opened, address, page):
    backend = opened(url, final_states="REVOKED")
    page.goto(address)
    backend.store_result("late", None, "STARTED")
    backend.store_many(Write(f"t{n}", n, "SUCCESS") for n in range(250))
    with arriving(backend) as arrivals:
        go(page, "/tasks?state=SUCCESS")
        page.get_by_label("Act on").select_option("filter")
        press(page, "Delete")
        count = int(page.locator("h1", has_text="Delete").inner_text().split()[1])
        expect(page.locator(".totals")).to_contain_text("250 No name, SUCCESS")
        backend.mark_as_done("late")
        backend.mark_as_done("t7", "another outcome")
        eventually(lambda: len(arrivals) > count - 250)
        page.get_by_role("button", name=f"Delete {count} tasks").dblclick()
        for _ in range(2):
            expect(page.locator("h1")).to_have_text(f"Deleted {count - 1} of {count} tasks")
            expect(page.locator("#left")).to_have_text("t7 It has changed meanwhile.")
            page.reload()
        expect(page.locator("main")).to_contain_text(
            f"{count - 1} of them had been deleted already"
        )
    assert sorted(listed(backend)) == sorted([*arrivals[count - 250 :], "late", "t7"])


@pytest.mark.slow
def test_a_retry_sends_what_it_named_once_whoever_confirms(browser, page, own_server, url, opened):
    broker, backend = own_server(Redis()), opened(url, final_states="SUCCESS")
    config = {**broker_config(broker), "result_backend": f"rb+{url}"}
    command = celery_command(config, "result-backend", "web", "--port", "0")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    sent = {"name": "echo", "extra": {"args": [1], "kwargs": {}, "rerun": {}}}
    for task_id, state in ("failed", "FAILURE"), ("a", "STARTED"), ("b", "STARTED"):
        backend.store_result(task_id, None, state, **sent)
    with serving(subprocess.Popen(**command, **pipes)) as address, watched_page(browser) as second:
        for each in page, second:
            each.goto(address)
            go(each, "/tasks")
            each.get_by_label("Select all").check()
            press(each, "Retry")
            expect(each.locator("#left li")).to_contain_text(["not FAILURE"] * 2)
        for task_id in "ab":
            backend.mark_as_failure(task_id, KeyError(), **sent)
        page.get_by_role("button", name="Retry 1 task").dblclick()
        expect(page.locator("h1")).to_have_text("Retried 1 task")
        backend.mark_as_failure("failed", KeyError("again"), **sent)
        page.reload()
        press(second, "Retry 1 task")
        for each in page, second:
            expect(each.locator("h1")).to_have_text("Retried 1 task")
            expect(each.locator("main")).to_contain_text("It had been retried already")
    with broker.client() as client:
        assert client.llen(config["broker_transport_options"]["global_keyprefix"] + "celery") == 1
    assert backend.count_by_state() == {"FAILURE": 3}


def test_an_ended_session_leads_back_to_the_list(backend, address, page):
    backend.mark_as_done("t")
    page.goto(address)
    go(page, "/tasks?state=SUCCESS")
    for buttons in ["Delete"], ["Delete", "Delete 1 task"]:
        page.get_by_label("Select t").check()
        for name in buttons[:-1]:
            press(page, name)
            expect(page.locator("#chosen")).to_be_visible()
        page.context.clear_cookies()
        press(page, buttons[-1])
        expect(page.get_by_role("alert")).to_contain_text("nothing was changed")
        page.get_by_label("Token").fill(address.partition("?token=")[2])
        press(page, "Sign in")
        expect(page.locator("#open-t")).to_be_visible()
        assert page.url.endswith("/tasks?state=SUCCESS")


@contextmanager
def rewriting_host(port, upstream):
    """Serve a plain-HTTP proxy that puts the upstream's address in ``Host``, as nginx does."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            connection = HTTPConnection(upstream)
            connection.request(self.command, self.path, body, {**self.headers, "Host": upstream})
            answer = connection.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())
            connection.close()

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", port), Forward) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.slow
def test_behind_a_proxy_the_message_names_the_option_that_mends_it(backend, url, page):
    backend.mark_as_done("t")
    name = f"proxy.test:{(port := free_port())}"
    for options, expected in (
        ([], f"--allow-host {name}"),
        (["--allow-host", name], "Delete 1 task?"),
    ):
        process = start("web", "--port", "0", "--url", url, *options)
        with serving(process) as address, rewriting_host(port, urlsplit(address).netloc):
            page.goto(f"http://{name}/task?id=t&{urlsplit(address).query}")
            press(page, "Delete")
            expect(page.locator("main")).to_contain_text(expected)
