"""``migrate_from``: running beside processes that still use one of Celery's own backends."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from celery import exceptions, states
from celery.app.backends import by_url
from kombu.exceptions import EncodeError

from result_backends import urls
from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions
from result_backends._runtime.process import PerProcess
from result_backends.backend import Backend
from result_backends.errors import BackendError, ConfigurationError, RemoteError
from result_backends.events import logger
from result_backends.integrations.celery.translation import celery_meta, in_celerys_form
from result_backends.meta import TaskMeta

#: How long a wait gives our own store before it first looks at the old backend.
FIRST_LOOK = 0.02


class OldBackend:
    """Reads from one of Celery's own backends, and mirrors our writes to it."""

    def __init__(self, app: Any, url: str, store: Callable[[], Backend]) -> None:
        if url.lower().startswith(("rb+", "rpc:")):
            raise ConfigurationError(
                "migrate_from takes the URL of one of Celery's own stores. rpc:// keeps nothing "
                "to read; between two rb+ stores, use result-backends copy."
            )
        try:
            cls, rest = by_url(url, app.loader)
        except (ImportError, RuntimeError, exceptions.ImproperlyConfigured):
            if url == "django-db":
                problem = "needs django-celery-results installed, and in INSTALLED_APPS"
            else:
                problem = "is not a URL that Celery knows. One for SQL starts with db+"
            raise ConfigurationError(f"migrate_from {problem}") from None
        self._open = partial(cls, app=app, url=rest)
        self.expires_by_itself: bool = cls.supports_autoexpire
        self._resume_at = 0.0
        self._store = store
        self._secrets = urls.passwords_in(url)
        self._threads = PerProcess(threading.local)

    @property
    def _engine(self) -> Engine:
        return self._store().rb_engine

    @property
    def _backend(self) -> Any:
        """This thread's own backend, since Celery's are not all safe to share."""
        local = self._threads.get()
        if not hasattr(local, "backend"):
            local.backend = self._open()
        return local.backend

    def _describe(self, exc: Exception) -> str:
        return urls.redact(self._engine.store.describe(exc), self._secrets)

    def call(self, method: str, *args: Any, **keywords: Any) -> Any:
        try:
            return getattr(self._backend, method)(*args, **keywords)
        except (exceptions.SoftTimeLimitExceeded, EncodeError):
            raise
        except Exception as exc:
            raise exceptions.BackendError(f"migrate_from failed: {self._describe(exc)}") from exc

    def mirror(self, method: str, *args: Any, **keywords: Any) -> None:
        """Repeat one of our writes on the old backend. A failure is only logged."""
        try:
            try:
                self.call(method, *args, **keywords)
            except EncodeError as exc:
                if method != "store_result" or args[2] != states.SUCCESS:
                    raise
                # On the old backend alone the task would have failed. Say so, or its readers hang.
                self.call(method, args[0], EncodeError(str(exc)), states.FAILURE)
        except (exceptions.BackendError, EncodeError) as exc:
            logger.error("could not mirror %r: %s", args[0], self._describe(exc))

    def mirror_task(self, stored: TaskMeta, result: Any, request: Any) -> None:
        """Mirror a task's write, without whatever we kept out of our own store."""
        failed = stored.status == states.FAILURE or isinstance(result, BaseException)
        if failed or self._engine.settings.redact:
            result = stored.result
            result = in_celerys_form(result) if isinstance(result, RemoteError) else result
        if request is not None and "args" in stored.extra:
            request = copy.copy(request)
            request.args, request.kwargs = stored.extra["args"], stored.extra["kwargs"]
        about = stored.task_id, result, stored.status, stored.traceback
        self.mirror("store_result", *about, request=request)

    def _read(self, task_id: str) -> dict[str, Any]:
        try:
            return {**self.call("get_task_meta", task_id, cache=False), "task_id": task_id}
        except exceptions.BackendError as exc:
            raise exceptions.BackendGetMetaError(str(exc), task_id=task_id) from exc.__cause__

    def merged(self, ours: dict[str, Any]) -> dict[str, Any]:
        """Return our meta, or the old backend's if an old worker has taken the task further."""
        status = ours["status"]
        if status in self._engine.settings.final_states:
            return ours
        try:
            old = self._read(ours["task_id"])
        except exceptions.BackendGetMetaError:
            if status == states.PENDING:
                raise
            return ours
        return old if _progress(old["status"]) > _progress(status) else ours

    def ready(self, task_ids: Iterable[str]) -> Iterator[dict[str, Any]]:
        """Yield the old backend's ready tasks. Its outage is logged, so that a wait goes on."""
        for task_id in task_ids:
            if (began := monotonic()) < self._resume_at:
                return
            try:
                meta = self._read(task_id)
            except exceptions.BackendGetMetaError as exc:
                logger.warning("%s", exc)
                # Skip it for as long as it took to fail, or it would delay our own results too.
                self._resume_at = monotonic() + (monotonic() - began)
                return
            if meta["status"] == states.SUCCESS:
                yield meta
            elif meta["status"] in states.READY_STATES:
                yield self._unless_ours_is_ready(meta)

    def _unless_ours_is_ready(self, old: dict[str, Any]) -> dict[str, Any]:
        """Prefer our ready meta, since a result that the old backend cannot encode fails there."""
        engine, task_id = self._engine, old["task_id"]
        with suppress(BackendError):
            record = engine.read(task_id, "get_task_meta", CallOptions({"max_retries": 0}))
            if (ours := engine.meta(task_id, record)).ready:
                return celery_meta(ours)
        return old


def _progress(status: str) -> int:
    return sum([status != states.PENDING, status in states.READY_STATES, status == states.SUCCESS])
