"""``LayeredBackend``: a ``Backend`` on a ``Store`` that wraps other backends' stores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from result_backends._engine.engine import Engine
from result_backends._engine.hook_store import OwnRetries
from result_backends._engine.layers import with_offload
from result_backends._engine.store import Store, capabilities_of
from result_backends._model import Change, Record
from result_backends._spool import attach_spool
from result_backends.backend import Backend
from result_backends.settings import Settings


class LayeredBackend(Backend):
    """Sends its calls straight to a layer. A subclass's constructor ends with ``stand_on``."""

    @property
    def capabilities(self) -> frozenset[str]:
        """Those of the stores behind it."""
        return capabilities_of(self.rb_engine.store)

    def _write(self, changes: Sequence[Change]) -> Sequence[bool]:
        return self.rb_engine.store.write(changes)

    def _read(self, task_ids: Sequence[str]) -> Iterable[Record]:
        return self.rb_engine.store.read(task_ids)

    def _delete(self, task_ids: Sequence[str]) -> None:
        self.rb_engine.store.delete(task_ids)


def stand_on(backend: LayeredBackend, layer: Store, settings: Settings) -> None:
    backend.rb_engine = Engine(with_offload(layer, settings), OwnRetries(backend), settings)
    attach_spool(backend.rb_engine)
