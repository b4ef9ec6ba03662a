"""``Backend``: the calls that every store answers alike."""

from __future__ import annotations

import os
import pkgutil
import traceback as tracebacks
from collections.abc import Generator, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Self, TypedDict, Unpack, cast

from result_backends import upkeep, urls, waiting
from result_backends.calls import Call
from result_backends.celery_names import from_celery_names
from result_backends.errors import ConfigurationError
from result_backends.meta import DEFAULT, Duration, Expires, Health, Page, TaskMeta, Write
from result_backends.operations import Operations, check_ids
from result_backends.process import PerProcess
from result_backends.records import FAILURE, RETRY, REVOKED, STARTED, SUCCESS, Change, check_id
from result_backends.schemes import TIERED, store_class
from result_backends.settings import overridden_by_query
from result_backends.watcher import Watcher

URL_VARIABLE = "RESULT_BACKEND_URL"
DEFAULT_URL = "sqlite:///results.db"


class WriteOptions(TypedDict, total=False):
    """The keywords of ``store_result``."""

    name: str | None
    extra: Mapping[str, Any] | None
    expires: Expires
    if_absent: bool
    if_state: str | Iterable[str] | None


def format_traceback(exc: object, given: str | None) -> str | None:
    if given is None and isinstance(exc, BaseException) and exc.__traceback__ is not None:
        return "".join(tracebacks.format_exception(exc))
    return given


def tiers_of(url: str | None) -> list[urls.URL]:
    if url is None:
        url = os.environ.get(URL_VARIABLE, "").strip() or DEFAULT_URL
    return urls.parse_tiers(url)


