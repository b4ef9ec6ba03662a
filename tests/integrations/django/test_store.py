"""django:// URLs, and get_backend."""

import re
import uuid

import pytest

from tests.support import ROOT
from tests.support.servers import PASSWORD


def test_migrate_makes_the_tables_and_transactions_do_not_reach_them(anywhere):
    anywhere.set(CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS={"create_schema": 0})
    anywhere.manage("migrate")
    seen = anywhere.python("""
        import io, pickle, subprocess, sys
        from django.contrib.auth.models import User
        from django.core.management import call_command
        from django.db import transaction

        call_command("makemigrations", "--check", stdout=io.StringIO())
        call_command("dumpdata", "--all", stdout=io.StringIO())
        get = [sys.executable, "manage.py", "result_backends", "get", "t", "--json"]
        with transaction.atomic():
            User.objects.create(username="rolled back")
            get_backend().mark_as_started("t", {"done": 1}, tags=["a"])
            elsewhere = json.loads(subprocess.check_output(get))["result"]
            get_backend().mark_as_done("t", 2)
            transaction.set_rollback(True)
        backend = pickle.loads(pickle.dumps(get_backend()))
        show(elsewhere, backend.wait("t", 9).result, User.objects.count(), backend.as_uri())
    """)
    assert seen == [{"done": 1}, 2, 0, "django://default"]


def test_on_sqlite_the_file_is_beside_djangos(project, opened):
    project.python("get_backend().mark_as_done('t', 1)")
    assert opened(project.folder / "db-results.sqlite3").get_task_meta("t").result == 1
    assert not (project.folder / "db.sqlite3").exists()


def test_migrate_touches_only_the_stores_own_alias(project):
    project.add(
        "shop/settings.py",
        """
        DATABASES["Other"] = {**DATABASES["default"], "NAME": "file:other.sqlite3?cache=private"}
        CELERY_RESULT_BACKEND = "rb+memory://;django://Other"
        """,
    ).manage("migrate")
    assert [*project.folder.glob("*-results*")] == []
    project.manage("migrate", "--database", "Other")
    assert (project.folder / "other-results.sqlite3").exists()


def test_postgresqls_options_and_role_are_followed(on, shared_server):
    role = f"r{uuid.uuid4().hex[:8]}"
    with shared_server("postgresql").client() as client:
        client.execute(f"CREATE ROLE {role}")
    options = {"assume_role": role, "options": "-c search_path=jobs", "server_side_binding": True}
    seen = on("postgresql", **options).python(f"""
        from django.db import connection, connections
        with connection.cursor() as cursor:
            cursor.execute("SET ROLE NONE")
            cursor.execute("CREATE SCHEMA jobs AUTHORIZATION {role}")
            get_backend().mark_as_done("t", 1)
            cursor.execute("SELECT schemaname, tableowner FROM pg_tables WHERE tablename ~ '^rb_'")
            tables = set(cursor.fetchall())
        connections.settings["default"]["OPTIONS"]["sslmode"] = "require"
        get_backend().close()
        show(*tables, get_backend().health().cause)
    """)
    assert seen[0] == ["jobs", role]
    assert "server does not support SSL" in seen[1]


def test_mysqls_first_statement_runs_and_cannot_change_our_mode(on):
    statement = "SET sql_mode = 'EMPTY_STRING_IS_NULL', sql_select_limit = 2"
    seen = on("mariadb", init_command=statement, charset="latin1").python("""
        ids = ["\N{SNOWMAN}", "b", "c"]
        stored = [get_backend().mark_as_done(each, "") for each in ids]
        found = sum(meta.exists for meta in get_backend().get_many(ids).values())
        show(stored, found, get_backend().get_task_meta(ids[0]).result)
    """)
    assert seen == [[True] * 3, 2, ""]


def test_the_alias_is_resolved_at_each_connect(on, shared_server):
    other = on("postgresql").database["NAME"]
    project = on("postgresql")
    (project.folder / "vault").mkdir()
    project.add(
        "vault/base.py",
        """
        from django.db.backends.postgresql import base
        passwords = ["wrong"]
        class DatabaseWrapper(base.DatabaseWrapper):
            def get_connection_params(self):
                return {**super().get_connection_params(), "password": passwords[-1]}
        """,
    ).add("shop/settings.py", "DATABASES['default'].update(ENGINE='vault', PASSWORD='')")
    seen = project.python(f"""
        from django.db import connections
        from vault.base import passwords
        backend = get_backend()
        cause = backend.health(20).cause
        passwords.append({PASSWORD!r})
        backend.mark_as_done("t", 1)
        here = backend.get_task_meta("t").exists
        connections.settings["default"]["NAME"] = {other!r}
        show("authentication failed" in cause, here, backend.get_task_meta("t").exists)
    """)
    assert seen == [True, True, False]


def test_without_celery_the_settings_name_the_store(project):
    seen = project.without_celery().python("""
        import sys
        from django.test import override_settings
        usual = get_backend()
        options = {"expires": 5}
        with override_settings(RESULT_BACKEND_URL="memory://", RESULT_BACKEND_OPTIONS=options):
            other = get_backend().as_uri(), get_backend().settings.expires
        with override_settings(CELERY_RESULT_BACKEND="rb+memory://x", CELERY_RESULT_EXPIRES=7):
            celerys = get_backend().as_uri(), get_backend().settings.expires
        same = get_backend() is get_backend()
        show(usual.as_uri(), other, celerys, same, "celery" in sys.modules)
    """)
    assert seen == ["django://default", ["memory://", 5], ["memory://x", 7], True, False]


@pytest.mark.slow
def test_the_contract_holds(on):
    project = on("postgresql").add(
        "test_contract.py",
        """
        import uuid, pytest
        from result_backends import Backend
        from result_backends.testing import BackendContract
        class TestDjango(BackendContract):
            @pytest.fixture
            def another_backend(self):
                url, opened = f"django://default?namespace=t{uuid.uuid4().hex[:12]}", []
                yield lambda **more: opened.append(Backend.from_url(url, **more)) or opened[-1]
                for backend in opened:
                    backend.close()
            @pytest.fixture
            def backend(self, another_backend):
                return another_backend()
        """,
    )
    output = project.run("-m", "pytest", "-q", "-pno:django", "test_contract.py")
    assert int(re.search(r"(\d+) passed", output)[1]) >= 100


def test_the_guides_samples(project):
    guide = (ROOT / "docs/django.md").read_text()
    settings, code = re.findall(r"(?<!no-run )-->\n```python\n(.*?)```", guide, re.DOTALL)
    project.add("shop/settings.py", "del CELERY_RESULT_BACKEND, INSTALLED_APPS[0]\n" + settings)
    project.manage("migrate")
    assert project.python(code + "show(get_backend().as_uri())") == "django://default"
