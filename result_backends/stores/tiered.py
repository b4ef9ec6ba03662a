"""``TieredBackend``: a hot store in front of a durable one."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Unpack, cast

from result_backends._engine.layers.tiers import Tiers
from result_backends._engine.proxy import refuse_proxy
from result_backends._engine.store import Store
from result_backends._spool import with_backlog
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.meta import Duration, Health
from result_backends.settings import BackendOptions, canonical
from result_backends.stores._shared.layered import LayeredBackend, stand_on

__all__ = ["TieredBackend"]

_CONNECTION_SETTINGS = {
    "attempt_timeout",
    "create_schema",
    "driver_options",
    "namespace",
    "password",
}


class TieredBackend(LayeredBackend):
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
        for tier in hot, durable:
            refuse_proxy(tier, "a tier")
        # Without a tier's own offload. The pair has that, so that the hot tier holds pointers.
        front, back = (cast("Store", tier.rb_engine.hooks) for tier in (hot, durable))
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
        stand_on(self, self.__tiers, merged)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), self.hot, self.durable, **self.__given), ()

    def as_uri(self) -> str:
        """Both tiers' URLs, without their passwords."""
        return self.__tiers.uri()

    def health(self, timeout: Duration = 2.0) -> Health:
        """Check both tiers. Degraded if only the hot one fails, as reads and writes still work."""
        with self.rb_engine.traced("health"):
            return with_backlog(self.__tiers.health(timeout, self.rb_engine.store), self.rb_engine)

    def _close(self) -> None:
        # Through the backends, so that waits on either tier end too.
        self.hot.close()
        self.durable.close()
