"""``TieredBackend``: the tiers layer, with the settings and the hooks of a ``Backend``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack, cast

from result_backends._core.engine import Engine
from result_backends._core.hook_store import HookStore
from result_backends._core.store import Extras, Store, Traits, forward
from result_backends._layers import with_offload
from result_backends._layers.tiers import Tiers
from result_backends._services.spool import attach_spool, with_backlog
from result_backends.backend import Backend, engine_of
from result_backends.errors import ConfigurationError
from result_backends.meta import Duration, Health
from result_backends.records import Record
from result_backends.settings import BackendOptions, canonical

__all__ = ["TieredBackend"]

_CONNECTION_SETTINGS = {
    "attempt_timeout",
    "create_schema",
    "driver_options",
    "namespace",
    "password",
}
#: Carries ``fresh`` through a subclass's ``_read``, which has no such argument.
_fresh = ContextVar("fresh", default=False)


def _freshly(
    read: Callable[[Sequence[str]], Iterable[Record]], task_ids: Sequence[str]
) -> list[Record]:
    context = copy_context()
    context.run(_fresh.set, True)
    return context.run(lambda: list(read(task_ids)))


class _TieredHooks(HookStore):
    """Calls go through the backend's hooks, which a subclass may override, and on to the layer.

    What no hook can express comes from the layer directly.
    """

    def __init__(self, backend: TieredBackend, tiers: Tiers) -> None:
        super().__init__(backend)
        self.tiers = tiers

    @cached_property
    def traits(self) -> Traits:
        finds = HookStore(self._backend).traits.finds
        return replace(self.tiers.traits, name=self._backend.store_name, finds=finds)

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return _freshly(super().read, task_ids) if fresh else super().read(task_ids)

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return _freshly(super().heads, task_ids) if fresh else super().heads(task_ids)

    def describe(self, error: BaseException) -> str:
        return self.tiers.describe(error)

    def address(self) -> str | None:
        return self.tiers.inner.address()


def _to_layer(method: str) -> Any:
    return forward(f"__engine__.hooks.tiers.{method}")


class TieredBackend(Backend):
    """Reads come from ``hot`` where they can, and ``durable`` holds the truth.

    Its settings are the durable tier's, with any keywords on top. Of the hot tier's, ``expires``
    is how long it keeps a final record.
    """

    store_name = "tiered"

    def __init__(self, hot: Backend, durable: Backend, **settings: Unpack[BackendOptions]) -> None:
        if not (isinstance(hot, Backend) and isinstance(durable, Backend)):
            raise ConfigurationError("TieredBackend takes two backends; for URLs use from_url")
        if isinstance(hot, TieredBackend) or isinstance(durable, TieredBackend):
            raise ConfigurationError("a tier cannot itself have tiers; the most is hot;durable")
        # Without a tier's own offload. The pair has that, so that the hot tier holds pointers.
        front, back = (cast("Store", engine_of(tier).hooks) for tier in (hot, durable))
        if front.traits.place == back.traits.place:
            raise ConfigurationError("the hot and the durable tier are the same store")
        names = set(map(canonical, settings))
        if misplaced := names & _CONNECTION_SETTINGS:
            raise ConfigurationError(f"give {min(misplaced)} to the tier that it is meant for")
        super().__init__(None, **settings)
        if (
            "offload" in names
            and self.settings.max_result_bytes > durable.settings.max_result_bytes
        ):
            names.add("max_result_bytes")  # whose default is higher with offload
        merged = replace(durable.settings, **{name: getattr(self.settings, name) for name in names})
        self.hot, self.durable = hot, durable
        self.__given = settings
        self.__tiers = Tiers(front, hot.settings, back, lambda: self.settings)
        self.__extras__ = Extras(
            leases=back.traits.leases,
            journal=back if back.traits.journal else None,
            heads=lambda task_ids: self.__tiers.heads(task_ids, _fresh.get()),
            tags=back.traits.tags,
            finder=self.__tiers if back.traits.finds else None,
            migrate=back.migrate,
        )
        hooks = _TieredHooks(self, self.__tiers)
        self.__engine__ = Engine(with_offload(hooks, merged), hooks, merged)
        attach_spool(self.__engine__)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), self.hot, self.durable, **self.__given), ()

    @property
    def capabilities(self) -> frozenset[str]:
        """The durable tier's, and ``"push"`` if either tier has it."""
        return self.__tiers.traits.capabilities

    def as_uri(self) -> str:
        """Both tiers' URLs, without their passwords."""
        return self.__tiers.uri()

    def health(self, timeout: Duration = 2.0) -> Health:
        """Check both tiers. Degraded if only the hot one fails, as reads and writes still work."""
        with self.__engine__.traced("health"):
            return with_backlog(
                self.__tiers.health(timeout, self.__engine__.store), self.__engine__
            )

    def _read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        return self.__tiers.read(task_ids, _fresh.get())

    _write = _to_layer("write")
    _delete = _to_layer("delete")
    _scan = _to_layer("scan")
    _list = _to_layer("list")
    _count = _to_layer("count")
    _purge = _to_layer("purge")
    _count_expired = _to_layer("count_expired")
    _subscribe = _to_layer("subscribe")
    _group_add = _to_layer("group_add")
    _group_count = _to_layer("group_count")
    _group_read = _to_layer("group_read")
    _group_drop = _to_layer("group_drop")
    _shard = _to_layer("shard")
    _ping = _to_layer("ping")

    def _close(self) -> None:
        # Through the backends, so that waits on either tier end too.
        self.hot.close()
        self.durable.close()

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        """Whether the tier that raised ``exc`` calls it transient."""
        return self.__tiers.classify(exc).transient

    def retry_after(self, exc: Exception) -> float | None:
        """The seconds that the tier's server asked us to wait."""
        return self.__tiers.classify(exc).retry_after

    def on_connection_error(self, exc: Exception) -> None:
        """Drop the broken connections of the tier that raised ``exc``."""
        self.__tiers.reset(exc)

    def _is_connection_error(self, exc: Exception) -> bool:
        return self.__tiers.classify(exc).broken

    def _may_have_landed(self, exc: Exception) -> bool:
        return self.__tiers.classify(exc).outcome_unknown
