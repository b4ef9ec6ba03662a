"""Django's own task API, on the immediate backend and with django-tasks-db's worker."""

import shutil
import textwrap
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from tests.integrations.django.projects import Project
from tests.integrations.django.task_projects import (
    BATCH,
    PACKAGE,
    WORKER,
    with_a_queue,
    with_tasks,
)
from tests.support.servers import Redis, eventually, free_port

pytestmark = pytest.mark.skipif(not find_spec("django_tasks_db"), reason="needs django-tasks-db")

_IMPORTS = f"""
import subprocess, sys
from pathlib import Path
from operating import *
from shop.jobs import *
from {PACKAGE} import signals
def work(): return subprocess.run([sys.executable, *{BATCH}]).returncode
"""


def run(project, code):
    return project.python(_IMPORTS + textwrap.dedent(code))


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    project = with_a_queue(Project(tmp_path_factory.mktemp("tasks") / "project").without_celery())
    project.manage("migrate")
    return project.folder


@pytest.fixture
def queued(project, migrated):
    """With a queue in SQLite, and no Celery."""
    for file in migrated.glob("*.sqlite3*"):
        shutil.copy(file, project.folder)
    return with_a_queue(project.without_celery())


_IMMEDIATE = """
from unittest import mock
from django.test import SimpleTestCase, TestCase, override_settings
from result_backends import current_task

def scrub(name, value):
    return ["***"] if name == "extra.args" else value

class Immediate(TestCase):
    def tearDown(self):
        for name in "calls", "mended":
            Path(name).unlink(missing_ok=True)
        self.assertRaises(RuntimeError, current_task)

    def test_a_success_is_recorded_with_no_query_or_callback_of_djangos(self):
        with self.assertNumQueries(0), self.captureOnCommitCallbacks() as callbacks:
            meta = meta_of(add.enqueue(1, 2))
        assert (meta.status, meta.result, meta.name) == ("SUCCESS", 3, "shop.jobs.add")
        assert (meta.queue, meta.attempt, callbacks) == ("default", 1, [])
        assert meta.worker and "args" not in meta.extra
        self.assertContains(admin().get(LIST), "shop.jobs.add")

    async def test_a_coroutine_has_a_current_task(self):
        result = await awaited.aenqueue()
        assert result.return_value == meta_of(result).result == result.id

    def test_a_task_is_current_again_after_one_that_it_has_enqueued(self):
        inner_id, outer_id = (result := outer.enqueue()).return_value
        assert inner_id != outer_id == result.id
        assert get_backend().count_by_state() == {"SUCCESS": 2}

    def test_a_failure_has_its_error_and_the_arguments_as_they_were_sent(self):
        meta = meta_of(order.enqueue(["tea", "jam"]))
        assert (meta.status, repr(meta.result)) == ("FAILURE", "LookupError('tea')")
        assert "raise LookupError(first)" in meta.traceback
        assert meta.extra["args"] == [["tea", "jam"]]

    def test_an_interrupt_fails_the_task_and_reaches_the_caller(self):
        self.assertRaises(KeyboardInterrupt, interrupted.enqueue)
        (meta,) = get_backend().list_tasks().items
        assert (meta.status, meta.error_type) == ("FAILURE", "KeyboardInterrupt")

    def test_a_rerun_goes_on_in_the_same_record_and_repeats_no_step(self):
        task_id = order.enqueue(["tea"]).id
        assert "Retried 1 task" in act("retry", task_id)
        assert get_backend().get_task_meta(task_id).attempt == 2
        Path("mended").touch()
        assert "Retried 1 task" in act("retry", task_id)
        assert get_backend().get_task_meta(task_id).result == ["pay", "tea", task_id, 3]
        assert (calls(), get_backend().count_tasks()) == (["pay"], 1)
        assert "FAILURE" in get_backend().settings.final_states

    def test_a_credential_is_not_stored(self):
        meta = meta_of(log_in.enqueue("ada", "hunter2"))
        assert meta.status == "FAILURE" and "hunter2" not in repr(meta.extra)
        assert "may be a credential" in act("retry", meta.task_id)

    @override_settings(RESULT_BACKEND_OPTIONS={"redact": scrub})
    def test_redacted_arguments_are_not_sent_again(self):
        assert "are redacted" in act("retry", order.enqueue(["tea"]).id)

    def test_only_a_task_is_enqueued_whatever_a_record_names(self):
        extra = meta_of(order.enqueue(["tea"])).extra
        get_backend().mark_as_failure("t", KeyError(), name="shop.jobs.note", extra=extra)
        assert "has no task" in act("retry", "t")

    def test_a_failure_that_is_reported_without_its_exception_keeps_its_type(self):
        with mock.patch("sys.exception", return_value=None):
            meta = meta_of(order.enqueue(["tea"]))
        assert meta.error_type == "LookupError" and "raise LookupError" in str(meta.result)

    @override_settings(RESULT_BACKEND_URL="nowhere://")
    def test_a_misconfigured_store_breaks_no_task(self):
        with self.assertLogs("result_backends", "ERROR"):
            Path("mended").touch()
            assert order.enqueue(["tea"]).return_value[:2] == ["pay", "tea"]

class WithoutADatabase(SimpleTestCase):
    def test_a_task_sees_its_own_progress(self):
        result = itself.enqueue()
        assert result.return_value == [result.id, "STARTED", "half"]
"""


