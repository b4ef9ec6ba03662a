"""Real django-tenants and tenant-schemas-celery, on PostgreSQL."""

import json

import pytest

from tests.integrations.django import tenant_projects
from tests.integrations.django.projects import new_database
from tests.integrations.django.task_projects import WORKER, with_a_queue
from tests.integrations.django.tenant_projects import OURS, copy_of, with_tenants
from tests.support.servers import Redis, eventually

pytest.importorskip("django_tenants")
pytest.importorskip("tenant_schemas_celery")
pytest.importorskip("django_celery_results")


@pytest.fixture(scope="module")
def template(shared_server, tmp_path_factory):
    database = new_database(shared_server("postgresql"))
    tenant_projects.set_up(with_tenants(tmp_path_factory.mktemp("template") / "project", database))
    return database


@pytest.fixture
def project(template, shared_server, tmp_path):
    return with_tenants(tmp_path / "project", copy_of(shared_server("postgresql"), template))


@pytest.fixture(params=["django", "redis"])
def on_each_store(request, project, url_of):
    if request.param == "redis":
        project.set(CELERY_RESULT_BACKEND=f"rb+{url_of('redis')}")
    return project


def test_a_tenants_admin_shows_and_acts_on_its_own_tasks_alone(on_each_store):
    on_each_store.python("""
        import re
        from tools import *
        from shop import app

        names = "public", "acme", "globex"
        for name in names:
            with schema_context(name):
                get_backend().mark_as_started(f"id-of-{name}", f"secret-of-{name}", name="job")
                app.backend.mark_as_done("same", f"secret-of-{name}")
        revoked = []
        app.control.revoke = revoked.extend
        base = "/admin/result_backends/task/"

        def confirm(admin, **form):
            page = admin.post(f"{base}confirm/", form)
            fields = re.findall(r'type="hidden" name="(\\w+)" value="([^"]*)"', page.text)
            admin.post(f"{base}act/", {**form, **dict(fields)})
            return page

        for name in names:
            admin = admin_of(name)
            pages = ["", "?counts=1", "?q=job", "detail/?id=same", "download/?id=same"]
            for text in (admin.get(base + page).text for page in pages):
                assert set(re.findall(r"(?:secret|id)-of-(\\w+)", text)) == {name}, text
            assert re.search(r"All\\D{1,40}2\\b", admin.get(f"{base}?counts=1").text)
            for other in set(names) - {name}:
                for page in "detail", "download":
                    assert admin.get(f"{base}{page}/?id=id-of-{other}").status_code == 404
                assert admin.get(f"{base}?q=id-of-{other}").status_code == 200  # no redirect
                for action in "cancel", "retry", "forget":
                    asked = confirm(admin, action=action, id=f"id-of-{other}")
                    assert "secret-of" not in asked.text
        assert revoked == []
        confirm(admin_of("acme"), action="forget", id="same")
        assert states("acme") == {"id-of-acme": "STARTED"}
        for name in "public", "globex":
            assert states(name) == {f"id-of-{name}": "STARTED", "same": "SUCCESS"}
    """)


@pytest.mark.slow
def test_each_tenant_has_its_tables_and_all_share_one_pool(project):
    seen = project.python("""
        from tools import *
        migrated = schemas_with("rb_tasks")
        names = [f"t-{number}" for number in range(25)]
        with connection.cursor() as cursor:
            for name in names:
                cursor.execute(f'CREATE SCHEMA "{name}"')
                get_backend(name).mark_as_done("t", name, tags=["a"])
            for name in names:
                (only,) = get_backend(name).list_tasks(tag="a").items
                assert only.result == name
            cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_catalog")
            (connected,) = cursor.fetchone()
        show(migrated, len(schemas_with("rb_tasks")), states("public"), connected < 8)
    """)
    assert seen == [["acme", "globex", "public"], 28, {}, True]


@pytest.mark.slow
def test_few_tenants_keep_connections_to_redis_and_a_dropped_one_leaves_nothing(
    project, own_server
):
    redis = own_server(Redis())
    seen = project.set(CELERY_RESULT_BACKEND=f"rb+{redis.url()}").python("""
        from tools import *
        from concurrent.futures import ThreadPoolExecutor
        from shop import app
        names = ["acme", "globex", "a:b", "a%3Ab", "a:b ", *map(str, range(50))]

        def run(name):
            for number in range(5):
                get_backend(name).mark_as_started(f"t{number}")
                get_backend(name).forget(f"t{number}")
            get_backend(name).mark_as_done("t", name)
            return get_backend(name).wait("t", 60).result

        with ThreadPoolExecutor(24) as pool:  # so that some lose their connections while at work
            assert list(pool.map(run, names)) == names
        assert [get_backend(name).get_task_meta("t").result for name in names] == names
        clients = len(app.backend.client.client_list())
        Customer.objects.get(schema_name="acme").delete(force_drop=True)
        Tenant.objects.get(schema_name="globex").delete()  # which keeps its schema
        show(clients < len(names), states("acme"), states("globex"))
    """)
    assert seen == [True, {}, {"t": "SUCCESS"}]
    assert all(key.startswith(b"rb:") for key in redis.client().scan_iter())


