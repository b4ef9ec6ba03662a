"""A result backend for Dramatiq."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Unpack

from result_backends._config import parsing
from result_backends._engine.lifetimes import Wanted, past
from result_backends._model import CANCELLED_STATES, FAILURE, PENDING, RETRY, REVOKED, SUCCESS
from result_backends._model.order import Place
from result_backends._retention import Fallback
from result_backends._runs.callers import BLOCKING, run_now
from result_backends._runs.run import Role, Run
from result_backends._runs.task import leave_current, make_current
from result_backends._spool import spool_of
from result_backends.backend import Backend
from result_backends.codec.error_data import outline
from result_backends.errors import BackendStoreError, WaitTimeout, missing_driver
from result_backends.events import logger
from result_backends.integrations._backends import (
    error_of,
    journals_unasked,
    open_backend,
    refuse_foreign_options,
    writing_with,
)
from result_backends.integrations._messages import kept_arguments
from result_backends.integrations._runs import (
    check_heartbeat,
    check_tracking,
    lease_terms,
    tags_in,
    warn_of_idle_heartbeat,
)
from result_backends.meta import DEFAULT, Duration
from result_backends.settings import OpenOptions

try:
    import dramatiq.broker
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


#: Options of a message: its ``Place``, and a mark while a worker holds it for its delay.
_PLACE, _DELAYED = "rb_place", "rb_delayed"


@dataclass
class _Processing:
    """Holds the message that a worker's thread is processing."""

    message: Any
    #: It is None if the message was revoked, and so is skipped.
    run: Run | None = None
    actor: Any = None
    #: The actor's error, for its RETRY.
    error: BaseException | None = None


_processing: ContextVar[_Processing | None] = ContextVar("message", default=None)


class DramatiqBackend(ResultBackend):
    """Keeps each message's outcome under its message id. Pass it to ``Results(backend=...)``.

    Takes a URL and settings, as ``Backend.from_url`` does, or an open backend. An ``encoder``,
    or a global one of the application's, writes in place of the backend's serializer. With a
    ``heartbeat``, such as 30, and ``TrackStarted``, ``fail_stuck()`` finds a dead worker's tasks.
    With ``tracking=False`` an outcome keeps neither the time of sending nor a failure's arguments.
    """

    def __init__(
        self,
        url: str | Backend | None = None,
        *,
        encoder: Encoder | None = None,
        heartbeat: Duration | None = None,
        tracking: bool = True,
        **settings: Unpack[OpenOptions],
    ) -> None:
        refuse_foreign_options(settings, _STOCK_OPTIONS)
        self._plain = open_backend(url, settings)
        #: In seconds, or None.
        self.heartbeat = check_heartbeat(self._plain, heartbeat)
        self.tracking = check_tracking(self._plain, tracking)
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
        """Return the task id of a message, which is its message id."""
        return getattr(message, "message_id", message)  # type: ignore[arg-type]

    def store_result(self, message: Message[Any], result: Any, ttl: int) -> None:
        """Record SUCCESS, or FAILURE if ``result`` cannot be stored. ``ttl`` is in milliseconds."""
        processing = _processing_of(message)
        if self._may_warn and processing is None and isinstance(message, MessageProxy):
            self._may_warn = False
            warn_of_idle_heartbeat("Dramatiq")
        skipped = processing is not None and processing.run is None
        # After message.fail() Dramatiq stores a result and then a failure, which must win.
        if not (skipped or getattr(message, "failed", False)):
            self._finish(message, SUCCESS, result, ttl)

    def store_exception(self, message: Message[Any], exception: Exception, ttl: int) -> None:
        """Record FAILURE, with the traceback. ``ttl`` is in milliseconds."""
        try:
            self._finish(message, FAILURE, exception, ttl)
        finally:
            _end_run(message)

    def _store(self, message_key: str, result: Any, ttl: int) -> None:
        """Record SUCCESS for code that calls the method under Dramatiq's own ``store_result``."""
        run = Run(self.backend.rb_engine, message_key, Role.WORKER)
        run_now(run.finish(SUCCESS, result, expires=ttl / 1000))
        _hold(run)

    def _finish(self, message: Message[Any], state: str, value: Any, ttl: int) -> None:
        processing = _processing_of(message)
        run = (processing and processing.run) or _new_run(self, message, Place.first())
        actor = processing.actor if processing else _actor_of(message)
        kept = None
        if state == FAILURE and self.tracking:
            kept = kept_arguments(actor and actor.fn, message.args, message.kwargs, message.options)
        run_now(run.finish(state, value, expires=_lifetime(message, actor, ttl), message=kept))
        _hold(run)

    def get_result(
        self, message: Message[Any] | str, *, block: bool = False, timeout: int | None = None
    ) -> Any:
        """Return the result of a message or a message id. ``timeout`` is in milliseconds.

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
        options, processing = message.options, _processing_of(message)
        is_retry = options.get("retries") and "traceback" in options
        if is_retry and processing and (run := processing.run):
            options[_PLACE] = run.place.next().to_text()
            keeps_error = journals_unasked(results.backend) or None
            run_now(run.retry_after(processing.error, (delay or 0) / 1000, history=keeps_error))
            return
        # Dramatiq sends a message once more at the end of its delay. Any other is sent anew.
        was_delayed = options.pop(_DELAYED, False)
        place = Place.from_text(options.get(_PLACE)) if was_delayed else Place.first()
        options[_PLACE] = place.to_text()
        _record_waiting(results, message, place, RETRY if is_retry else PENDING, delay)

    def before_delay_message(self, broker: Broker, message: MessageProxy) -> None:
        """Mark a message that waits out its delay, so that it keeps its place in its series."""
        if _PLACE in message.options:
            message.options[_DELAYED] = True

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        """Record the start. If the store is down, the actor runs all the same."""
        if last := _processing.get():  # the broker failed before that one's end
            _end_run(last.message)
        if not (results := _results_for(broker, message)):
            return
        place = Place.from_text(message.options.get(_PLACE))
        run = _new_run(results, message, place, lease_terms(results.heartbeat, results.tracking))
        _processing.set(processing := _Processing(message, actor=_actor_of(message, broker)))
        if not run_now(run.start(codec=run.engine.root.codec)):
            run.end()
            raise SkipMessage("it was revoked")
        processing.run = run
        make_current(run)

    def after_process_message(
        self,
        broker: Broker,
        message: MessageProxy,
        *,
        result: Any = None,
        exception: BaseException | None = None,
    ) -> None:
        """Keep the actor's error for its RETRY, and end the pipeline of a cancelled message."""
        if processing := _processing_of(message):
            processing.error = exception
            if processing.run and "pipe_target" in message.options:
                head = run_now(processing.run.standing.look(BLOCKING))
                if head and head.state == REVOKED:
                    del message.options["pipe_target"]

    def before_ack(self, broker: Broker, message: MessageProxy) -> None:
        """End the run. That of a message which has failed ends once its failure is stored."""
        _end_run(message)


