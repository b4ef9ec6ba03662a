"""``HookStore``: a backend's hooks as a ``Store``. This is the only module that calls them."""

# ruff: noqa: SLF001 (the private names here are the documented hooks)

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from result_backends._engine.address import address_of, anchored, login_of
from result_backends._engine.describing import describe, secrets_in
from result_backends._engine.hooks import Hooks
from result_backends._engine.store import (
    SAME_TIME,
    DeleteCall,
    Expiry,
    Fault,
    Groups,
    Journal,
    Schema,
    Searcher,
    Skew,
    Subscription,
    Traits,
)
from result_backends._model import DELETED, Change, Record
from result_backends._runtime import clock
from result_backends.settings import Reader

_ANY_SKEW = 2**62
#: A store declares a capability by implementing one of these hooks.
_CAPABILITIES = {
    "_scan": "listing",
    "_list": "listing",
    "_subscribe": "push",
    "_group_add": "groups",
    "_open_journal": "journal",
}


def _overrides(backend: Hooks, hook: str) -> bool:
    return getattr(getattr(backend, hook), "__func__", None) is not getattr(Hooks, hook)


def implemented_capabilities(backend: Hooks) -> frozenset[str]:
    """Return the capabilities that a backend's hooks declare."""
    by_hooks = {name for hook, name in _CAPABILITIES.items() if _overrides(backend, hook)}
    return frozenset(by_hooks | {"leases", "tags"} if backend._whole_records else by_hooks)


def store_settings(cls: type[Hooks]) -> Mapping[str, Reader]:
    return cls._store_settings


class OwnRetries:
    """Finds a subclass's replacements for the retry loop and for its sleep."""

    def __init__(self, backend: Hooks) -> None:
        self._backend = backend

    def own_ensure(self) -> Callable[..., Any] | None:
        ensure = self._backend.ensure  # every call asks for this, so it avoids _overrides
        return None if getattr(ensure, "__func__", None) is Hooks.ensure else ensure

    def own_sleep(self) -> Callable[[float], object] | None:
        return self._backend._sleep if _overrides(self._backend, "_sleep") else None


class HookStore:
    """Answers each method of ``Store`` with a backend's hook.

    The traits and the parts are found on first use, since a subclass's constructor may still be
    setting them up. ``from_url`` says whether ``backend.url`` was given, or is a placeholder.
    """

    def __init__(self, backend: Hooks, from_url: bool = False) -> None:
        self._backend = backend
        self._from_url = from_url
        self._url = anchored(backend.url)

    @cached_property
    def traits(self) -> Traits:
        backend = self._backend
        return Traits(
            name=backend.store_name,
            whole_records=backend._whole_records,
            tombstones=backend._tombstones,
            sharded=self.shard("any id") is not None,
            read_batch=backend._read_batch,
            write_batch=backend._write_batch,
            shareable=backend._shareable,
            place=self._place(),
            secrets=secrets_in(backend.url, backend.settings),
            login=login_of(backend.url, backend.settings) if self._from_url else "",
        )

    def _place(self) -> Hashable:
        url = self._backend.url
        named = self._backend._shareable or (url.scheme == "memory" and (url.hosts or url.path))
        if not (self._from_url and named):
            return id(self._backend)
        return url.scheme, url.hosts, url.path, self._backend.settings.namespace

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        return self._backend._write(changes)

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self._backend._read(task_ids)

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self._backend._read_heads(task_ids)

    def tombstones(self, task_ids: Sequence[str]) -> Iterable[Record]:
        return [head for head in self.heads(task_ids) if head.state == DELETED]

    def delete(self, task_ids: Sequence[str], call: DeleteCall) -> None:
        self._backend._delete(task_ids)

    def skew(self, task_id: str, may_ask: bool = True) -> Skew | None:
        if not (may_ask and self.traits.whole_records):  # no other record can keep the store's time
            return None
        started, least, most = clock.monotonic(), -_ANY_SKEW, _ANY_SKEW
        for _ in range(2):  # the first answer may have waited for a connection, and so say little
            asked_at = clock.now()
            if (shown := self._backend._server_time(task_id)) is None:
                return None
            (earliest, latest), answered_at = shown, clock.now()
            least, most = max(least, earliest - answered_at), min(most, latest - asked_at)
            is_late = clock.monotonic() - started > self._backend.settings.attempt_timeout / 4
            if is_late or answered_at - asked_at <= SAME_TIME + latest - earliest:
                break
        behind = max(least, min(0, most))
        return Skew(behind if abs(behind) > SAME_TIME else 0, abs(most - least))

    def ping(self) -> None:
        self._backend._ping()

    def close(self) -> None:
        self._backend._close()

    def classify(self, error: Exception) -> Fault:
        backend = self._backend
        transient = backend.exception_safe_to_retry(error)
        broken = backend._is_connection_error(error)
        retry_after = backend.retry_after(error) if transient or broken else None
        return Fault(transient, broken, backend._may_have_landed(error), retry_after)

    def reset(self, error: Exception) -> None:
        self._backend.on_connection_error(error)

    def describe(self, error: BaseException) -> str:
        return describe(error, self.traits.secrets, self._backend.settings.namespace)

    def shard(self, task_id: str) -> Hashable:
        return self._backend._shard(task_id)

    def risks(self, as_cache: bool = False) -> Sequence[str]:
        return self._backend._server_risks(as_cache)

    def uri(self) -> str:
        return self._backend.as_uri()

    def address(self) -> str | None:
        known = self._from_url and self.traits.shareable
        return address_of(self._url, self._backend.settings) if known else None

    # The optional parts.

    def _hook(self, name: str) -> Callable[..., Any]:
        """Return a function that looks the hook up at each call, so that a test may replace it."""
        return lambda *args: getattr(self._backend, name)(*args)

    @cached_property
    def search(self) -> Searcher | None:
        scan, listing, count = (
            self._hook(name) if _overrides(self._backend, name) else None
            for name in ("_scan", "_list", "_count")
        )
        if not (scan or listing):
            return None
        return Searcher(scan, listing, count, self._backend._open_finder(), self._hook("_workflow"))

    @cached_property
    def journal(self) -> Journal | None:
        return self._backend._open_journal()

    @cached_property
    def groups(self) -> Groups | None:
        hooks = map(self._hook, ["_group_add", "_group_count", "_group_read", "_group_drop"])
        return Groups(*hooks) if "groups" in self._backend.capabilities else None

    @cached_property
    def push(self) -> Callable[[], Subscription] | None:
        return self._hook("_subscribe") if "push" in self._backend.capabilities else None

    @cached_property
    def expiry(self) -> Expiry | None:
        hooks = map(self._hook, ["_purge", "_count_expired"])
        return Expiry(*hooks) if _overrides(self._backend, "_purge") else None

    @cached_property
    def schema(self) -> Schema | None:
        return self._backend._open_schema()