def test_a_backend_that_is_kept_follows_the_tenant_or_refuses(project):
    project.set(CELERY_RESULT_CACHE_MAX=10).python("""
        import asyncio, pickle, pytest
        from concurrent.futures import ThreadPoolExecutor
        from asgiref.sync import async_to_sync
        from result_backends import AsyncBackend, Backend, ConfigurationError, Tracker
        from result_backends.integrations.celery import get_async
        from shop import app
        from tools import *

        with schema_context("globex"):  # as when the first request imports the views
            kept = get_backend(), get_backend().using(call_timeout=9), app.backend.store
            kept += (Backend.from_url("django://default"),)
            tracker = Tracker(kept[0])
            kept[0].mark_as_done("t", "globex")
            assert app.AsyncResult("t").result == "globex"
        with schema_context("acme"), ThreadPoolExecutor(1) as pool:
            assert [backend.get_task_meta("t").exists for backend in kept] == [False] * 4
            assert app.AsyncResult("t").state == "PENDING"
            tracker.submit(pool, "t", lambda: "acme").result()
            assert [backend.wait("t", 20).result for backend in kept] == ["acme"] * 4
            assert async_to_sync(get_async)(app.AsyncResult("t"), 20) == "acme"
            sent = pickle.dumps(get_backend())
            with pytest.raises(ConfigurationError, match="request.tenant"):
                AsyncBackend(get_backend())
            with pytest.raises(ConfigurationError, match="a tier"):
                Backend.from_url("memory://;django://default")
        assert pickle.loads(sent).get_task_meta("t").result == "acme"

        async def view(tenant):
            with pytest.raises(ConfigurationError, match="event loop"):
                get_backend().get_task_meta("t")
            return (await AsyncBackend(get_backend(tenant)).wait("t", 20)).result

        assert asyncio.run(view(Tenant.objects.get(schema_name="globex"))) == "globex"
        assert states("public") == {}
    """)


def test_what_was_stored_with_no_tenant_is_the_public_sites(project, shared_server, opened):
    """As all tasks were before tenants had stores."""
    url = shared_server("postgresql").url().rpartition("/")[0]
    opened(f"{url}/{project.database['NAME']}").mark_as_done("old", 1)
    seen = project.python("""
        from tools import *
        page = "/admin/result_backends/task/detail/?id=old"
        show(*(admin_of(name).get(page).status_code for name in ("public", "acme")))
    """)
    assert seen == [200, 404]


@pytest.mark.slow
def test_tiers_keep_tenants_apart_and_a_plain_app_has_none(project, url_of):
    plain = (project.folder / "shop/celery.py").read_text()
    plain = plain.replace("tenant_schemas_celery.app import", "celery import Celery as")
    (project.folder / "shop/celery.py").write_text(plain)
    seen = project.set(CELERY_RESULT_BACKEND=f"rb+{url_of('redis')};django://default").python("""
        from shop import app
        from tools import *
        with schema_context("acme"):
            get_backend().mark_as_done("own", 1)
            app.backend.mark_as_done("sent", 2)
            read = get_backend().get_task_meta("own").result, app.AsyncResult("sent").get(20)
        others = [get_backend(name).get_task_meta("own").exists for name in ("public", "globex")]
        show(read, others, states("acme"), states("public"))
    """)
    assert seen == [[1, 2], [False, False], {"own": "SUCCESS"}, {"sent": "SUCCESS"}]
    seen = project.python("""
        import re
        from shop import app
        from tools import *
        base = "/admin/result_backends/task/"
        for name in "acme", "public":
            get_backend(name).mark_as_started(f"of-{name}")
            admin, form = admin_of(name), {"action": "cancel", "id": f"of-{name}"}
            page = admin.post(f"{base}confirm/", form).text
            fields = re.findall(r'type="hidden" name="(\\w+)" value="([^"]*)"', page)
            admin.post(f"{base}act/", {**form, **dict(fields)})
        show(states("public")["of-public"], states("acme")["of-acme"])
    """)
    assert seen == ["REVOKED", "REVOKED"]
    project.python("[get_backend(name).mark_as_started('same') for name in ('acme', 'public')]")
    project.manage("tenant_command", "result_backends", "cancel", "same", "--schema=acme")
    seen = project.python("from tools import *; show(states('acme'), states('public'))")
    assert [states["same"] for states in seen] == ["REVOKED", "STARTED"]


