"""``LayeredBackend``: a ``Backend`` on a ``Store`` that wraps other backends' stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from result_backends._engine.engine import Engine
from result_backends._engine.hook_store import HookStore, OwnRetries
from result_backends._engine.hooks import Hooks
from result_backends._engine.layers import for_engine
from result_backends._engine.layers.layer import Layer
from result_backends._engine.store import DeleteCall, Fault, Store, Traits, capabilities_of
from result_backends._model import Change, Record, new_token
from result_backends._spool import attach_spool
from result_backends.backend import Backend
from result_backends.settings import Settings


class LayeredBackend(Backend):
    """Answers the hooks for records, connections and errors with a layer.

    A subclass may override those. Listing, groups and the other parts are the layer's own, so
    overriding one of their hooks is an error. A constructor ends with ``_rb_stand_on``.
    """

    _rb_layer: Store

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for hook in sorted(_UNUSED_HOOKS):
            if getattr(cls, hook) != getattr(Hooks, hook):
                raise TypeError(
                    f"{cls.__name__}.{hook} would never be used, since this kind of backend leaves "
                    "that to the store behind it. Override it in a subclass of that store."
                )

    def _rb_stand_on(self, layer: Store, settings: Settings) -> None:
        self._rb_layer = layer
        store = for_engine(_ThroughHooks(layer, self), settings)
        self.rb_engine = Engine(store, OwnRetries(self), settings)
        attach_spool(self.rb_engine)

    @property
    def capabilities(self) -> frozenset[str]:
        """The capabilities are those of the stores behind this backend."""
        return capabilities_of(self._rb_layer)

    def _write(self, changes: Sequence[Change]) -> Sequence[bool]:
        return self._rb_layer.write(changes)

    def _read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        return self._rb_layer.read(task_ids)

    def _read_heads(self, task_ids: Sequence[str]) -> Iterable[Record]:
        return self._rb_layer.heads(task_ids)

    def _delete(self, task_ids: Sequence[str]) -> None:
        self._rb_layer.delete(task_ids, DeleteCall(new_token()))

    def _ping(self) -> None:
        self._rb_layer.ping()

    def _close(self) -> None:
        self._rb_layer.close()

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        """Return whether the store that raised ``exc`` calls it transient."""
        return self._rb_layer.classify(exc).transient or super()._is_connection_error(exc)

    def retry_after(self, exc: Exception) -> float | None:
        """Return the seconds that the store's server asked us to wait."""
        return self._rb_layer.classify(exc).retry_after

    def on_connection_error(self, exc: Exception) -> None:
        """Drop the broken connections of the store that raised ``exc``."""
        self._rb_layer.reset(exc)

    def _is_connection_error(self, exc: Exception) -> bool:
        return self._rb_layer.classify(exc).broken or super()._is_connection_error(exc)

    def _may_have_landed(self, exc: Exception) -> bool:
        return self._rb_layer.classify(exc).outcome_unknown


_PRIVATE_HOOKS = {name for name in vars(Hooks) if name.startswith("_") and not name.endswith("_")}
_UNUSED_HOOKS = _PRIVATE_HOOKS - {*vars(LayeredBackend), "_sleep", "_store_settings"}


class _ThroughHooks(Layer):
    """Reaches a layer by way of its backend's hooks, so that a subclass's own are called."""

    def __init__(self, layer: Store, backend: LayeredBackend) -> None:
        super().__init__(layer)
        self._hooks = HookStore(backend)
        self._backend = backend
        self._has_own_reads = self._overrides("_read") or self._overrides("_read_heads")

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self._backend), hook) is not getattr(LayeredBackend, hook)

    @cached_property
    def traits(self) -> Traits:
        return replace(self.inner.traits, name=self._backend.store_name)

    def write(self, changes: Sequence[Change]) -> Sequence[bool]:
        return self._hooks.write(changes)

    # A hook cannot be told to read past a cache. But a fresh read leaves no stale copy behind, so
    # a subclass's own hook comes after one.

    def read(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        if fresh:
            records = self.inner.read(task_ids, True)
            if not self._has_own_reads:
                return records
        return self._hooks.read(task_ids)

    def heads(self, task_ids: Sequence[str], fresh: bool = False) -> Iterable[Record]:
        if fresh:
            heads = self.inner.heads(task_ids, True)
            if not self._has_own_reads:
                return heads
        return self._hooks.heads(task_ids)

    def delete(self, task_ids: Sequence[str], call: DeleteCall) -> None:
        (self._hooks if self._overrides("_delete") else self.inner).delete(task_ids, call)

    def ping(self) -> None:
        self._hooks.ping()

    def close(self) -> None:
        self._hooks.close()

    def classify(self, error: Exception) -> Fault:
        return self._hooks.classify(error)

    def reset(self, error: Exception) -> None:
        self._hooks.reset(error)

    def uri(self) -> str:
        return self._hooks.uri()
