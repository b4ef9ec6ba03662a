"""A result backend for Dramatiq."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Unpack

from result_backends._engine.facts import RunExtra, this_process
from result_backends._model import RETRY, Change
from result_backends.backend import Backend, with_engine
from result_backends.codec.error_data import outline
from result_backends.errors import WaitTimeout, missing_driver
from result_backends.integrations._backends import (
    WorkerRecorder,
    error_of,
    open_backend,
    refuse_foreign_options,
    run_now,
    writing_with,
)
from result_backends.integrations._runs import (
    WorkerRun,
    check_heartbeat,
    sparing_a_cancellation,
    tags_in,
    warn_of_idle_heartbeat,
)
from result_backends.meta import DEFAULT, Duration
from result_backends.settings import OpenOptions

try:
    from dramatiq import (
        Broker,
        Encoder,
        JSONEncoder,
        Message,
        MessageProxy,
        Middleware,
        get_encoder,
    )
    from dramatiq.common import q_name
    from dramatiq.middleware import SkipMessage
    from dramatiq.results import ResultBackend, ResultFailure, ResultMissing, Results, ResultTimeout
    from dramatiq.results.backend import DEFAULT_TIMEOUT
    from dramatiq.results.middleware import DEFAULT_RESULT_TTL
except ModuleNotFoundError as exc:
    raise missing_driver("dramatiq", "dramatiq") from exc

__all__ = ["DramatiqBackend", "TrackStarted"]

#: Keywords of Dramatiq's own backends, and what takes their place.
_STOCK_OPTIONS = {
    **dict.fromkeys(["host", "port", "db", "servers", "pool"], "put the address in the URL"),
    "use_namespace_prefix_keys": "keys always start with the namespace, so leave it out",
}


class _ActorRun(WorkerRun):
    error: BaseException | None = None

    def __init__(self, backend: Backend, task_id: str, name: str, extra: RunExtra) -> None:
        super().__init__(backend, task_id, name, extra)
        self._front = _without_encoder(self._backend)  # which stores the start alone


#: The message that this thread of a worker is processing, and its run unless it was revoked.
_processing: ContextVar[tuple[Any, _ActorRun | None]] = ContextVar("message", default=(None, None))


class DramatiqBackend(ResultBackend):
    """Keeps each message's outcome under its message id. Pass it to ``Results(backend=...)``.

    Takes a URL and settings, as ``Backend.from_url`` does, or an open backend. An ``encoder``,
    or a global one of the application's, writes in place of the backend's serializer. With a
    ``heartbeat``, such as 30, and ``TrackStarted``, ``fail_stuck()`` finds a dead worker's tasks.
    """

    def __init__(
        self,
        url: str | Backend | None = None,
        *,
        encoder: Encoder | None = None,
        heartbeat: Duration | None = None,
        **settings: Unpack[OpenOptions],
    ) -> None:
        refuse_foreign_options(settings, _STOCK_OPTIONS)
        self._plain = open_backend(url, settings)
        #: In seconds, or None.
        self.heartbeat = check_heartbeat(self._plain, heartbeat)
        self._may_warn = heartbeat is not None
        super().__init__(namespace=self._plain.settings.namespace, encoder=encoder)
        self._given_encoder = encoder
        #: The last encoder that was used, and the backend that writes with it.
        self._encoding: tuple[Encoder | None, Backend] = None, self._plain

    @property
    def backend(self) -> Backend:
        """The store underneath, for listings, health and the rest. It uses the same encoder."""
        encoder = self.encoder
        if type(encoder) is JSONEncoder and encoder is not self._given_encoder:
            encoder = get_encoder()  # which may have been set since this backend was made
            if type(encoder) is JSONEncoder:
                return self._plain
        last, backend = self._encoding
        if last is not encoder:
            backend = writing_with(self._plain, "dramatiq", encoder.encode, encoder.decode)
            self._encoding = encoder, backend
        return backend

    def build_message_key(self, message: Message[Any] | MessageProxy | str) -> str:
        """The task id of a message, which is its message id."""
        return getattr(message, "message_id", message)  # type: ignore[arg-type]

    def store_result(self, message: Message[Any], result: Any, ttl: int) -> None:
        """Record SUCCESS, or FAILURE if ``result`` cannot be stored. ``ttl`` is in milliseconds."""
        processing, run = _processing.get()
        if self._may_warn and processing is not message and isinstance(message, MessageProxy):
            self._may_warn = False
            warn_of_idle_heartbeat("Dramatiq")
        skipped = processing is message and run is None
        # After message.fail() Dramatiq stores a result and then a failure, which must win.
        if not (skipped or getattr(message, "failed", False)):
            run_now(self._recorder(message, ttl).succeeded(result))

    def store_exception(self, message: Message[Any], exception: Exception, ttl: int) -> None:
        """Record FAILURE, with the traceback. ``ttl`` is in milliseconds."""
        try:
            run_now(self._recorder(message, ttl).failed(exception))
        finally:
            _end_run(message)

    def _store(self, message_key: str, result: Any, ttl: int) -> None:
        """For code that calls the method under Dramatiq's own ``store_result``."""
        run_now(WorkerRecorder(self.backend, message_key, expires=ttl / 1000).succeeded(result))

    def _recorder(self, message: Message[Any], ttl: int) -> WorkerRecorder:
        return WorkerRecorder(
            self.backend,
            self.build_message_key(message),
            name=message.actor_name,
            extra=_extra(message, message.queue_name, worker=this_process()),
            # Dramatiq passes this very object only where nobody has set result_ttl.
            expires=DEFAULT if ttl is DEFAULT_RESULT_TTL else ttl and ttl / 1000,
        )

    def get_result(
        self, message: Message[Any] | str, *, block: bool = False, timeout: int | None = None
    ) -> Any:
        """The result of a message, or of a message id. ``timeout`` is in milliseconds.

        Raises Dramatiq's ``ResultMissing``, ``ResultTimeout`` or ``ResultFailure``.
        """
        task_id = self.build_message_key(message)
        if block:
            seconds = (DEFAULT_TIMEOUT if timeout is None else timeout) / 1000
            try:
                meta = self.backend.wait(task_id, seconds)
            except WaitTimeout as exc:
                raise ResultTimeout(message) from exc  # type: ignore[no-untyped-call]
        else:
            meta = self.backend.get_task_meta(task_id)
        if not meta.ready:
            raise ResultMissing(message)  # type: ignore[no-untyped-call]
        if (error := error_of(meta)) is not None:
            raise _failure(error) from error
        return meta.result


