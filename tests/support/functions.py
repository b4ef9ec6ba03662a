"""Jobs for process pools, in a module that is quick to import."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

from result_backends import current_task


class Declined(Exception):
    """Its constructor breaks pickle, as many do."""

    def __init__(self, card, reason):
        super().__init__(f"{card}: {reason}")


def second_time_lucky(value):
    task = current_task()
    task.progress("half")
    if task.attempt == 1:
        raise ConnectionError("reset")
    return value, os.getpid()


def decline():
    raise Declined("visa", "expired")


def connections():
    return id(current_task()._run.engine.store)


def die():
    os._exit(1)


def tallied(value, folder, task_id, gate=None):
    """Notes each run in a file, which no outage of a store can hide. Ends once ``gate`` exists."""
    with Path(folder, "runs").open("a") as tally:
        tally.write(f"{task_id}\n")
    while gate and not Path(folder, gate).exists():
        time.sleep(0.01)
    if value == "fail":
        raise KeyError(value)
    return value


def runs(folder):
    """How often ``tallied`` has run for each id."""
    path = Path(folder, "runs")
    return Counter(path.read_text().split() if path.exists() else [])


def until_cancelled(folder):
    """Emits once, and leaves a file when it has seen that it is cancelled."""
    current_task().emit("working")
    while not current_task().cancelled:
        time.sleep(0.01)
    Path(folder, "stopped").touch()
    return "too late"


def killed_at(gate):
    """Its process is killed once that file exists."""
    while not Path(gate).exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


STEPS = "reserve", "pay", "mail"


def in_steps(folder, then="die"):
    """Takes three steps. After each that it has really run, it is killed, or else it fails."""
    values = []
    for name in STEPS:
        before = runs(folder)
        values.append(current_task().step(name, tallied, name.upper(), folder, name))
        if runs(folder) != before and then == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if runs(folder) != before and then == "fail":
            raise ConnectionError(name)
    return values


def has_run_each_step_once(folder, values):
    return (runs(folder), values) == (Counter(STEPS), [name.upper() for name in STEPS])
