"""manage.py: the checks, the command line, and leaving django-celery-results."""

import json

import pytest

from tests.support.servers import PASSWORD


def test_the_checks_name_each_mistake(project):
    cases = {
        "rb+django://default": "",
        "rb+django://": "",
        "django://default": "E001.*needs rb",
        "rb+django-db": "E001",
        "rb+django://defualt": "E003.*Did you mean 'default'",
        "rb+django://default/shop": "E003.*only an alias",
        "rb+django://dummy": "E003.*django.db.backends.dummy",
        "rb+django://default?expires=soon": "E003.*bad value for expires",
        f"rb+redis://:{PASSWORD}#@localhost": "E003.*percent-encode",
        "django-db": "W001",
    }
    project.add("shop/settings.py", "DATABASES['dummy'] = {}").python(f"""
        import re
        from django.core import checks
        from django.test import override_settings
        from shop import app

        def check(wanted, **settings):
            with override_settings(**settings):
                found = checks.run_checks(tags=["result_backends"])
            print(text := "".join(map(str, found)))
            assert len(found) == bool(wanted) and re.search(wanted, text, re.DOTALL), settings

        for url, wanted in {cases!r}.items():
            check(wanted, CELERY_RESULT_BACKEND=url)
        for options, wanted in [
            ({{"expirs": 5}}, "E003.*expires"),
            ({{"colour": "red"}}, "W003.*colour"),
            ({{"migrate_from": "django-db"}}, "E003.*INSTALLED_APPS"),
        ]:
            check(wanted, CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS=options)
        check("W002.*TRANSPORT_OPTIONS", RESULT_BACKEND_URL="memory://")
        check("W002.*TRANSPORT_OPTIONS", CELERY_RESULT_BACKEND_OPTIONS={{}})
        check("W002.*Put 'expires'", CELERY_RESULT_BACKEND=None, RESULT_BACKEND_EXPIRES=5)
        check("E003.*a dict", CELERY_RESULT_BACKEND=None, RESULT_BACKEND_OPTIONS="a")
        app.backend_cls = "rpc://"
        assert "E002" in str(checks.run_checks(tags=["result_backends"]))
    """)


def test_the_command_line_runs_on_the_projects_store(project):
    project.set(CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS={"global_keyprefix": "shop"})
    project.python("get_backend().mark_as_failure('t', KeyError('k'), name='greet')")
    listed = project.manage("result_backends", "list", "--json", "--settings=shop.settings")
    assert json.loads(listed)["items"][0]["task_id"] == "t"
    assert "retry" in project.manage("result_backends", "--help")
    assert "Error: " in project.manage("result_backends", "get", "other", code=3)
    assert "were not stored" in project.manage("result_backends", "retry", "t", code=4)
    seen = project.python("""
        import io
        from django.core.management import CommandError, call_command
        call_command("result_backends", "forget", "t", stdout=(out := io.StringIO()))
        try:
            call_command("result_backends", "get", "t")
        except CommandError as exc:
            show(out.getvalue(), exc.returncode)
    """)
    assert seen == ["Forgot t (FAILURE).\n", 3]


def test_a_bad_url_is_one_line(project):
    project.without_celery().set(RESULT_BACKEND_URL="django://nowhere")
    output = project.manage("result_backends", "health", code=2)
    assert output == "Error: DATABASES has no alias 'nowhere'. It has default.\n"


_OLD_WRITES = """
    from types import SimpleNamespace
    from celery.app.task import Context
    from celery.result import GroupResult
    from django_celery_results.backends import DatabaseBackend
    from django_celery_results.models import TaskResult
    from shop import app

    old = DatabaseBackend(app)
    about = {"task": "shop.tasks.greet", "hostname": "w1", "periodic_task_name": "Daily"}
    request = Context(argsrepr="('ada',)", kwargsrepr="{}", **about)
    old.store_result("done", None, "STARTED", request=request)
    old.mark_as_done("done", {"n": [1, 2]}, request=request)
    old.mark_as_failure("failed", KeyError("k"), "Traceback: here", request=request)
    old.save_group("g", GroupResult("g", [app.AsyncResult("done")]))
    DatabaseBackend(app, serializer="msgpack").mark_as_done("packed", b"\\xff", request=request)
    TaskResult.objects.filter(task_id="failed").update(task_args="('plain',)")
"""