def _new_run(
    results: DramatiqBackend,
    message: Any,
    place: Place,
    lease: Mapping[str, Any] | None = None,
    **fields: Any,
) -> Run:
    if results.tracking and "worker" not in fields:
        fields["created_at"] = message.message_timestamp * 1000
    return Run(
        results.backend.rb_engine,
        results.build_message_key(message),
        Role.WORKER,
        name=message.actor_name,
        extra={"queue": q_name(message.queue_name)},
        place=place,
        attempt=message.options.get("retries", 0) + 1,
        fields={"tags": tags_in(message.options), **fields},
        **(lease or {}),
    )


def _actor_of(message: Any, broker: Broker | None = None) -> Any:
    broker = broker or dramatiq.broker.global_broker  # get_broker() would make one
    return broker and broker.actors.get(message.actor_name)


def _lifetime(message: Any, actor: Any, ttl: int) -> Wanted:
    """Return an outcome's lifetime. The middleware's ``result_ttl`` gives way to the rules."""
    if ttl is DEFAULT_RESULT_TTL:  # Dramatiq passes this very object only where nobody has set one
        return DEFAULT
    is_set = "result_ttl" in message.options or (actor and "result_ttl" in actor.options)
    seconds = ttl and ttl / 1000
    return seconds if is_set else Fallback(parsing.lifetime(seconds))


def _hold(run: Run) -> None:
    """Put off the acknowledgement for as long as an outcome's only copy is in a default spool."""
    if run.standing.is_spooled and (spool := spool_of(run.engine)):
        spool.hold(run.task_id)


def _record_waiting(
    results: DramatiqBackend, message: Any, place: Place, state: str, delay: int | None
) -> None:
    """Store PENDING or RETRY for a message that is being sent, as the attempt before its own."""
    sender = _new_run(results, message, place.previous(), worker=None)
    # No encoder writes what holds no data, so that the command line can end such a task.
    engine = sender.engine
    never = engine.settings.final_states | CANCELLED_STATES | {RETRY}
    extra = sender.extra | ({"countdown": delay / 1000} if delay else {})
    try:
        write = sender.write(
            state,
            extra=extra,
            expires=past(sender.lifetime(state), (delay or 0) / 1000),
            if_absent=state == PENDING,
            never=never,
            codec=engine.root.codec,
        )
        run_now(write)
    except BackendStoreError as exc:
        logger.warning("%s; the task is sent all the same", exc)


def _processing_of(message: Any) -> _Processing | None:
    """Find a message by its id, since Dramatiq sends a copy of one that it retries."""
    processing = _processing.get()
    return (
        processing if processing and processing.message.message_id == message.message_id else None
    )


def _end_run(message: Any) -> None:
    processing = _processing.get()
    if processing and processing.message is message:
        _processing.set(None)
        processing.error = None  # its traceback holds the actor's locals, which may hold the run
        if processing.run:
            leave_current(processing.run)
            run_now(processing.run.end_now())


def _results_for(broker: Broker, message: Any) -> DramatiqBackend | None:
    actor = broker.actors.get(message.actor_name)
    options = {**(actor.options if actor else {}), **message.options}
    for results in broker.middleware:
        if not (isinstance(results, Results) and isinstance(results.backend, DramatiqBackend)):
            continue
        if options.get("store_results", results.store_results):
            return results.backend
    return None


def _failure(error: Exception) -> ResultFailure:
    about = outline(error)
    name, text = about["type"].rpartition(".")[2], about["message"]
    return ResultFailure(f"actor raised {name}: {text}", name, text)  # type: ignore[no-untyped-call]
