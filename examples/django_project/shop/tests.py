from django.contrib.auth.models import User
from django.test import TestCase

from result_backends.integrations.django import get_backend
from shop.tasks import import_customers


class TaskTests(TestCase):
    def test_an_import_reports_its_progress(self) -> None:
        import_customers.apply([["ada", "bo"]], task_id="t1")
        assert get_backend().get_task_meta("t1").result == {"done": 2, "total": 2}

    def test_the_status_page(self) -> None:
        get_backend().mark_as_done("t1", 42)  # each test starts with an empty store
        self.client.force_login(User.objects.create(username="staff", is_staff=True))
        assert self.client.get("/tasks/t1/").json() == {"state": "SUCCESS", "result": "42"}
