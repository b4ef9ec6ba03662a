"""Enqueuing a failed task again, so that it goes on in its own record."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from django.utils.module_loading import import_string

from result_backends._actions.results import Refused
from result_backends._actions.retrying import Broker, BrokerError, Sending
from result_backends.errors import BackendError, DecodeError
from result_backends.integrations.django import task_api
from result_backends.integrations.django.task_api import links
from result_backends.integrations.django.task_api.recording import KEY, OBSTACLE, engine_of
from result_backends.meta import TaskMeta, parts_of


class TasksBroker:
    """Sends Django's own tasks for the tenant that makes it, and any others through ``celery``.

    ``session`` gives the block in which a thread may use Django's connections for that tenant.
    """

    def __init__(
        self, celery: Broker | None, session: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._celery, self._session = celery, session
        self._schema = links.callers_schema()

    @contextmanager
    def connect(self, dry_run: bool) -> Iterator[Broker]:
        """Connect to Celery's broker only for a task of Celery's, since it may be down."""
        with ExitStack() as stack:

            @cache
            def celery() -> Broker:
                if self._celery is None:
                    raise Refused("neither django.tasks nor this project's Celery app has sent it")
                return stack.enter_context(self._celery.connect(dry_run))

            yield _Connected(self, celery)

    def sending(self, meta: TaskMeta) -> Sending:
        """Return the function that enqueues one of Django's tasks again, or raise ``Refused``."""
        task, record = _task_of(meta), parts_of(meta)[1]
        assert record
        link = links.Link(meta.task_id, self._schema, meta.attempt or 1, record.token)
        args, kwargs = self._arguments(task, meta)

        def send() -> None:
            try:
                with self._session(), links.rerunning(engine_of(), task.module_path, link):
                    task.enqueue(*args, **kwargs)
            except BackendError:
                raise
            except Exception as exc:
                raise BrokerError(f"cannot enqueue it: {type(exc).__name__}: {exc}") from exc

        return send

    def _arguments(self, task: Any, meta: TaskMeta) -> tuple[Any, Any]:
        """Return the arguments that the failure has kept, or else those that Django still has."""
        extra = meta.extra
        if "args" in extra and OBSTACLE not in extra:
            return extra["args"], extra["kwargs"]
        with suppress(Exception), self._session():  # a backend has errors of its own
            result = task.get_result(extra[KEY]["id"])
            return result.args, result.kwargs
        why = extra.get(OBSTACLE, "its arguments were not stored")
        raise Refused(f"{why}, and its backend cannot give them")


class _Connected:
    """Passes each task of one action to the system that ran it."""

    def __init__(self, django: TasksBroker, celery: Callable[[], Broker]) -> None:
        self._django, self._celery = django, celery
        self.connect = django.connect

    def sending(self, meta: TaskMeta) -> Sending:
        try:
            is_djangos = KEY in meta.extra
        except DecodeError as exc:
            raise Refused(str(exc)) from None
        return (self._django if is_djangos else self._celery()).sending(meta)


def _task_of(meta: TaskMeta) -> Any:
    """Return the task with the backend, the queue and the priority that it was enqueued with."""
    task, sent = None, meta.extra[KEY]
    with suppress(ImportError):
        task = import_string(meta.name or "")
    if task is None or not isinstance(task, task_api.classes("base", "Task")):
        raise Refused(f"this project has no task {meta.name!r}")
    try:
        return task.using(backend=sent["backend"], queue_name=meta.queue, priority=sent["priority"])
    except Exception as exc:  # the two packages have different classes for it
        raise Refused(f"it cannot be enqueued as it was: {exc}") from None