def test_the_immediate_backend_in_a_projects_own_tests(project):
    with_tasks(project.without_celery()).add("shop/tests.py", _IMPORTS + _IMMEDIATE)
    assert "Ran 12 tests" in project.manage("test")


def test_an_immediate_task_outlives_the_transaction_that_it_ran_in(queued):
    seen = run(
        queued.add("shop/settings.py", "del TASKS"),
        """
        from django.db import transaction
        unused = not [name for name in sys.modules if name.endswith("task_api.recording")]
        with transaction.atomic():
            User.objects.create()
            result = itself.enqueue()
            transaction.set_rollback(True)
        show(unused, result.return_value[1], meta_of(result).status)
        """,
    )
    assert seen == [True, "STARTED", "SUCCESS"]


def test_a_queued_task_is_pending_until_a_worker_runs_it_unless_it_is_cancelled(queued):
    run(
        queued,
        """
        from datetime import timedelta
        from asgiref.sync import async_to_sync
        from django.db import transaction
        from django.utils import timezone

        with transaction.atomic():
            rolled_back = add.enqueue(0, 0)
            transaction.set_rollback(True)
        with transaction.atomic():
            own = itself.using(queue_name="mail").enqueue()
        due = timezone.now() + timedelta(days=30)
        later, cancelled = add.using(run_after=due).enqueue(1, 1), add.enqueue(2, 2)
        coroutine = async_to_sync(awaited.aenqueue)()
        get_backend().close()  # which waits for what is stored in the background

        assert get_backend().count_by_state() == {"PENDING": 4} and not meta_of(rolled_back).exists
        assert (meta_of(own).name, meta_of(own).queue) == ("shop.jobs.itself", "mail")
        assert meta_of(later).extra["eta"] == due.isoformat()
        assert "Cancelled 2 tasks" in act("cancel", cancelled.id, later.id)
        assert meta_of(later).expires_at > due

        work()
        assert meta_of(own).result == [own.id, "STARTED", "half"]
        assert meta_of(coroutine).result == coroutine.id
        cancelled.refresh()
        assert (meta_of(cancelled).status, cancelled.status, calls()) == ("REVOKED", "FAILED", [])
        """,
    )


def test_a_rerun_keeps_its_record_though_a_worker_has_it_before_its_id_is_known(queued):
    queued.add("shop/settings.py", "DATABASES['default']['ATOMIC_REQUESTS'] = True")
    with queued.running(*WORKER, "--queue-name", "mail"):
        run(
            queued,
            """
            import time
            from django.db.models.signals import post_save
            from django_tasks_db.models import DBTaskResult

            ordered = order.using(queue_name="mail", priority=7).enqueue(["tea"])
            secret = log_in.using(queue_name="mail").enqueue("ada", "hunter2")
            assert "raise LookupError" in get_backend().wait(ordered.id, 60).traceback
            assert "hunter2" not in repr(get_backend().wait(secret.id, 60).extra)

            def until_a_worker_has_it(instance, **_):
                while DBTaskResult.objects.get(id=instance.id).status == "READY":
                    time.sleep(0.01)
                time.sleep(0.2)  # in which a worker that did not wait would start it

            post_save.connect(until_a_worker_has_it, sender=DBTaskResult)
            Path("mended").touch()
            assert "Retried 2 tasks" in act("retry", ordered.id, secret.id)
            assert get_backend().wait(ordered.id, 60).result == ["pay", "tea", ordered.id, 2]
            assert get_backend().wait(secret.id, 60).result == 7
            assert (calls(), get_backend().count_tasks()) == (["pay"], 2)
            assert DBTaskResult.objects.filter(priority=7, queue_name="mail").count() == 2
            """,
        )