class TrackStarted(Middleware):
    """Records PENDING, STARTED and RETRY, of which Dramatiq tells a result backend nothing.

    It skips a message that has been revoked, and gives an actor ``current_task()``. It passes
    over messages whose results are not stored, since nothing would end their records.
    """

    def before_enqueue(self, broker: Broker, message: Message[Any], delay: int | None) -> None:
        """Record PENDING, or RETRY. If the store is down, the message is sent all the same."""
        if not (results := _results_for(broker, message)):
            return
        backend, task_id = results.backend, results.build_message_key(message)
        if is_retry := message.options.get("retries") and "traceback" in message.options:
            engine = backend.rb_engine.adjusting(sparing_a_cancellation)
            if delay is None:  # as when Dramatiq sends it once more, at the end of its delay
                engine = engine.adjusting(_sparing_a_retry)
            backend = with_engine(backend, engine)
        else:
            backend = _without_encoder(backend)
        extra = _extra(message, q_name(message.queue_name))
        record = WorkerRecorder(backend, task_id, name=message.actor_name, extra=extra)
        error = run.error if (run := _run_of(message)) else None
        run_now(record.progress(error, RETRY) if is_retry else record.queued())

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        """Record the start. If the store is down, the actor runs all the same."""
        _end_run(_processing.get()[0])  # if the broker failed before the last one's end
        if results := _results_for(broker, message):
            extra = _extra(message, q_name(message.queue_name), worker=this_process())
            task_id = results.build_message_key(message)
            run = _ActorRun(results.backend, task_id, message.actor_name, extra)
            if run_now(run.is_revoked_at_start()):
                _processing.set((message, None))
                raise SkipMessage("it was revoked")
            _processing.set((message, run))
            run_now(run.begin(results.heartbeat))

    def after_process_message(
        self,
        broker: Broker,
        message: MessageProxy,
        *,
        result: Any = None,
        exception: BaseException | None = None,
    ) -> None:
        """Keep the actor's error for its RETRY."""
        if run := _run_of(message):
            run.error = exception

    def before_ack(self, broker: Broker, message: MessageProxy) -> None:
        """End the run. That of a message which has failed ends once its failure is stored."""
        _end_run(message)


def _without_encoder(backend: Backend) -> Backend:
    """Return a twin for writes that hold no data, so that the command line can end such a task."""
    engine = backend.rb_engine
    return with_engine(backend, engine.using(codec=engine.root.codec))


def _sparing_a_retry(change: Change) -> Change:
    return change._replace(never=change.never | {RETRY})


def _run_of(message: Any) -> _ActorRun | None:
    """By its id, since Dramatiq sends a copy of a message that it retries."""
    processing, run = _processing.get()
    return run if run and processing.message_id == message.message_id else None


def _end_run(message: Any) -> None:
    processing, run = _processing.get()
    if processing is message:
        _processing.set((None, None))
        if run:
            run.error = None  # its traceback holds the actor's locals, which may hold the run
            run.end(blocking=True)


def _results_for(broker: Broker, message: Any) -> DramatiqBackend | None:
    actor = broker.actors.get(message.actor_name)
    options = {**(actor.options if actor else {}), **message.options}
    for results in broker.middleware:
        if not (isinstance(results, Results) and isinstance(results.backend, DramatiqBackend)):
            continue
        if options.get("store_results", results.store_results):
            return results.backend
    return None


def _extra(message: Any, queue: str, worker: str | None = None) -> RunExtra:
    tags, attempt = tags_in(message.options), _attempt(message)
    return RunExtra({"queue": queue}, tags=tags, worker=worker, attempt=attempt)


def _attempt(message: Any) -> int:
    run = _run_of(message)  # Dramatiq counts a failure before it is stored
    return run.attempt if run else message.options.get("retries", 0) + 1


def _failure(error: Exception) -> ResultFailure:
    about = outline(error)
    name, text = about["type"].rpartition(".")[2], about["message"]
    return ResultFailure(f"actor raised {name}: {text}", name, text)  # type: ignore[no-untyped-call]
