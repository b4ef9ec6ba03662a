"""An app that its program drops, as each test of a suite may, lets go of its store."""

import gc
import weakref

from celery import Celery

from result_backends.testing.contract.helpers import eventually


def test_a_store_goes_with_the_app_that_has_sent_a_task(url):
    def send():
        with Celery(set_as_current=False, broker="memory://", backend=f"rb+{url}") as app:
            result, store = app.send_task("task", queue="dropped"), app.backend.store
            eventually(lambda: store.get_task_meta(result.id).exists)
            return weakref.ref(store)

    def is_gone():
        gc.collect()
        return reference() is None

    reference = send()
    eventually(is_gone)
