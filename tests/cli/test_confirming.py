"""What ``cancel`` and ``forget`` say before they ask, and what they then take."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from result_backends._actions import targets
from tests.support import ROOT
from tests.support.commands import run


@pytest.fixture
def url(url_of):
    return url_of("sqlite")


def test_the_question_names_its_tasks_and_the_answer_takes_only_those(backend, url, opened):
    for task_id in "ends", "stays":
        backend.mark_as_started(task_id, name="export")
    opened(url, serializer="pickle").mark_as_started("pickled", extra={"a": 1})
    keyboard, terminal = os.openpty()
    command = sys.executable, "-m", "result_backends", "cancel", "--all", "--url", url
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, stdin=terminal, **pipes) as process:
        try:
            asked = [process.stderr.readline() for _ in range(3)]
            backend.mark_as_done("ends")
            backend.mark_as_started("newcomer")
        finally:
            os.write(keyboard, b"y\n")
        report, notes = process.stdout.read(), process.stderr.read()
    for end in keyboard, terminal:
        os.close(end)
    assert asked[:2] == ["ends  STARTED  export\n", "stays  STARTED  export\n"]
    assert asked[2].startswith("Cannot cancel pickled: ")
    assert "Cancel 2 tasks?" in notes
    assert report.splitlines()[1:] == [
        "Left ends: it has changed meanwhile, to SUCCESS.",
        "Cancelled stays.",
    ]
    assert backend.count_by_state() == {"REVOKED": 1, "STARTED": 2, "SUCCESS": 1}


@pytest.mark.parametrize(
    ("choice", "state"), [("--name=export", "REVOKED"), ("--state=pending", "STARTED")]
)
def test_cancel_with_yes_takes_a_task_that_starts_meanwhile_if_it_still_matches(
    backend, url, choice, state
):
    def matching(*args, real=targets.matching):
        found = real(*args)
        backend.mark_as_started("starts")
        backend.mark_as_done("ends")
        return found

    for task_id in "starts", "ends":
        backend.store_result(task_id, None, "PENDING", name="export")
    with patch.object(targets, "matching", matching):
        run("cancel", choice, "--yes", "--url", url)
    assert [backend.get_task_meta(each).status for each in ("starts", "ends")] == [state, "SUCCESS"]


def test_cancel_names_and_leaves_a_task_that_it_cannot_decode(backend, url, opened):
    writer = opened(url, serializer="pickle")
    writer.mark_as_started("pickled", extra={"args": [1]})
    backend.mark_as_started("plain")
    done = run("cancel", "pickled", "plain", "--url", url, code=1)
    assert ("Left pickled: " in done.stdout, "'pickled'" in done.stderr) == (True, True)
    meta = writer.get_task_meta("pickled")
    assert (meta.status, meta.extra) == ("STARTED", {"args": [1]})
    assert backend.get_task_meta("plain").status == "REVOKED"
