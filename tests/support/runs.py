"""Runs in processes of their own, which a test may pause or kill."""

import subprocess
import sys
from contextlib import contextmanager

from tests.support import ROOT

#: Long enough that a busy machine's pauses do not end it.
LEASE = 1.5

_HOLDER = """
import sys
from result_backends import Backend

with Backend.from_url(sys.argv[1]).claim("t", lease={lease}) as run:
    print("claimed", flush=True)
    input()
    print(run.done("from the holder"), run.cancelled, flush=True)
"""


@contextmanager
def script(source, *arguments, python=sys.executable, cwd=ROOT):
    """A process with a pipe each way, which is killed when the block ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-c", source, *arguments], cwd=cwd, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def holder(url, lease=LEASE):
    """A process that has claimed "t". ``finish`` makes it store its result."""
    with script(_HOLDER.format(lease=lease), url) as process:
        assert process.stdout.readline() == "claimed\n"
        yield process


def finish(process):
    """Whether its result was accepted, and whether it knows itself cancelled."""
    return [word == "True" for word in process.communicate("\n", 60)[0].split()]