def test_a_shared_store_is_shown_to_no_tenant(project):
    seen = project.add("shop/settings.py", f"TENANT_APPS.remove({OURS!r})").python("""
        from tools import *
        with schema_context("acme"):
            get_backend().mark_as_done("id-of-acme", 1)
        pages = [admin_of(name).get("/admin/result_backends/task/") for name in ("acme", "public")]
        show(*([page.status_code, "id-of-acme" in page.text] for page in pages))
    """)
    assert seen == [[403, False], [200, True]]


_OLD_ROWS = """
    from tools import *
    from django_celery_results.models import TaskResult
    for name in "public", "acme", "globex":
        with schema_context(name):
            for task_id in "same", name:
                TaskResult.objects.create(task_id=task_id, status="SUCCESS", result=f'"{name}"')
"""


def test_import_gives_each_tenant_its_own_rows(on_each_store):
    seen = on_each_store.python(f"""{_OLD_ROWS}
    from django.core.management import call_command
    call_command("result_backends", "import", "django-db")
    pages = [get_backend(name).list_tasks() for name in ("public", "acme", "globex")]
    show(*(sorted((meta.task_id, meta.result) for meta in page.items) for page in pages))
    """)
    assert seen == [[[name, name], ["same", name]] for name in ("public", "acme", "globex")]


@pytest.mark.slow
def test_the_command_takes_a_tenant_and_never_merges_tenants(project):
    project.python(_OLD_ROWS)
    merging = project.manage("result_backends", "import", "django-db", "sqlite:///a.db", code=2)
    assert "TENANT_APPS" in merging
    project.manage("tenant_command", "result_backends", "import", "django-db", "--schema=acme")
    output = project.manage("all_tenants_command", "result_backends", "list", "--json")
    pages = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert sorted(len(page["items"]) for page in pages) == [0, 0, 2]


@pytest.mark.slow
def test_a_real_worker_stores_each_task_with_its_tenant(on_each_store, shared_server):
    project = on_each_store.use_broker(shared_server("redis"))
    project.set(CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS={"heartbeat": 30})
    with project.worker():
        project.python("""
            from celery import chord
            from shop import app
            from shop.tasks import die, greet, wander, where
            from tools import *

            def ends(result):
                return type(result.get(60, propagate=False)).__name__

            with schema_context("acme"):
                joined = chord([where.si(1), where.si(2) | where.s()], where.s())()
                assert joined.get(60) == ["acme", [["acme", 1], ["acme", ["acme", 2]]]]
                assert (wandered := wander.delay()).get(60) == "wandered"
                assert "on my way" in [entry.value for entry in get_backend().history(wandered.id)]
                # The worker's main process stores these, and switches no schema.
                assert ends((die.si() | where.s()).delay()) == "WorkerLostError"
                assert ends(chord([where.si(), die.si()], where.s())()) == "ChordError"
                assert ends(where.apply_async(expires=-1)) == "TaskRevokedError"
                assert states("public") == states("globex") == {}
                assert ends(app.send_task("unknown")) == "NotRegistered"
                assert set(states("acme").values()) == {"SUCCESS", "FAILURE", "REVOKED"}
            with schema_context("globex"):
                assert ends(failed := greet.delay("ada")) == "DoesNotExist"
                User.objects.create(username="ada")
                from django.core.management import call_command
                call_command("result_backends", "retry", failed.id)
                assert app.AsyncResult(failed.id).get(60) == "Hello, ada"
            assert list(states("globex")) == [failed.id]
            assert where.delay().get(60) == ["public"]
        """)


@pytest.mark.slow
def test_a_cancel_spares_another_tenants_task_of_the_same_id(on_each_store, shared_server):
    project = on_each_store.use_broker(shared_server("redis"))
    with project.worker():
        seen = project.python("""
            from django.core.management import call_command
            from shop import app
            from shop.tasks import where
            from tools import *

            where.apply_async(task_id="up").get(90)
            for name in "acme", "globex", "public":
                with schema_context(name):
                    for task_id in "same", "other":
                        where.apply_async(task_id=task_id, queue="later")
            with schema_context("acme"):
                call_command("result_backends", "cancel", "--unknown", "same")
            get_backend("globex").mark_as_revoked("other")
            assert app.control.add_consumer("later", reply=True, timeout=60, limit=1)
            where.apply_async(task_id="last", queue="later").get(60)
            for name in "acme", "globex", "public":
                with schema_context(name):
                    for task_id in "same", "other":
                        app.AsyncResult(task_id).get(60, propagate=False)
            show(*map(states, ("acme", "globex", "public")))
        """)
    assert seen == [
        {"same": "REVOKED", "other": "SUCCESS"},
        {"same": "SUCCESS", "other": "REVOKED"},
        {"same": "SUCCESS", "other": "SUCCESS", "up": "SUCCESS", "last": "SUCCESS"},
    ]


