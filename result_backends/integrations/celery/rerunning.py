"""Sending a failed task again, if that can be done just as it was sent the first time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware

from result_backends._actions.actions import BrokerError, Refused, Sending
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import spawn
from result_backends.errors import DecodeError
from result_backends.integrations.celery import connections, recipes
from result_backends.integrations.celery.sending import RERUN_HEADER
from result_backends.meta import TaskMeta


class CeleryBroker:
    """Sends an app's tasks, for the current tenant."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._has_imported = False
        #: What tasks are sent on. Only the copy that ``connect`` yields has one.
        self.connection: Any = None

    def import_tasks(self) -> None:
        self._app.loader.import_default_modules()

    def _task(self, name: str | None) -> Any:
        if name not in self._app.tasks and not self._has_imported:
            self.import_tasks()
            self._has_imported = True
        return self._app.tasks.get(name)

    @contextmanager
    def connect(self) -> Iterator[CeleryBroker]:
        """Open a connection of the action's own, since the app's may wait without end."""
        with connections.connected(self._app) as connection:
            connected = copy.copy(self)
            connected.connection = connection
            self._in_time(lambda: connection.default_channel)
            yield connected

    def _in_time(self, call: Callable[[], object]) -> None:
        """Make a call on another thread, and raise ``BrokerError`` if it fails or takes long."""
        answer: Inbox[Exception | None] = Inbox()

        def run() -> None:
            try:
                call()
            except Exception as exc:
                answer.put(exc)
            else:
                answer.put(None)

        spawn("broker", run)
        try:
            error = answer.get(connections.PATIENCE + 1)
        except Empty:
            raise BrokerError(
                f"cannot use the broker: no answer within {connections.PATIENCE} s"
            ) from None
        if error:
            raise self._failure(error)

    def _failure(self, error: Exception) -> BrokerError:
        return BrokerError(f"cannot use the broker: {connections.cause_of(self._app, error)}")

    def sending(self, meta: TaskMeta) -> Sending:
        """Return the function that sends a task again, or raise ``Refused``."""
        try:
            extra = meta.extra
        except DecodeError as exc:
            raise Refused(str(exc)) from None
        options, args, kwargs = extra.get(recipes.KEY), extra.get("args"), extra.get("kwargs")
        if "args" not in extra:
            raise Refused(str(options or "its arguments were not stored"))
        if not isinstance(options, dict):
            raise Refused(str(options or "its worker did not record how it was sent"))
        if not (isinstance(args, list | tuple) and isinstance(kwargs, dict)):
            raise Refused("its arguments are not stored whole")
        if (task := self._task(meta.name)) is None:
            raise Refused(f"this app has no task {meta.name!r}")
        try:
            if task.typing and hasattr(task, "__header__"):  # the check that sending would make
                task.__header__(*args, **kwargs)
        except TypeError as exc:
            raise Refused(f"its arguments no longer fit: {exc}") from None
        if expires := options.get("expires"):
            options = {**options, "expires": maybe_make_aware(maybe_iso8601(expires))}
            if options["expires"] <= datetime.now(UTC):
                raise Refused("its sender let it expire")

        options = {**options, "headers": {**options.get("headers", {}), RERUN_HEADER: True}}

        def send() -> None:
            # On this thread, whose state may say what to send, as a tenant's schema does.
            own = {"task_id": meta.task_id, "retry": False, "connection": self.connection}
            try:
                task.apply_async(args, kwargs, **own, **options)
            except TypeError as exc:
                raise Refused(f"it cannot be sent: {exc}") from None
            except Exception as exc:
                raise self._failure(exc) from None

        return send
