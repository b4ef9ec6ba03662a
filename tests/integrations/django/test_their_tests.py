"""A project's own tests, under Django's runner and under pytest-django."""

import pytest

_TESTS = """
import os
from unittest import mock
from django.db import connection
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from result_backends import Backend, BackendStoreError, WaitTimeout
from result_backends.integrations.django import get_backend
from shop import app

backend = get_backend()  # before there is a test database

class Shared:
    def setUp(self):
        assert backend.count_by_state() == {} and app.backend.get(b"key") is None
        backend.mark_as_started("before")

    def test_one(self):
        assert app.backend.mark_as_done("t", os.getpid()) is None
        app.backend.set(b"key", b"value")
        assert backend.wait("t", 20).result == os.getpid()
        with self.assertRaises(WaitTimeout):
            backend.wait("before", 0.2)
        assert Backend.from_url("django://default").count_by_state() == {"STARTED": 1, "SUCCESS": 1}
        if connection.vendor != "sqlite" and isinstance(self, TransactionTestCase):
            with connection.cursor() as cursor:
                cursor.execute("SELECT count(*) FROM rb_tasks WHERE state = 'SUCCESS'")
                assert cursor.fetchone() == (1,)

    test_two = test_one

    def test_nothing_is_spooled(self):
        with mock.patch.object(backend, "_write", side_effect=OSError):
            with self.assertRaises(BackendStoreError):
                backend.mark_as_done("t", 1)

class TestAtomic(Shared, TestCase): pass
class TestFlushed(Shared, TransactionTestCase): pass
class TestWithoutDatabase(Shared, SimpleTestCase): pass
"""
_FUNCTIONS = """
import pytest

@pytest.fixture
def stored():
    assert get_backend().mark_as_done("t", 1)

@pytest.mark.parametrize("round", range(2))
def test_a_fixtures_task_reaches_its_test(stored, round, db):
    assert get_backend().count_by_state() == {"SUCCESS": 1}
"""
_REAL = "show(get_backend().count_by_state(), get_backend().health(20).backlog)"
_DJANGO, _PYTEST = ("manage.py", "test", "--noinput"), ("-m", "pytest", "-q", "shop/test_all.py")


def prepared(project, more=""):
    (project.folder / "shop/tests.py").unlink()
    project.add("shop/test_all.py", _TESTS + more)
    project.set(CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS={"spool": True})
    project.python("get_backend().mark_as_failure('real', 'kept')")
    return project


def test_djangos_runner(anywhere):
    assert "Ran 9 tests" in prepared(anywhere).run(*_DJANGO)
    assert anywhere.python(_REAL) == [{"FAILURE": 1}, 0]


@pytest.mark.slow
@pytest.mark.parametrize("server", ["sqlite", "postgresql"])
@pytest.mark.parametrize(
    ("command", "ending"),
    [
        ((*_DJANGO, "--parallel", "2"), "Ran 9 tests"),
        ((*_DJANGO, "shop.test_all.TestWithoutDatabase"), "Ran 3 tests"),
        (_PYTEST, "11 passed"),
        ((*_PYTEST, "-n", "2"), "11 passed"),
    ],
    ids=["parallel", "no test database", "pytest", "xdist"],
)
def test_other_ways_to_run_them(on, server, command, ending, tmp_path):
    project = prepared(on(server), _FUNCTIONS * ("pytest" in command))
    project.environment["TMPDIR"] = str(temporary := tmp_path / "tmp")
    temporary.mkdir()
    output = project.run(*command)
    assert ending in output
    assert "other users" not in output  # pytest-django only warns if it cannot drop a database
    assert [*temporary.glob("result-backends-*")] == []
    assert project.python(_REAL) == [{"FAILURE": 1}, 0]


def test_a_developers_spool_is_not_replayed_into_the_test_database(project):
    project.without_celery().set(RESULT_BACKEND_OPTIONS={"spool": True}).python("""
        from unittest import mock
        import os
        with mock.patch.object(get_backend(), "_write", side_effect=OSError):
            get_backend().mark_as_done("spooled", 1)
            os._exit(0)
    """)
    project.add(
        "shop/tests.py",
        """
        from django.test import TestCase
        from result_backends.integrations.django import get_backend
        class Tests(TestCase):
            def test_it(self):
                get_backend().close()  # which waits for a last pass of the replay
                assert get_backend().count_by_state() == {}
        """,
    ).run(*_DJANGO)
    assert project.python("show(get_backend().wait('spooled', 30).result)") == 1


def test_a_purge_in_a_test_leaves_the_real_offloaded_results(on):
    project = on("postgresql").set(CELERY_RESULT_BACKEND="rb+django://default?offload=objects")
    seen = project.python("""
        import os, pathlib
        from django.test.utils import setup_test_environment, teardown_test_environment
        get_backend().mark_as_done("real", "x" * 2_000_000)
        for path in pathlib.Path("objects").glob("*/*"):
            os.utime(path, (0, 0))
        setup_test_environment()
        get_backend().purge_expired()
        teardown_test_environment()
        show(len(get_backend().get_task_meta("real").result))
    """)
    assert seen == 2_000_000
