"""Sending a failed task again, if that can be done just as it was sent the first time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.exceptions import EncodeError
from kombu.serialization import dumps

from result_backends._actions.results import Refused
from result_backends._actions.retrying import BrokerError, Sending
from result_backends._model import root_of
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import spawn
from result_backends.codec.masking import SEQUEL
from result_backends.errors import BackendError, DecodeError
from result_backends.integrations.celery import connections, lineage, recipes, resuming, sequels
from result_backends.integrations.celery.deliveries import RERUN, Sent
from result_backends.integrations.celery.ending import Ending
from result_backends.integrations.celery.sending import RERUN_HEADER
from result_backends.integrations.celery.signatures import sequels_in_later_round
from result_backends.integrations.celery.translation import Meta
from result_backends.meta import TaskMeta, parts_of


class CeleryBroker:
    """Sends an app's tasks, for the current tenant."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._has_imported = False
        #: What tasks are sent on. Only the copy that ``connect`` yields has one.
        self.connection: Any = None
        #: What that copy has found out about each round of a chord, so that it asks only once.
        self.obstacles: dict[tuple[str, int], str | None] = {}

    def import_tasks(self) -> None:
        self._app.loader.import_default_modules()

    def _task(self, name: str | None) -> Any:
        if name not in self._app.tasks and not self._has_imported:
            self.import_tasks()
            self._has_imported = True
        return self._app.tasks.get(name)

    @contextmanager
    def connect(self, dry_run: bool) -> Iterator[CeleryBroker]:
        """Open a connection of the action's own, since the app's may wait without end."""
        connected = copy.copy(self)
        connected.obstacles = {}
        if dry_run:
            yield connected
            return
        with connections.connected(self._app) as connection:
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

    def terminate(self, task_ids: list[str]) -> None:
        """Have the workers kill the processes that run these tasks."""
        revoke = partial(self._app.control.revoke, task_ids, terminate=True)
        self._in_time(partial(revoke, connection=self.connection))

    def _failure(self, error: Exception) -> BrokerError:
        return BrokerError(f"cannot use the broker: {connections.cause_of(self._app, error)}")

    def sending(self, meta: TaskMeta) -> Sending:
        """Return the function that sends a task again, or raise ``Refused``."""
        args, kwargs, options = _message_in(meta)
        if (task := self._task(meta.name)) is None:
            raise Refused(f"this app has no task {meta.name!r}")
        try:
            if task.typing and hasattr(task, "__header__"):  # the check that sending would make
                task.__header__(*args, **kwargs)
            dumps([args, kwargs], task.serializer)
        except TypeError as exc:
            raise Refused(f"its arguments no longer fit: {exc}") from None
        except EncodeError:
            raise Refused(f"its arguments cannot be sent as {task.serializer}") from None

        sequel, record = meta.extra.get(SEQUEL, {}), parts_of(meta)[1]
        assert record
        options |= sequels_in_later_round(sequel.get("options", {}))
        request, series = _request_for(meta, options), sequel.get("series", 0)
        has_gone_on = bool(sequel) and self._check_sequel(task.backend, request, sequel)
        if returned := sequel.get("returned"):
            recipes.put_returned(request, returned)
        of_failure = meta.attempt or 1, record.token, series, root_of(record)
        sent = Sent(0, RERUN, sequel.get("workflow_at", 0), *of_failure)
        options["headers"] = {**options.get("headers", {}), RERUN_HEADER: sent.to_text()}

        def send() -> None:
            if has_gone_on:
                sequels.note_gone_on(task.backend.rb_setup.engine, series)
            # On this thread, whose state may say what to send, as a tenant's schema does.
            own = {"task_id": meta.task_id, "retry": False, "connection": self.connection}
            try:
                task.apply_async(args, kwargs, **own, **options)
            except TypeError as exc:
                raise Refused(f"it cannot be sent: {exc}") from None
            except Exception as exc:
                raise self._failure(exc) from None
            with suppress(BackendError):  # its worker does the same
                if sequel:
                    resuming.resume(task.backend, request, sent)

        return send

    def _check_sequel(self, backend: Any, request: Any, sequel: Mapping[str, Any]) -> bool:
        """Return whether the task's chain has gone on without it, or raise ``Refused``."""
        if not isinstance(backend, Ending):
            raise Refused("its workflow cannot go on, as this app's backend is not rb+")
        engine, request = backend.rb_setup.engine, copy.copy(request)
        if has_gone_on := resuming.has_gone_on(engine, request, sequel["sent_at"]):
            if task_id := resuming.first_left_behind(engine, request):
                raise Refused(f"only a part of its next step has run, and not {task_id}")
            sequels.leave_out(request, {sequels.CHAIN})
        for group_id, callback in resuming.chords_above(resuming.members_in(request)):
            if engine.store.groups is None:
                raise Refused(
                    f"it ran in a chord, which cannot go on in {engine.store.traits.name}"
                )
            key = group_id, lineage.of_callback(callback).round
            if key not in self.obstacles:
                self.obstacles[key] = backend.rb_chord(group_id).obstacle(callback)
            if obstacle := self.obstacles[key]:
                raise Refused(obstacle)
        return has_gone_on


def _message_in(meta: TaskMeta) -> tuple[Any, Any, Meta]:
    """Return a failure's arguments and its options, or raise ``Refused``."""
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
    options = dict(options)
    if expires := options.get("expires"):
        options["expires"] = maybe_make_aware(maybe_iso8601(expires))
        if options["expires"] <= datetime.now(UTC):
            raise Refused("its sender let it expire")
    return args, kwargs, options


def _request_for(meta: TaskMeta, options: Meta) -> Any:
    """Return as much of the request that a worker will have as says what follows the task."""
    renamed = {"group": options.get("group_id"), "callbacks": options.get("link")}
    return Context(options, id=meta.task_id, task=meta.name, **renamed)
