"""A function under ``once``, and processes that call it."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

from result_backends import Backend
from tests.support.functions import tallied
from tests.support.runs import LEASE, script


def charge_on(backend, folder, lease=LEASE):
    """It notes its process id, waits for the file "open", and then returns that id."""

    @backend.once(key=lambda order, cents: order, name="charge", lease=lease)
    def charge(order, cents=1):
        tallied(None, folder, os.getpid(), gate="open")
        if Path(folder, "declined").exists():
            raise ConnectionError("declined")
        return os.getpid()

    return charge


@contextmanager
def caller(url, folder, lease=LEASE):
    """A process that prints its value or error. It has read the task by now."""
    source = f"from {__name__} import main; main()"
    with script(source, url, str(folder), str(lease)) as process:
        assert process.stdout.readline() == "has read\n"
        yield process


def main():
    url, folder, lease = sys.argv[1:]
    has_read = []

    def tell(event):
        if event.operation == "once" and not has_read:
            has_read.append(print("has read", flush=True))

    try:
        print(charge_on(Backend.from_url(url, on_event=tell), folder, float(lease))("a"))
    except ConnectionError as error:
        print(repr(error))