@pytest.mark.slow
def test_a_spooled_result_reaches_its_tenant_through_a_new_worker(
    project, shared_server, own_server
):
    redis = own_server(Redis())
    project.use_broker(shared_server("redis"))
    project.set(CELERY_RESULT_BACKEND=f"rb+{redis.url()}?call_timeout=1")
    with project.worker():
        project.python("""
            from shop.tasks import wait_for
            from tools import *
            with schema_context("acme"):
                wait_for.apply_async(["go"], task_id="t")
        """)
        eventually((project.folder / "go.started").exists)
        redis.kill()
        (project.folder / "go").touch()
        eventually(lambda: list(project.folder.glob("state/**/*.entry")))
    redis.start()
    with project.worker():
        seen = project.python("""
            from tools import *
            show(get_backend("acme").wait("t", 60).result, states("public"))
        """)
    assert seen == ["acme", {}]


@pytest.mark.slow
def test_a_schemas_spool_is_found_and_cleanup_reaches_every_tenant(project):
    project.add("shop/settings.py", "CELERY_RESULT_BACKEND += '?spool=waiting'").python("""
        from result_backends._engine import changes
        from result_backends._spool import spool_of
        engine = get_backend("acme").rb_engine
        spool_of(engine).folder.put([changes.state(engine, "t", "spooled", "SUCCESS")])
    """)
    seen = project.python("""
        from result_backends import Backend
        from shop import app
        from tools import *
        Backend.from_url("django://default?spool=waiting")
        delivered = get_backend("acme").wait("t", 60).result
        with connection.cursor() as cursor:
            cursor.execute("UPDATE acme.rb_tasks SET evict_at = 1")
            app.backend.cleanup()
            cursor.execute("SELECT count(*) FROM acme.rb_tasks")
            show(delivered, states("public"), cursor.fetchone()[0])
    """)
    assert seen == ["spooled", {}, 0]


@pytest.mark.slow
def test_a_projects_tests_may_make_tenants_in_a_transaction(project):
    (project.folder / "shop/tests.py").write_text("")
    project.add(
        "shop/tests.py",
        """
        from django.test import TestCase
        from result_backends.integrations.django import get_backend
        from tools import *

        class Tenants(TestCase):
            def test_apart(self):
                add_tenant("new")
                with schema_context("new"):
                    get_backend().mark_as_done("t", 1)
                assert (states("new"), states("public")) == ({"t": "SUCCESS"}, {})
        """,
    )
    project.manage("makemigrations", "shop")
    assert "Ran 1 test" in project.manage("test", "--noinput")


@pytest.mark.slow
def test_a_task_of_djangos_own_api_stays_with_the_tenant_that_enqueued_it(on_each_store):
    pytest.importorskip("django_tasks_db")
    project = with_a_queue(on_each_store)
    project.manage("migrate_schemas", "--shared")
    with project.running(*WORKER):
        project.python("""
            import time
            from pathlib import Path
            from django.db.models.signals import post_save
            from django_tasks_db.models import DBTaskResult
            from operating import act
            from shop.jobs import calls, order
            from tools import *

            def until_a_worker_has_it(instance, **_):
                while DBTaskResult.objects.get(id=instance.id).status == "READY":
                    time.sleep(0.01)

            post_save.connect(until_a_worker_has_it, sender=DBTaskResult)
            ids = {}
            for name in "acme", "globex", "public":
                with schema_context(name):
                    ids[name] = order.enqueue([name]).id
                    assert get_backend().wait(ids[name], 60).extra["args"] == [[name]]
            Path("mended").touch()
            assert "Retried" not in act("retry", ids["acme"], client=admin_of("globex"))
            assert "Retried 1 task" in act("retry", ids["acme"], client=admin_of("acme"))
            rerun = get_backend("acme").wait(ids["acme"], 60)
            assert rerun.result == ["pay", "acme", ids["acme"], 2]
            for name, task_id in ids.items():
                assert states(name) == {task_id: "SUCCESS" if name == "acme" else "FAILURE"}
            assert calls() == ["pay"] * 3
        """)
