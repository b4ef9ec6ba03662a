"""Running a project's tasks again, whether they are Celery's or Django's own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from django.db import connections

from result_backends._actions.retrying import Broker
from result_backends._engine.options import CallOptions
from result_backends._model import FAILURE
from result_backends.backend import Backend, with_engine
from result_backends.integrations._tenants import tenancy
from result_backends.integrations.django import project, task_api


def is_possible() -> bool:
    """Return whether the project has a task system that could send the current tenant's tasks."""
    return bool(task_api.packages() or project.app_of_store())


def broker(in_a_request: bool) -> Broker | None:
    """Return what sends the current tenant's tasks again, or None."""
    celery = None
    if app := project.app_of_store():
        from result_backends.integrations.django.broker import broker_of

        celery = broker_of(app)
    if not task_api.packages():
        return celery
    from result_backends.integrations.django.task_api.rerunning import TasksBroker

    session = nullcontext if in_a_request else partial(_as_in_a_request, tenancy.current())
    return TasksBroker(celery, session)


@contextmanager
def _as_in_a_request(schema: str) -> Iterator[None]:
    """Give any thread the tenant and the sound connections that a request would have."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
    with tenancy.entering(schema):
        yield


def replacing_failures(backend: Backend) -> Backend:
    """Return a view in which a rerun can replace a failure. Celery's store has its own rule."""
    final = backend.settings.final_states
    if FAILURE not in final or not task_api.packages() or project.source().app:
        return backend
    engine = backend.rb_engine.using(CallOptions(final_states=final - {FAILURE}))
    return with_engine(backend, engine)
