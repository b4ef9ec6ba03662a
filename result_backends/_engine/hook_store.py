"""``HookStore``: a ``Backend``'s hooks as a ``Store``. No other code calls a hook."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from result_backends._engine.address import address_of, anchored
from result_backends._engine.describing import describe, secrets_in
from result_backends._engine.hooks import Hooks
from result_backends._engine.store import Fault, Journal, Traits, forward
from result_backends._model import Change, Draft, Record, finished
from result_backends.errors import lacks_journal
from result_backends.settings import Reader

#: The function behind each hook that ``finishing`` has made.
_drafts_of: dict[object, Callable[..., Iterable[Draft]]] = {}
#: A store declares a capability by implementing one of these hooks.
_CAPABILITIES = {
    "_scan": "listing",
    "_list": "listing",
    "_subscribe": "push",
    "_group_add": "groups",
}


def _own(backend: Hooks, name: str) -> Callable[..., Any] | None:
    """The backend's hook of that name, unless it is the default."""
    hook: Callable[..., Any] = getattr(backend, name)
    return None if getattr(hook, "__func__", None) is getattr(Hooks, name) else hook


def implemented_capabilities(backend: Hooks) -> frozenset[str]:
    by_hooks = {name for hook, name in _CAPABILITIES.items() if _own(backend, hook)}
    declared = {name for name in ("leases", "journal", "tags") if getattr(backend.__extras__, name)}
    return frozenset(by_hooks | declared)


def _is_built_in(backend: Hooks, hook: str) -> bool:
    """If not, a subclass is changing what is read, and no read may go around it."""
    return str(getattr(getattr(backend, hook), "__module__", "")).startswith("result_backends.")


def finishing(
    drafts: Callable[[Any, Sequence[str]], Iterable[Draft]],
) -> Callable[..., list[Record]]:
    """The hook ``_read``, for a store that reads drafts.

    A ``TaskMeta`` gets them unfinished, unless somebody has replaced that hook.
    """

    def _read(self: Hooks, task_ids: Sequence[str]) -> list[Record]:
        return list(map(finished, drafts(self, task_ids)))

    _drafts_of[_read] = drafts
    return _read


def store_settings(cls: type[Hooks]) -> Mapping[str, Reader]:
    return cls._store_settings


class HookStore:
    """``from_url`` says whether ``backend.url`` was given, or is only a placeholder."""

    def __init__(self, backend: Hooks, from_url: bool = False) -> None:
        self._backend = backend
        self._from_url = from_url
        self._url = anchored(backend.url)

    @cached_property
    def traits(self) -> Traits:
        """Read on first use, because a subclass's constructor may still be setting them."""
        backend = self._backend
        shareable = backend._shareable  # noqa: SLF001 (a hook)
        scans = _own(backend, "_scan") is not None
        return Traits(
            name=backend.store_name,
            listing="index" if _own(backend, "_list") else "scan" if scans else None,
            counts=_own(backend, "_count") is not None,
            purges=_own(backend, "_purge") is not None,
            push="push" in backend.capabilities,
            groups="groups" in backend.capabilities,
            leases=backend.__extras__.leases,
            journal=backend.__extras__.journal is not None,
            tags=backend.__extras__.tags,
            finds=backend.__extras__.finder is not None
            and all(_is_built_in(backend, hook) for hook in ("_list", "_scan", "_count")),
            sharded=self.shard("any id") is not None,
            read_batch=backend._read_batch,  # noqa: SLF001 (a hook)
            write_batch=backend._write_batch,  # noqa: SLF001 (a hook)
            shareable=shareable,
            place=self._place(shareable),
            secrets=secrets_in(backend.url, backend.settings),
        )

    def _place(self, shareable: bool) -> Hashable:
        url = self._backend.url
        named = shareable or (url.scheme == "memory" and (url.hosts or url.path))
        if not (self._from_url and named):
            return id(self._backend)
        return url.scheme, url.hosts, url.path, self._backend.settings.namespace

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        return self._backend._write(changes)  # noqa: SLF001 (a hook)

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return self._backend._read(task_ids)  # noqa: SLF001 (a hook)

    def drafts(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Draft]:
        read: Any = self._backend._read  # noqa: SLF001 (a hook)
        drafts = _drafts_of.get(getattr(read, "__func__", None))
        return drafts(read.__self__, task_ids) if drafts else self.read(task_ids, fresh)

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        heads = self._backend.__extras__.heads
        if heads and _is_built_in(self._backend, "_read"):
            return heads(task_ids)
        return self.read(task_ids, fresh)

    def migrate(self, apply: bool) -> Sequence[str]:
        migrate = self._backend.__extras__.migrate
        return migrate(apply) if migrate else []

    def risks(self) -> Sequence[str]:
        risks = self._backend.__extras__.risks
        return risks() if risks else []

    def cache_risks(self) -> Sequence[str]:
        risks = self._backend.__extras__.cache_risks
        return risks() if risks else []

    @property
    def _journal(self) -> Journal:
        if (journal := self._backend.__extras__.journal) is None:
            raise lacks_journal(self._backend.store_name)
        return journal

    append = forward("_journal.append")
    tips = forward("_journal.tips")
    entries = forward("_journal.entries")
    restore = forward("_journal.restore")
    find = forward("_backend.__extras__.finder.find")
    tally = forward("_backend.__extras__.finder.tally")
    delete = forward("_backend._delete")
    scan = forward("_backend._scan")
    list = forward("_backend._list")
    count = forward("_backend._count")
    purge = forward("_backend._purge")
    count_expired = forward("_backend._count_expired")
    subscribe = forward("_backend._subscribe")
    group_add = forward("_backend._group_add")
    group_count = forward("_backend._group_count")
    group_read = forward("_backend._group_read")
    group_drop = forward("_backend._group_drop")
    shard = forward("_backend._shard")
    ping = forward("_backend._ping")
    close = forward("_backend._close")
    reset = forward("_backend.on_connection_error")
    uri = forward("_backend.as_uri")

    def address(self) -> str | None:
        backend, known = self._backend, self._from_url and self.traits.shareable
        return address_of(self._url, backend.settings) if known else None

    def classify(self, error: Exception) -> Fault:
        backend = self._backend
        transient = backend.exception_safe_to_retry(error)
        broken = backend._is_connection_error(error)  # noqa: SLF001 (a hook)
        outcome_unknown = backend._may_have_landed(error)  # noqa: SLF001 (a hook)
        retry_after = backend.retry_after(error) if transient or broken else None
        return Fault(transient, broken, outcome_unknown, retry_after)

    def describe(self, error: BaseException) -> str:
        return describe(error, self.traits.secrets, self._backend.settings.namespace)

    # The engine's RetryHooks.

    def own_ensure(self) -> Callable[..., Any] | None:
        ensure = self._backend.ensure  # not through _own, as every call asks this
        return None if getattr(ensure, "__func__", None) is Hooks.ensure else ensure

    def own_sleep(self) -> Callable[[float], object] | None:
        return _own(self._backend, "_sleep")