def with_old_results(project):
    pytest.importorskip("django_celery_results")
    project.add("shop/settings.py", "INSTALLED_APPS.append('django_celery_results')")
    project.manage("migrate")
    project.python(_OLD_WRITES)
    return project


def test_import_reads_django_celery_results(anywhere):
    anywhere.set(CELERY_RESULT_EXTENDED=True)
    with_old_results(anywhere.set(USE_TZ=False, TIME_ZONE="Asia/Tokyo"))
    assert "Imported 3 tasks and 1 saved group." in anywhere.manage(
        "result_backends", "import", "django-db"
    )
    seen = anywhere.python("""
        import time
        from shop import app
        done, failed, packed = get_backend().get_many(["done", "failed", "packed"]).values()
        assert 0 < time.time() - done.date_done.timestamp() < 3000
        assert done.created_at < done.date_done and done.started_at and packed.result == b"\\xff"
        assert [each.id for each in app.GroupResult.restore("g")] == ["done"]
        assert get_backend().count_tasks(worker="w1", error_type="KeyError") == 1
        assert get_backend().get_task_meta("done").tags == ["periodic:Daily"]
        show(done.name, done.result, done.extra, repr(failed.result), failed.traceback,
             failed.extra["args"])
    """)
    about = {"worker": "w1", "periodic_task_name": "Daily", "children": []}
    assert seen == [
        *("shop.tasks.greet", {"n": [1, 2]}, {"args": "('ada',)", "kwargs": "{}", **about}),
        *("KeyError('k')", "Traceback: here", "('plain',)"),
    ]


def test_import_needs_no_django_and_no_pickle_unless_asked(project):
    with_old_results(project).python("""
        from django_celery_results.backends import DatabaseBackend
        from shop import app
        DatabaseBackend(app, serializer="pickle").mark_as_done("pickled", {1})
    """)
    command = "-m", "result_backends", "import", "sqlite:///db.sqlite3", "sqlite:///new.db"
    assert "pickled: PermissionError" in project.run(*command, code=1)
    assert "Imported 1 task; 3 already there." in project.run(*command, "--unpickle")
    assert "manage.py" in project.run(*command[:3], "django-db", command[-1], code=2)


def test_migrate_from_covers_the_switch(project):
    with_old_results(project)
    project.set(CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS={"migrate_from": "django-db"})
    seen = project.python("""
        from django.core.management import call_command
        from django_celery_results.models import TaskResult
        from shop import app
        app.backend.mark_as_done("new", 5)
        old, mirrored = app.AsyncResult("done").get(20), TaskResult.objects.get(task_id="new")
        app.backend.mark_as_failure("ours", KeyError())
        before = get_backend().get_task_meta("ours")
        call_command("result_backends", "import", "django-db")
        show(old, mirrored.result, get_backend().get_task_meta("ours") == before)
    """)
    assert seen == [{"n": [1, 2]}, "5", True]


def test_rows_of_django_celery_results_that_no_worker_will_update_get_a_warning(project):
    project.add("shop/settings.py", "INSTALLED_APPS += ['django_celery_results']")
    project.manage("migrate")
    assert "W006" not in project.manage("check")
    create = (
        "from django_celery_results.models import TaskResult as T; T.objects.create(task_id='t')"
    )
    assert "will stay PENDING" in project.manage("shell", "-c", create)
    assert "W006" in project.manage("check")


def test_the_three_programs_have_the_same_commands_flags_and_answers(project):
    project.python("""
        get_backend().mark_as_failure("failed", KeyError("k"), name="greet")
        get_backend().store_result("custom", None, "UPLOADING")
    """)
    programs = [
        ["manage.py", "result_backends"],
        ["-m", "celery", "-A", "shop", "result-backend"],
        ["-m", "result_backends", "-A", "shop"],
    ]
    for arguments, code in [
        (["list", "--json"], 0),
        (["sweep", "--older-than", "0s"], 0),
        (["retry", "failed"], 4),
        (["cancel", "unknown"], 3),
        (["forget", "--all", "--dry-run"], 0),
    ]:
        assert len({project.run(*each, *arguments, code=code) for each in programs}) == 1, arguments
    for arguments in ["--help"], ["retry", "--help"]:
        helps = [project.run(*each, *arguments) for each in programs]
        assert len({text.partition("Options:")[2] for text in helps}) == 1, helps
    assert "Passed over 1 task" in project.run(*programs[1], "sweep", "--older-than", "0s")