def test_a_killed_workers_task_is_run_again_once_and_repeats_no_step(queued):
    short = "from result_backends.integrations import _runs; _runs.USUAL_LEASE = 0.3"
    run(
        queued.add("shop/jobs.py", short),
        """
        from unittest import mock
        from django.core.management import call_command
        from result_backends._actions import reruns

        result = order.enqueue(["tea"], then="die")
        assert work() == -9 and meta_of(result).status == "STARTED" and meta_of(result).worker
        while meta_of(result).status == "STARTED":  # until its lease has lapsed
            get_backend().fail_stuck(0)

        Path("mended").touch()
        # The first operator is stopped as soon as it has enqueued the task.
        with mock.patch.object(reruns, "requeue", side_effect=SystemExit(0)):
            with mock.patch.object(reruns, "_PATIENCE", 0.1):
                call_command("result_backends", "retry", result.id)
        call_command("result_backends", "retry", result.id)
        assert meta_of(result).status == "PENDING"
        work()
        assert meta_of(result).result == ["pay", "tea", result.id, 2]
        assert (calls(), get_backend().count_tasks()) == (["pay"], 1)
        from django_tasks_db.models import DBTaskResult
        assert "TaskRevoked" in DBTaskResult.objects.failed().get().exception_class_path
        """,
    )


def test_a_task_that_another_receiver_keeps_from_starting_has_failed(queued):
    queued.add(
        "shop/__init__.py",
        f"""
        from {PACKAGE}.signals import task_started
        task_started.connect(lambda **_: 1 / 0, weak=False)
        """,
    )
    seen = run(queued, "result = add.enqueue(1, 2); work(); show(meta_of(result).error_type)")
    assert seen == "ZeroDivisionError"


@pytest.mark.slow
@pytest.mark.parametrize("has_a_spool", [True, False])
def test_an_outage_holds_up_no_immediate_task(project, own_server, has_a_spool):
    server = own_server(Redis())
    with_tasks(project.without_celery()).set(RESULT_BACKEND_URL=server.url())
    if not has_a_spool:
        project.set(RESULT_BACKEND_OPTIONS={"spool": False})
    server.kill()
    task_id, value, seconds = run(
        project,
        """
        import time
        began, result = time.monotonic(), add.enqueue(1, 2)
        show(result.id, result.return_value, time.monotonic() - began)
        """,
    )
    assert value == 3
    assert seconds < 20
    if has_a_spool:
        server.start()
        assert (
            run(project, f"add.enqueue(0, 0); show(get_backend().wait({task_id!r}, 60).result)")
            == 3
        )


@pytest.mark.slow
def test_an_outage_stops_neither_a_sender_nor_a_worker(queued, own_server):
    server = own_server(Redis())
    queued.set(RESULT_BACKEND_URL=server.url(), RESULT_BACKEND_OPTIONS={"call_timeout": 1})
    server.kill()
    task_id = run(queued, "result = add.enqueue(1, 2); work(); show(result.id)")
    server.start()
    assert run(queued, f"add.enqueue(0, 0); show(get_backend().wait({task_id!r}, 60).result)") == 3


@pytest.mark.slow
def test_a_rerun_that_starts_in_an_outage_repeats_no_step(queued, own_server):
    server = own_server(Redis())
    queued.set(RESULT_BACKEND_URL=server.url())
    code = "result = order.enqueue(['tea']); work(); act('retry', result.id); show(result.id)"
    task_id = run(queued, code)
    (queued.folder / "mended").touch()
    with ExitStack() as stack:
        with server.paused():
            log = stack.enter_context(queued.running(*WORKER))
            eventually(lambda: "without STARTED" in log.read_text())
        seen = run(queued, f"show(get_backend().wait({task_id!r}, 60).status, calls())")
    assert seen == ["SUCCESS", ["pay"]]


