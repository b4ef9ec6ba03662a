"""A result backend for Dramatiq."""

from __future__ import annotations

from typing import Any, Unpack

from result_backends._kit import WorkerRecorder, error_of, open_backend, run_now
from result_backends.backend import Backend
from result_backends.errors import RemoteError, WaitTimeout, missing_driver
from result_backends.meta import DEFAULT
from result_backends.settings import OpenOptions

try:
    from dramatiq import Message
    from dramatiq.results import ResultBackend, ResultFailure, ResultMissing, ResultTimeout
    from dramatiq.results.backend import DEFAULT_TIMEOUT
    from dramatiq.results.middleware import DEFAULT_RESULT_TTL
except ModuleNotFoundError as exc:
    raise missing_driver("dramatiq", "dramatiq") from exc

__all__ = ["DramatiqBackend"]


class DramatiqBackend(ResultBackend):
    """Keeps each message's outcome under its message id. Pass it to ``Results(backend=...)``.

    Takes a URL and settings, as ``Backend.from_url`` does, or an open backend.
    """

    def __init__(self, url: str | Backend | None = None, **settings: Unpack[OpenOptions]) -> None:
        #: The store underneath, for listings, health and the rest.
        self.backend = open_backend(url, settings)
        super().__init__(namespace=self.backend.settings.namespace)

    def build_message_key(self, message: Message[Any] | str) -> str:
        """The task id of a message, which is its message id."""
        return getattr(message, "message_id", message)  # type: ignore[arg-type]

    def store_result(self, message: Message[Any], result: Any, ttl: int) -> None:
        """Record SUCCESS, or FAILURE if ``result`` cannot be stored. ``ttl`` is in milliseconds."""
        # After message.fail() Dramatiq stores a result and then a failure, which must win.
        if not getattr(message, "failed", False):
            run_now(self._recorder(message, ttl).succeeded(result))

    def store_exception(self, message: Message[Any], exception: Exception, ttl: int) -> None:
        """Record FAILURE, with the traceback. ``ttl`` is in milliseconds."""
        run_now(self._recorder(message, ttl).failed(exception))

    def _recorder(self, message: Message[Any], ttl: int) -> WorkerRecorder:
        return WorkerRecorder(
            self.backend,
            message.message_id,
            name=message.actor_name,
            extra={"queue": message.queue_name},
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


def _failure(error: Exception) -> ResultFailure:
    if isinstance(error, RemoteError):
        name, text = error.name.rpartition(".")[2], error.message
    else:
        name, text = type(error).__name__, str(error)
    return ResultFailure(f"actor raised {name}: {text}", name, text)  # type: ignore[no-untyped-call]
