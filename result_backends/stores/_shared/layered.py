"""``LayeredBackend``: a layer, with the settings and the hooks of a ``Backend``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import cached_property
from typing import Any

from result_backends._engine.engine import Engine
from result_backends._engine.hook_store import HookStore
from result_backends._engine.layers import with_offload
from result_backends._engine.store import Extras, Store, Traits, forward
from result_backends._model import Record
from result_backends._spool import attach_spool
from result_backends.backend import Backend
from result_backends.settings import Settings

#: Carries ``fresh`` through a subclass's ``_read``, which has no such argument.
_fresh = ContextVar("fresh", default=False)


def _freshly(
    read: Callable[[Sequence[str]], Iterable[Record]], task_ids: Sequence[str]
) -> list[Record]:
    context = copy_context()
    context.run(_fresh.set, True)
    return context.run(lambda: list(read(task_ids)))


class _LayerHooks(HookStore):
    """Calls go through the backend's hooks, which a subclass may override, and on to the layer.

    What no hook can express comes from the layer directly.
    """

    @property
    def _layer(self) -> Store:
        assert isinstance(self._backend, LayeredBackend)
        return self._backend.__layer__

    @cached_property
    def traits(self) -> Traits:
        finds = HookStore(self._backend).traits.finds
        return replace(self._layer.traits, name=self._backend.store_name, finds=finds)

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return _freshly(super().read, task_ids) if fresh else super().read(task_ids)

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        return _freshly(super().heads, task_ids) if fresh else super().heads(task_ids)

    describe = forward("_layer.describe")
    address = forward("_layer.address")


def _to_layer(method: str) -> Any:
    return forward(f"__layer__.{method}")


class LayeredBackend(Backend):
    """A subclass's constructor ends with ``stand_on``."""

    __layer__: Store

    @property
    def capabilities(self) -> frozenset[str]:
        """Those of the stores behind it."""
        return self.__layer__.traits.capabilities

    def _read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        return self.__layer__.read(task_ids, _fresh.get())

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
    _close = _to_layer("close")

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        """Whether the store that raised ``exc`` calls it transient."""
        return self.__layer__.classify(exc).transient

    def retry_after(self, exc: Exception) -> float | None:
        """The seconds that the store's server asked us to wait."""
        return self.__layer__.classify(exc).retry_after

    def on_connection_error(self, exc: Exception) -> None:
        """Drop the broken connections of the store that raised ``exc``."""
        self.__layer__.reset(exc)

    def _is_connection_error(self, exc: Exception) -> bool:
        return self.__layer__.classify(exc).broken

    def _may_have_landed(self, exc: Exception) -> bool:
        return self.__layer__.classify(exc).outcome_unknown


def stand_on(backend: LayeredBackend, layer: Store, settings: Settings) -> None:
    traits = layer.traits
    backend.__layer__ = layer
    backend.__extras__ = Extras(
        leases=traits.leases,
        journal=layer if traits.journal else None,
        heads=lambda task_ids: layer.heads(task_ids, _fresh.get()),
        tags=traits.tags,
        finder=layer if traits.finds else None,
        migrate=layer.migrate,
        risks=layer.risks,
    )
    hooks = _LayerHooks(backend)
    backend.__engine__ = Engine(with_offload(hooks, settings), hooks, settings)
    attach_spool(backend.__engine__)
