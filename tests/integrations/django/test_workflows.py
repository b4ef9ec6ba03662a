"""Workflows and periodic tasks in a Django project, with a real worker."""

import json

import pytest
from playwright.sync_api import expect

from tests.integrations.django.projects import Project
from tests.integrations.django.test_admin import admin_page, confirm, press
from tests.support.browser import out_of_view
from tests.support.servers import eventually

ADD_USER = """
from django.contrib.auth.models import User
User.objects.create(username="ada")
"""


def test_a_pipeline_is_seen_and_resumed_in_the_admin(project, shared_server):
    project.use_broker(shared_server("redis")).set(LANGUAGE_CODE="en-gb")
    with admin_page(project) as page, project.worker():
        last = project.python("""
            from celery import chord
            from shop.tasks import count_customers, greet
            members = [greet.s("root") for _ in range(15)] + [greet.s("ada")]
            show(chord(members, count_customers.si()).delay().id)
        """)
        page.set_viewport_size({"width": 375, "height": 700})
        page.goto(f"{page.url}detail/?id={last}")
        page.get_by_role("link", name="Show its workflow").click()
        expect(page.locator("#error")).to_contain_text("DoesNotExist", timeout=60_000)
        expect(page.locator(".rb-steps small").last).to_have_text("never ran")
        expect(page.get_by_role("link", name="12 more of shop.tasks.greet")).to_be_visible()
        assert out_of_view(page, ".rb-steps li > :not(svg), #rb-live button") == []
        project.python(ADD_USER)
        press(page, "Resume")
        confirm(page, "Retry 1 task?", "Retried 1 task.")
        page.locator("#list").focus()
        expect(page.locator("#status")).to_have_text("SUCCESS")
        expect(page.locator("#list")).to_be_focused()
        page.route("**/workflow/*", lambda route: route.abort())
        expect(page.locator("#rb-stale")).to_be_visible()


@pytest.mark.slow
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb"])
def test_a_task_that_beat_has_sent_is_run_again(tmp_path, shared_server, store, url_of):
    pytest.importorskip("django_celery_beat")
    project = Project(tmp_path / "project", as_it_is=True).use_broker(shared_server("redis"))
    project.set(CELERY_RESULT_BACKEND=f"rb+{url_of(store)}").manage("migrate")
    project.python("""
        from datetime import timedelta
        from django.utils import timezone
        from django_celery_beat.models import IntervalSchedule, PeriodicTask
        PeriodicTask.objects.create(
            name="Greet", task="shop.tasks.greet", args='["ada"]', headers='{"team": "sales"}',
            interval=IntervalSchedule.objects.create(every=1, period="days"),
            last_run_at=timezone.now() - timedelta(days=2),
        )
    """)

    def listed(state):
        text = project.manage("result_backends", "list", "--json", "--state", state, *of_it)
        return json.loads(text.splitlines()[-1])["items"]

    of_it = "--tag", "periodic:Greet"
    with project.worker(), project.running("-m", "celery", "-A", "shop", "beat"):
        (failure,) = eventually(lambda: listed("failure"))
        assert failure["extra"]["rerun"]["headers"]["team"] == "sales"
        project.python(ADD_USER)
        project.manage("result_backends", "retry", "--yes", *of_it)
        (done,) = eventually(lambda: listed("success"))
    assert (done["task_id"], done["result"]) == (failure["task_id"], "Hello, ada")
    assert (done["attempt"], done["extra"]["periodic_task_name"]) == (2, "Greet")
