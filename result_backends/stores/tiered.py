"""``TieredBackend``: a hot store in front of a durable one."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from result_backends._engine.layers import offload_of
from result_backends._engine.layers.tiers import Tiers
from result_backends._engine.proxy import refuse_proxy
from result_backends._engine.store import Store
from result_backends._spool import with_backlog
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.meta import Duration, Health
from result_backends.settings import BackendOptions, canonical
from result_backends.stores._shared.layered import LayeredBackend

__all__ = ["TieredBackend"]

_CONNECTION_SETTINGS = {
    "attempt_timeout",
    "create_schema",
    "driver_options",
    "namespace",
    "password",
}


class TieredBackend(LayeredBackend):
    """Reads from ``hot`` where it can, and keeps the truth in ``durable``.

    Its settings are the durable tier's, with any keywords on top. Of the hot tier's, ``expires``
    is how long it keeps a final record.
    """

    store_name = "tiered"
    _rb_layer: Tiers

    def __init__(self, hot: Backend, durable: Backend, **settings: Unpack[BackendOptions]) -> None:
        if not (isinstance(hot, Backend) and isinstance(durable, Backend)):
            raise ConfigurationError("TieredBackend takes two backends; for URLs use from_url")
        if isinstance(hot, TieredBackend) or isinstance(durable, TieredBackend):
            raise ConfigurationError("a tier cannot itself have tiers; the most is hot;durable")
        for tier in hot, durable:
            refuse_proxy(tier, "a tier")
        front, back = _store_of(hot), _store_of(durable)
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
        self._rb_stand_on(Tiers(front, hot.settings, back, lambda: self.settings), merged)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), self.hot, self.durable, **self._rb_settings), ()

    def as_uri(self) -> str:
        """Return both tiers' URLs, without their passwords."""
        return self._rb_layer.uri()

    def health(self, timeout: Duration = 2.0) -> Health:
        """Check both tiers. If only the hot one fails, the backend is degraded but works."""
        with self.rb_engine.traced("health"):
            report = self._rb_layer.health(timeout, self.rb_engine.store)
            return with_backlog(report, self.rb_engine)

    def _close(self) -> None:
        # Through the backends, so that waits on either tier end too.
        self.hot.close()
        self.durable.close()


def _store_of(tier: Backend) -> Store:
    """Return a tier's store without its offloading. The pair does that, and so caches pointers."""
    offload = offload_of(tier.rb_engine.store, tier.settings)
    return offload.inner if offload else tier.rb_engine.store
