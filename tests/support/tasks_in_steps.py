"""Celery tasks that take steps."""

from celery import shared_task
from celery.exceptions import Ignore

from result_backends import current_task
from tests.support import functions

_RETRIED = {"autoretry_for": (Exception,), "max_retries": 3, "default_retry_delay": 0}

shared_task(name="in steps")(functions.in_steps)


@shared_task(name="in steps, redelivered", acks_late=True, reject_on_worker_lost=True)
def redelivered(folder):
    return functions.in_steps(folder, "die")


@shared_task(name="in steps, retried", **_RETRIED)
def retried(folder):
    return functions.in_steps(folder, "fail")


@shared_task(name="in steps, ignored", ignore_result=True, **_RETRIED)
def ignored(folder):
    functions.tallied(functions.in_steps(folder, "fail"), folder, "ended")


@shared_task(name="in steps, gated", **_RETRIED)
def gated(folder):
    current_task().step("first", functions.tallied, None, folder, "first", gate="open")
    current_task().step("second", functions.tallied, None, folder, "second")


@shared_task(name="in steps, replaced", bind=True, **_RETRIED)
def replaced(self, folder, left):
    value = current_task().step("count", functions.tallied, left, folder, str(left))
    if left:
        raise self.replace(replaced.s(folder, left - 1))
    if not self.request.retries:
        raise ConnectionError
    return value


@shared_task(name="in steps, put off", bind=True)
def put_off(self, countdown):
    current_task().step("first", int)
    raise self.retry(countdown=countdown)


@shared_task(name="in steps, reused", ignore_result=True, store_errors_even_if_ignored=True)
def reused(folder, use, then):
    functions.tallied(None, folder, current_task().step("count", str, use))
    if then:
        raise Ignore if then == "ignore" else KeyError


@shared_task(name="in steps, inner")
def inner(number):
    return current_task().step("count", int, number)


@shared_task(name="in steps, outer")
def outer():
    return [current_task().step("count", int, 0), *(inner.apply([n]).result for n in (1, 2))]