@pytest.mark.slow
def test_a_rerun_that_ends_in_an_outage_reaches_its_own_record(queued, own_server):
    server = own_server(Redis())
    queued.set(RESULT_BACKEND_URL=server.url(), RESULT_BACKEND_OPTIONS={"call_timeout": 1})
    code = "result = add.enqueue(1, 'x'); work(); act('retry', result.id); show(result.id)"
    task_id = run(queued, code)
    with ExitStack() as stack:
        with server.paused():
            log = stack.enter_context(queued.running(*WORKER))
            eventually(lambda: "TypeError" in log.read_text() and "spool" in log.read_text())
        code = f"meta = get_backend().wait({task_id!r}, 60); show(meta.error_type, meta.attempt)"
        assert run(queued, code) == ["TypeError", 2]


@pytest.mark.slow
def test_the_dashboard_runs_a_task_again(queued):
    pytest.importorskip("uvicorn")
    import httpx

    from tests.web.dashboards import hidden_fields, post

    task_id = run(queued, "result = order.enqueue(['tea']); work(); show(result.id)")
    (queued.folder / "mended").touch()
    port, token = free_port(), "a-token-for-this-test"
    web = "manage.py", "result_backends", "web", "--port", port, "--token", token
    with queued.running(*web), httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
        eventually(lambda: client.get("/", params={"token": token}).status_code < 400)
        form = hidden_fields(post(client, "/confirm", action="retry", id=task_id))
        assert "Retried 1 task" in post(client, "/act", **form).text
    seen = run(queued, f"work(); show(get_backend().get_task_meta({task_id!r}).result)")
    assert seen == ["pay", "tea", task_id, 2]


@pytest.mark.slow
def test_each_kind_of_task_is_sent_through_its_own_system(on, shared_server):
    project = with_a_queue(on("postgresql").use_broker(shared_server("redis")))
    project.manage("migrate")
    with project.worker(), project.running(*WORKER):
        task_id = run(
            project,
            """
            from django.core.management import call_command
            from shop.tasks import greet

            task_ids = greet.delay("ada").id, order.enqueue(["tea"]).id
            def outcomes():
                return [(meta.status, meta.attempt) for each in task_ids
                        for meta in [get_backend().wait(each, 60)]]
            assert outcomes() == [("FAILURE", 1)] * 2
            assert "Retried 2 tasks" in act("retry", *task_ids)
            assert outcomes() == [("FAILURE", 2)] * 2
            User.objects.create(username="ada")
            Path("mended").touch()
            call_command("result_backends", "retry", *task_ids)
            assert outcomes() == [("SUCCESS", 3)] * 2
            Path("mended").unlink()
            show(get_backend().wait(order.enqueue(["jam"]).id, 60).task_id)
            """,
        )
    project.environment["BROKER_URL"] = f"redis://127.0.0.1:{free_port()}"
    assert "Retried 1 task" in project.manage("result_backends", "retry", task_id)


def test_no_stored_value_outlives_the_rollback_of_its_rows(queued):
    seen = run(
        queued,
        """
        from contextlib import suppress
        from django.contrib.auth.models import Group
        from django.db import transaction
        from result_backends import WaitTimeout, current_task

        backend, calls = get_backend(), []

        def create(name):
            return Group.objects.create(name=name).name

        for fails in True, False, False:
            with backend.claim("t") as task, suppress(KeyError), transaction.atomic():
                task.step("call", calls.append, "called")
                task.step("row", create, "by a step")
                if fails:
                    raise KeyError

        @backend.once(key=str, name="create", lease=0.3)
        def create_once(name):
            with transaction.atomic():
                return create(name)

        errors = []
        with backend.claim("create:held"):
            for name in "by once", "held":
                try:
                    with transaction.atomic():
                        create_once(name)
                except (RuntimeError, WaitTimeout) as error:
                    errors.append(str(error)[:39])
        create_once("by once")
        show(calls, sorted(Group.objects.values_list("name", flat=True)), errors)
        """,
    )
    assert seen[:2] == [["called"], ["by a step", "by once"]]
    assert seen[2] == [
        "create writes to the database 'default'",
        "'create:held' not ready after 0.3 s",
    ]
