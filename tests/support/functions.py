"""Jobs for process pools, in a module that is quick to import."""

import os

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
    return id(current_task()._backend)


def die():
    os._exit(1)
