"""What an editor and a type checker can tell a user."""

import importlib
import importlib.metadata
import inspect
import json
import re
import subprocess
import sys
from dataclasses import fields
from datetime import UTC, datetime

import pytest

import result_backends
from result_backends import Backend, Write, settings
from result_backends.backend import WriteOptions
from result_backends.stores.cosmos import CosmosBackend
from result_backends.stores.redis import RedisBackend
from result_backends.testing.contract.values import VALUES

MODULES = ["", ".testing", ".stores", ".prometheus", ".integrations.dramatiq"]
MODULES += [".integrations.taskiq", ".stores.redis", ".stores.sql", ".stores.mongodb"]


def public_calls(module):
    for name in set(module.__all__) - {"BackendContract"}:
        found = getattr(module, name)
        if inspect.isfunction(found) or inspect.isclass(found):
            yield name, found
        for member_name, member in inspect.getmembers(found) if inspect.isclass(found) else ():
            call = member.fget if isinstance(member, property) else member
            ours = str(getattr(call, "__module__", "")).startswith("result_backends")
            if ours and callable(call) and not member_name.startswith("_"):
                yield f"{name}.{member_name}", call


@pytest.mark.parametrize("name", MODULES)
def test_every_public_call_has_a_docstring(name):
    calls = dict(public_calls(importlib.import_module("result_backends" + name)))
    assert calls
    assert [name for name, call in calls.items() if not inspect.getdoc(call)] == []


def test_the_typed_keywords_are_the_real_ones():
    def keys(typed):
        return set(typed.__optional_keys__)

    assert keys(settings.BackendOptions) == set(settings.READERS)
    for cls, typed in (
        (RedisBackend, settings.RedisOptions),
        (CosmosBackend, settings.CosmosOptions),
    ):
        assert keys(typed) == {*settings.READERS, *cls._store_settings}
    assert keys(WriteOptions) == {field.name for field in fields(Write) if field.kw_only}


PROGRAM = """
import uuid
from datetime import timedelta

from result_backends import SUCCESS, AsyncBackend, Backend, Schedule, Tracker, Write
from result_backends.stores.redis import RedisBackend

task_id = uuid.uuid4()
backend = Backend.from_url("memory://", expires=timedelta(1), backoff=Schedule([1]), on_event=print)
RedisBackend("sentinel://", master_name="m", max_retries=None, pass_through=(OSError, KeyError))
backend.store_many([Write(task_id, 1, SUCCESS)])
backend.get_many([task_id, "t"])
backend.mark_as_done(task_id, expires="1h")
Tracker(backend).run(task_id, print)

Backend.from_url("memory://", expire=60)  # wrong
Backend.from_url("memory://", create_schema="perhaps")  # wrong
AsyncBackend.from_config({}, expire=60)  # wrong
RedisBackend("redis://", tls=True)  # wrong
backend.mark_as_done("t", expire=60)  # wrong
backend.ensure(print, max_retry=1)  # wrong
backend.get_task_meta(7)  # wrong
"""


def test_a_type_checker_catches_a_misspelt_keyword_and_takes_a_uuid(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = {int(line) for line in re.findall(r"program.py:(\d+): error", output)}
    wrong = {n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert flagged == wrong, output


def test_the_version_and_the_states_are_in_the_package():
    assert result_backends.__version__ == importlib.metadata.version("result-backends")
    names = ["PENDING", "STARTED", "RETRY", "SUCCESS", "FAILURE", "REVOKED"]
    assert [getattr(result_backends, name) for name in names] == names
    assert sorted(result_backends.READY_STATES) == sorted(names[3:])


def strict_json(meta):
    return json.loads(meta.to_json(), parse_constant=pytest.fail)


def test_a_failure_is_json():
    backend = Backend.from_url("memory://")
    backend.mark_as_failure("t", KeyError("k"), "Traceback", extra={"at": datetime(2026, 1, 2)})
    meta = backend.get_task_meta("t")
    document = strict_json(meta)
    assert document["result"] == {"type": "KeyError", "module": "builtins", "message": "'k'"}
    assert (document["traceback"], document["extra"]) == (
        "Traceback",
        {"at": "2026-01-02T00:00:00"},
    )
    assert datetime.fromisoformat(document["date_done"]).astimezone(UTC) == meta.date_done
    assert set(document) == {*meta, "decode_error"}


def test_every_record_is_json():
    backend, deep = Backend.from_url("memory://shared"), []
    for _ in range(900):
        deep = [deep]
    values = [*VALUES, deep, 10**5000]
    backend.store_many(Write(str(n), value, "SUCCESS") for n, value in enumerate(values))
    for n in range(len(values)):
        assert strict_json(backend.get_task_meta(str(n)))["decode_error"] is None
    assert strict_json(backend.get_task_meta("unknown"))["exists"] is False
    Backend.from_url("memory://shared", serializer="pickle").mark_as_done("pickled", 1)
    document = strict_json(backend.get_task_meta("pickled"))
    assert (document["result"], "accept=" in document["decode_error"]) == (None, True)