class Backend(Operations):
    """Keeps the state and result of tasks. Safe for threads and fork.

    Open one with ``Backend.from_url``. To add a store, subclass this and implement ``_write``,
    ``_read`` and ``_delete``.
    """

    def __init__(self, url: str | urls.URL | None = None, **settings: Any) -> None:
        super().__init__(url, **settings)
        self._watcher = PerProcess(partial(Watcher, self))

    @staticmethod
    def from_url(url: str | None = None, **settings: Any) -> Backend:
        """The backend that ``url`` names. Does no I/O. Keywords win over the URL's query.

        With no URL: ``$RESULT_BACKEND_URL``, or else ``sqlite:///results.db``.
        """
        return open_tiers(tiers_of(url), settings)

    @staticmethod
    def from_config(config: Mapping[str, Any], **settings: Any) -> Backend:
        """The backend that a mapping with Celery's names describes.

        The query of its ``result_backend`` URL wins over the mapping, and keywords over both.
        """
        if not isinstance(config, Mapping):
            raise ConfigurationError("from_config takes a mapping; for a URL use from_url")
        config = {str(key).lower().removeprefix("celery_"): item for key, item in config.items()}
        tiers = tiers_of(config.get("result_backend", config.get("result_backend_url")))
        given = overridden_by_query(from_celery_names(config, tiers), tiers[-1])
        return open_tiers(tiers, {**given, **settings})

    def store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        *,
        name: str | None = None,
        extra: Mapping[str, Any] | None = None,
        expires: Expires = DEFAULT,
        if_absent: bool = False,
        if_state: str | Iterable[str] | None = None,
    ) -> bool:
        """One atomic write. Returns False if it was refused.

        A write is refused over a final state, with ``if_absent`` over any record, and with
        ``if_state`` unless the task's status is that state or one of those states.
        """
        change = self._prepare(
            task_id, result, state, traceback, name, extra, expires, if_absent, if_state
        )
        return self._commit_one(change, Call(self, "store_result"))

    def mark_as_started(
        self, task_id: str, result: Any = None, **options: Unpack[WriteOptions]
    ) -> bool:
        return self.store_result(task_id, result, STARTED, **options)

    def mark_as_done(
        self, task_id: str, result: Any = None, **options: Unpack[WriteOptions]
    ) -> bool:
        return self.store_result(task_id, result, SUCCESS, **options)

    def mark_as_failure(
        self, task_id: str, exc: Any, traceback: str | None = None, **options: Unpack[WriteOptions]
    ) -> bool:
        """Store FAILURE. The traceback defaults to the exception's own."""
        return self.store_result(task_id, exc, FAILURE, format_traceback(exc, traceback), **options)

    def mark_as_retry(
        self,
        task_id: str,
        exc: Any = None,
        traceback: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> bool:
        return self.store_result(task_id, exc, RETRY, format_traceback(exc, traceback), **options)

    def mark_as_revoked(
        self, task_id: str, reason: str | None = None, **options: Unpack[WriteOptions]
    ) -> bool:
        return self.store_result(task_id, reason, REVOKED, **options)

    def store_many(self, writes: Iterable[Write]) -> list[bool]:
        """Many writes, each atomic by itself; those to one id apply in order.

        All are encoded before any is sent. An error from the store carries ``outcomes``.
        """
        return self._commit(list(map(self._prepare_write, writes)), Call(self, "store_many"))

    def _prepare_write(self, write: Write) -> Change:
        if not isinstance(write, Write):
            raise TypeError(f"store_many takes Write objects, not {type(write).__name__}")
        return self._prepare(**vars(write))

    def get_task_meta(self, task_id: str) -> TaskMeta:
        """The task's state. An unknown or expired id is PENDING, with ``exists`` False."""
        task_id = check_id(task_id)
        return self._meta(task_id, self._fetch_one(task_id, Call(self, "get_task_meta")))

    def get_many(self, task_ids: Iterable[str]) -> dict[str, TaskMeta]:
        """A meta for every id, in the order given."""
        ids = check_ids(task_ids)
        return self._metas(ids, self._fetch(ids, Call(self, "get_many")))

    def forget(self, task_id: str) -> None:
        """Delete the record, final or not, so that the id can be used again."""
        self._run("forget", self._delete, [check_id(task_id)])

    def wait(self, task_id: str, timeout: Duration | None = None) -> TaskMeta:
        """Block until the task is ready, or raise ``WaitTimeout``."""
        (meta,) = self.as_completed([task_id], timeout)
        return meta

    def as_completed(
        self, task_ids: Iterable[str], timeout: Duration | None = None
    ) -> Generator[TaskMeta, None, None]:
        """Each distinct task once it is ready. ``timeout`` is for all of them, from this call."""
        return self._readings(check_ids(task_ids), timeout, follow=False)

    def watch(
        self, task_id: str, timeout: Duration | None = None
    ) -> Generator[TaskMeta, None, None]:
        """Each change that is seen, up to the ready state. Quick changes may be missed."""
        return self._readings([check_id(task_id)], timeout, follow=True)

    def _readings(
        self, task_ids: list[str], timeout: Duration | None, follow: bool
    ) -> Generator[TaskMeta, None, None]:
        wait = waiting.Wait(self, task_ids, timeout, follow)
        return cast("Generator[TaskMeta, None, None]", waiting.run(wait, self._watcher.get))

    def list_tasks(
        self,
        *,
        state: str | Iterable[str] | None = None,
        name: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page:
        """Tasks with ``since <= created_at < until``, newest first. A naive time is UTC."""
        return upkeep.list_tasks(self, state, name, since, until, limit, cursor)

    def count_by_state(self) -> dict[str, int]:
        return upkeep.count_by_state(self)

    def fail_stuck(
        self, older_than: Duration, states: str | Iterable[str] = (STARTED,)
    ) -> list[str]:
        """Fail tasks not updated for that long, each only if still unchanged. Returns their ids."""
        return upkeep.fail_stuck(self, older_than, states)

    def purge_expired(self) -> int:
        """Remove expired records that the store still holds, in batches. Returns how many."""
        return upkeep.purge_expired(self)

    def health(self, timeout: Duration = 2.0) -> Health:
        """One round trip without retries. Reports a fault instead of raising it."""
        return upkeep.check_health(self, timeout)()

    def close(self) -> None:
        """End any waits and close this process's connections. A later call reconnects."""
        if watcher := self._watcher.pop():
            watcher.close()
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._given_url is None or not self._shareable:
            raise TypeError(
                f"{self!r} cannot be sent to another process. Open it from the URL of a server "
                "or a file."
            )
        return partial(type(self), self._given_url, **self._given_settings), ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.as_uri()}>"


def open_tiers(tiers: list[urls.URL], settings: Mapping[str, Any]) -> Backend:
    if len(tiers) > 2:
        raise ConfigurationError(f"the URL names {len(tiers)} stores; the most is hot;durable")
    if len(tiers) == 2:
        backend: Backend = pkgutil.resolve_name(TIERED)._from_urls(*tiers, settings)
    else:
        backend = store_class(tiers[0].scheme)(tiers[0], **settings)
    return backend
