"""The admin: in Chromium, and its guards through Django's test client."""

import re
import socket
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from result_backends import Write
from result_backends.testing.contract.helpers import listed
from tests.integrations.django.projects import Project
from tests.support.arrivals import arriving
from tests.support.attempts import LONG_NAME, a_traceback, long_error, tried_three_times
from tests.support.browser import chromium, copied_by, out_of_view, watched_page
from tests.support.servers import eventually, free_port

HOSTILE = "<img src=x onerror=alert(1)>/../\n&?"
SURE = "Yes, I\N{RIGHT SINGLE QUOTATION MARK}m sure"


@contextmanager
def admin_page(project):
    """The list of tasks, for a superuser."""
    project.manage("migrate")
    project.python("""
        from django.contrib.auth.models import User
        User.objects.create_superuser("root", password="pw")
    """)
    port = free_port()
    server = project.running("manage.py", "runserver", "--noreload", f"127.0.0.1:{port}")
    with server as log, chromium() as browser, watched_page(browser) as page:
        eventually(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        page.goto(f"http://127.0.0.1:{port}/admin/")
        log_in(page)
        page.locator(".app-result_backends").get_by_role("link", name="Tasks").click()
        yield page
        assert "Internal Server Error" not in log.read_text()


def log_in(page):
    page.get_by_label("Username").fill("root")
    page.get_by_label("Password:").fill("pw")
    press(page, "Log in")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def confirm(page, question, answer):
    expect(page.locator("#content h1")).to_have_text(question)
    press(page, SURE)
    expect(page.locator(".messagelist .success")).to_have_text(answer)


def test_finding_cancelling_and_deleting_on_another_store(project, url_of, opened):
    backend = opened(url := url_of("redis"))
    backend.store_many(Write(f"ok{n}", n, "SUCCESS", name="mail.send") for n in range(60))
    backend.mark_as_started("running", name="video.encode")
    backend.mark_as_failure(HOSTILE, ValueError(HOSTILE), name=HOSTILE, extra={HOSTILE: HOSTILE})
    with admin_page(project.without_celery().set(RESULT_BACKEND_URL=url)) as page:
        rows = page.locator("#result_list tbody tr")
        expect(rows).to_have_count(50)
        page.get_by_role("link", name="Older").click()
        expect(rows).to_have_count(12)
        page.get_by_role("link", name="Show counts").click()
        page.get_by_role("link", name="FAILURE (1)").click()
        rows.get_by_role("link").click()
        expect(page.locator("#result")).to_contain_text("ValueError: <img src=x")
        press(page, "Delete")
        confirm(page, "Delete 1 task?", "Deleted 1 task.")

        page.get_by_label("Select all on this page").check()
        press(page, "Cancel")
        expect(page.locator("#left li")).to_have_count(49)
        confirm(page, "Cancel 1 task?", "Cancelled 1 task.")

        page.get_by_label("Search").fill(" running ")
        press(page, "Search")
        expect(page.locator(".rb-state")).to_have_text("REVOKED")
        page.go_back()
        page.get_by_label("Search").fill("mail")
        page.get_by_label("Created since").fill("soon")
        press(page, "Apply")
        expect(page.get_by_role("alert")).to_contain_text("Bad value for since")
        page.get_by_label("Created since").fill("1h")
        press(page, "Apply")
        page.get_by_label("Act on").select_option("All that match")
        press(page, "Delete")
        confirm(page, "Delete 60 tasks?", "Deleted 60 tasks.")
        expect(page.locator("#content")).to_contain_text("No task matches")
    assert backend.count_by_state() == {"REVOKED": 1}


def test_an_action_takes_what_it_named_while_tasks_arrive_and_change(project, url_of, opened):
    backend = opened(url := url_of("sqlite"), final_states="SUCCESS")
    for task_id in "t0", "t1", "t2", "t3":
        backend.mark_as_failure(task_id, KeyError())
    project.without_celery().set(RESULT_BACKEND_URL=url)
    with admin_page(project) as page, arriving(backend) as arrivals:
        boxes, said = page.locator("input[name=id]:checked"), page.locator(".messagelist li")

        def choose(*task_ids):
            for task_id in task_ids:
                page.get_by_label(f"Select {task_id}").check()

        choose("t1", "t2", "t3")
        shown = len(arrivals)
        page.get_by_role("link", name="t0").click()
        expect(page.locator("#result")).to_be_visible()
        eventually(lambda: len(arrivals) > shown)
        page.go_back()
        expect(page.locator("#result_list")).to_be_visible()
        assert boxes.evaluate_all("all => all.map(box => box.value)") in ([], ["t3", "t2", "t1"])

        page.get_by_role("link", name="FAILURE").click()
        choose("t1", "t2", "t3")
        press(page, "Delete")
        expect(page.locator("#chosen a")).to_have_text(["t3", "t2", "t1"])
        backend.mark_as_done("t2", "rerun")
        backend.forget("t3")
        page.get_by_role("button", name=SURE).dblclick()
        expect(said.last).to_have_text("Left 1 task (t2): it has changed meanwhile, to SUCCESS.")
        expect(said.first).to_contain_text("Deleted 2 of 3 tasks.")

        choose("t0")
        press(page, "Delete")
        expect(page.locator("#chosen")).to_be_visible()
        page.context.clear_cookies(name="sessionid")
        press(page, SURE)
        log_in(page)
        expect(said.last).to_have_text("Nothing was changed. Choose the tasks again.")
        assert page.url.endswith("/task/?state=FAILURE")
        page.get_by_role("link", name="Home").click()
        expect(page.locator(".actionlist li")).to_contain_text(["Deleted t1"])
        expect(page.locator(".actionlist li")).to_have_count(1)
    assert sorted(listed(backend)) == sorted([*arrivals, "t0", "t2"])


def test_searching_and_reading_every_attempt_in_any_window(project, url_of, opened):
    backend = opened(url := url_of("sqlite"), history=True)
    backend.mark_as_done("other")
    backend.store_result("6f1c22ab", None, "PENDING", name=LONG_NAME, tags=["customer:42"])
    tried_three_times(backend, "6f1c22ab")
    worker = backend.get_task_meta("6f1c22ab").worker

    def fits():
        for width in 375, 900, 1280:
            page.set_viewport_size({"width": width, "height": 800})
            assert out_of_view(page, "#content :is(tbody th, td, h1, dd)") == []

    with admin_page(project.without_celery().set(RESULT_BACKEND_URL=url)) as page:
        for text in "customer:42", "6f1c":
            page.get_by_label("Search").fill(text)
            with page.expect_navigation():
                press(page, "Search")
            expect(page.locator("#result_list tbody tr")).to_contain_text([worker])
            expect(page.locator("#result_list tbody th")).to_have_count(1)
            expect(page.locator(".rb-tag")).to_have_text("customer:42")
        fits()
        page.get_by_role("link", name=LONG_NAME).click()
        expect(page.locator("#errors > pre")).to_contain_text([long_error(1), long_error(2)])
        expect(page.locator("#history .rb-who")).to_contain_text([worker] * 6)
        assert copied_by(page.locator("#traceback [data-copy]")) == a_traceback()
        fits()


@pytest.mark.slow
def test_the_example_with_a_real_worker_and_beat(tmp_path, shared_server):
    pytest.importorskip("django_celery_beat")
    project = Project(tmp_path / "project", as_it_is=True).use_broker(shared_server("redis"))
    assert "Ran 2 tests" in project.manage("test")
    beat = project.running("-m", "celery", "-A", "shop", "beat")
    with admin_page(project) as page, project.worker(), beat:
        call = "-m", "celery", "-A", "shop", "call", "shop.tasks.greet", "--args", '["ada"]'
        task_id = project.run(*call).split()[-1]
        project.manage("result_backends", "wait", task_id, "--timeout", "90s", code=4)
        assert "DoesNotExist" in project.manage("result_backends", "failures")
        done = page.locator("tr", has_text="SUCCESS").filter(has_text="Count the customers")
        eventually(lambda: page.reload() and done.count())
        page.get_by_label("Search").fill("Count the customers")
        with page.expect_navigation():
            press(page, "Search")
        expect(page.locator(".rb-tag").first).to_have_text("periodic:Count the customers")
        page.go_back()

        page.get_by_role("link", name=task_id).click()
        expect(page.locator("#args")).to_have_text("['ada']")
        expect(page.locator("#traceback")).to_contain_text("User.objects.get(username=username)")
        project.python("""
            from shop.tasks import import_customers
            assert import_customers.delay(["ada"]).get(60) == 1
        """)
        press(page, "Retry")
        confirm(page, "Retry 1 task?", "Retried 1 task.")
        eventually(lambda: page.reload() and page.get_by_text("Hello, ada").count())
        states = re.findall("FAILURE|SUCCESS", page.locator("#history").inner_text())
        assert states == ["FAILURE", "SUCCESS"]
        page.get_by_role("link", name="Home").click()
        page.get_by_role("link", name=f"Retried {task_id}").click()
        expect(page.locator("#result")).to_have_text("Hello, ada")


_GUARDS = """
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.test import Client, TestCase, override_settings
from django.test.utils import override_script_prefix
from result_backends import Write
from result_backends.integrations.django import get_backend

DEAD = "redis://:hunter2@127.0.0.1:PORT"
LIST = "/admin/result_backends/task/"

class Guards(TestCase):
    def may(self, *verbs):
        user = User.objects.create(username=str(verbs), is_staff=True)
        names = [f"{verb}_task" for verb in verbs]
        user.user_permissions.set(Permission.objects.filter(codename__in=names))
        self.client.force_login(user)
        return user

    def act(self, action, **form):
        return self.client.post(LIST + "act/", {"action": action, **form})

    def asked(self, action, **form):
        return self.client.post(LIST + "confirm/", {"action": action, **form})

    def test_each_page_needs_the_right_to_view(self):
        for page in "", "detail/?id=t", "download/?id=t", "confirm/", "act/", "t/change/":
            self.assertIn("/login/", Client().get(LIST + page).url)
        self.may("retry", "cancel", "delete")
        for page in "", "detail/?id=t", "download/?id=t", "confirm/", "act/", "t/change/":
            self.assertEqual(self.client.get(LIST + page).status_code, 403)

    def test_each_action_needs_its_own_right(self):
        get_backend().mark_as_started("t")
        rights = {"retry": "retry", "cancel": "cancel", "forget": "delete"}
        for action, right in rights.items():
            self.may("view", *set(rights.values()) - {right})
            self.assertNotContains(self.client.get(LIST), f'value="{action}"')
            self.assertEqual(self.act(action).status_code, 403)
        self.assertEqual(get_backend().get_task_meta("t").status, "STARTED")

    def test_an_action_needs_a_confirmed_post(self):
        get_backend().mark_as_started("t")
        forged = Client(enforce_csrf_checks=True)
        forged.force_login(self.may("view", "delete"))
        seen = self.asked("forget", id="t").context["preview"].seen
        form = {"action": "forget", "seen": seen}
        self.assertEqual(forged.post(LIST + "act/", form).status_code, 403)
        self.assertRedirects(self.client.get(LIST + "act/", form), LIST)
        self.assertEqual(self.act("forget", id="t").status_code, 400)
        self.assertEqual(self.act("forget", scope="filter").status_code, 400)
        self.assertTrue(get_backend().get_task_meta("t").exists)

    def test_more_tasks_than_a_form_may_have_fields_or_bytes(self):
        self.may("view", "delete")
        get_backend().store_many(Write(str(n), n, "SUCCESS") for n in range(1200))
        with override_settings(DATA_UPLOAD_MAX_MEMORY_SIZE=5000):
            refused = self.asked("forget", scope="filter")
        self.assertContains(refused, "manage.py result_backends forget", status_code=400)
        seen = self.asked("forget", scope="filter").context["preview"].seen
        for _ in range(2):
            self.assertContains(self.client.get(self.act("forget", seen=seen).url), "Deleted 1,200")
        self.assertEqual((get_backend().count_tasks(), LogEntry.objects.count()), (0, 1))

    def test_a_task_that_cannot_be_retried_says_so_on_its_page(self):
        self.may("view", "retry")
        get_backend().mark_as_failure("t", KeyError())
        page = self.client.get(LIST + "detail/?id=t")
        self.assertContains(page, 'value="retry" disabled')
        self.assertContains(page, "It cannot be retried: its arguments were not stored")

    def test_a_retry_keeps_the_sites_prefix(self):
        self.may("view", "retry")
        sent = {"args": [], "kwargs": {}, "rerun": {}}
        get_backend().mark_as_failure("t", KeyError(), name="unknown", extra=sent)
        with override_script_prefix("/shop/"):
            answer = self.client.post(LIST + "confirm/", {"action": "retry", "id": "t"})
        self.assertContains(answer, "this app has no task")
        self.assertContains(answer, f'action="/shop{LIST}act/"')

    def test_odd_and_large_values(self):
        self.may("view")
        get_backend().mark_as_done("t", "\\ud800" + "x" * 50_000, extra={"items": 1})
        self.assertContains(self.client.get(LIST + "detail/?id=t"), "This is abridged")
        self.assertEqual(len(self.client.get(LIST + "download/?id=t").content), 50_006)
        self.assertEqual(self.client.get(LIST + "detail/?id=none").status_code, 404)
        self.assertEqual(self.client.get(LIST + "?cursor=junk").status_code, 400)

    @override_settings(TIME_ZONE="Asia/Tokyo")
    def test_a_typed_time_is_in_the_zone_that_is_shown(self):
        self.may("view")
        get_backend().mark_as_done("t", 1, name="found")
        earlier = datetime.now(ZoneInfo("Asia/Tokyo")) - timedelta(hours=1)
        self.assertContains(self.client.get(LIST, {"since": f"{earlier:%Y-%m-%d %H:%M}"}), "found")
        hours = {"since": f"{earlier.hour}:00", "until": f"{(earlier.hour + 3) % 24}:00"}
        self.assertContains(self.client.get(LIST, hours), "found")
        today = self.client.get(LIST, {"since": "today"}).context["query"]["since"]
        self.assertTrue(today.endswith("T00:00:00+09:00"))

    @override_settings(CELERY_RESULT_BACKEND=None, RESULT_BACKEND_URL=DEAD)
    def test_a_store_that_is_down(self):
        self.may("view")
        answer = self.client.get(LIST)
        self.assertContains(answer, "refused", status_code=503)
        self.assertNotContains(answer, "hunter2", status_code=503)
        self.assertContains(self.client.get("/admin/"), "Tasks")
"""


def test_its_guards(project):
    project.add("shop/test_guards.py", _GUARDS.replace("PORT", str(free_port())))
    assert "Ran 9 tests" in project.manage("test", "shop.test_guards")
