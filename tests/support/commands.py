"""Running ``result-backends`` in this process, or in one of its own."""

import json
import os
import subprocess
import sys

from click.testing import CliRunner

from result_backends.cli import main
from tests.support import ROOT
from tests.support.servers import PASSWORD

# The child of a background job starts with Ctrl-C ignored.
_MAIN = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "runpy.run_module('result_backends', run_name='__main__')"
)


def run(*arguments, code=0, **env):
    """Every run must end with ``code``, show no password, and give any error as one line."""
    env = {"RESULT_BACKEND_URL": None, "FORCE_COLOR": None, "NO_COLOR": None, **env}
    done = CliRunner().invoke(
        main, list(map(str, arguments)), env=env, catch_exceptions=False, prog_name="rb"
    )
    assert done.exit_code == code, done.output
    assert PASSWORD not in done.stdout + done.stderr
    if code:
        assert done.stderr.splitlines()[-1].startswith("Error: ")
    return done


def run_json(*arguments, code=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = run(*arguments, "--json", code=code).stdout.splitlines()
    documents = [json.loads(line, parse_constant=refuse) for line in lines]
    return documents[0] if len(documents) == 1 else documents


def start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **env):
    return subprocess.Popen(
        [sys.executable, "-c", _MAIN, *arguments],
        cwd=ROOT,
        env={**os.environ, **env},
        stdout=stdout,
        stderr=stderr,
        text=True,
    )


def on_terminal(*arguments, columns=80):
    """All that a terminal of that width is sent."""
    ours, theirs = os.openpty()
    env = {"COLUMNS": str(columns), "TERM": "xterm", "NO_COLOR": ""}
    chunks = []
    with start(*arguments, stdout=theirs, stderr=theirs, **env), open(ours, "rb", 0) as screen:
        os.close(theirs)
        try:
            while chunk := screen.read(65536):
                chunks.append(chunk)
        except OSError:  # how Linux says that the other end has closed
            pass
    return b"".join(chunks).decode()
