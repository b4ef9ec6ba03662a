"""Opening a backend, given a URL and settings."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from result_backends import urls
from result_backends._engine.hook_store import store_settings
from result_backends._engine.hooks import Hooks
from result_backends._engine.proxy import unproxied
from result_backends._opening.schemes import TIERED, store_class
from result_backends.errors import ConfigurationError, lacks_journal
from result_backends.settings import canonical, overridden_by_query

URL_VARIABLE = "RESULT_BACKEND_URL"
DEFAULT_URL = "sqlite:///results.db"

#: In a URL, a hot tier's own defaults; callers should never wait long for a cache.
_HOT_DEFAULTS = {"expires": 3600, "attempt_timeout": 0.5}
_HOT_SETTINGS = {*_HOT_DEFAULTS, "namespace", "create_schema"}


def tiers_of(url: urls.Location | None) -> list[urls.URL]:
    if url is None:
        url = os.environ.get(URL_VARIABLE, "").strip() or DEFAULT_URL
    return urls.parse_tiers(url)


def open_tiers(
    tiers: Sequence[urls.URL], settings: Mapping[str, Any], preferred: type = object
) -> Any:
    """Open a backend, of the class ``preferred`` if that extends the one that the URL names."""
    if len(tiers) > 2:
        raise ConfigurationError(f"the URL names {len(tiers)} stores; the most is hot;durable")
    named = store_class(tiers[0].scheme) if len(tiers) == 1 else pkgutil.resolve_name(TIERED)
    cls = preferred if named in preferred.__mro__ else named
    if len(tiers) == 1:
        backend = cls(tiers[0], **settings)
    else:
        backend = cls(*_open_pair(tiers[0], tiers[1], settings))
    opened = unproxied(backend)
    if isinstance(opened, Hooks) and opened.settings.history and not opened.rb_engine.store.journal:
        raise ConfigurationError(str(lacks_journal(opened.store_name)))
    return backend


def _open_pair(hot: urls.URL, durable: urls.URL, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """Open both tiers. Keywords go to the durable one, unless only the hot store knows them."""
    hot_class, durable_class = store_class(hot.scheme), store_class(durable.scheme)
    own = set(store_settings(hot_class)) - set(store_settings(durable_class))
    back = durable_class(durable, **{k: v for k, v in settings.items() if k not in own})
    inherited = {name: getattr(back.settings, name) for name in ("namespace", "create_schema")}
    defaults = overridden_by_query({**_HOT_DEFAULTS, **inherited}, hot)
    front = hot_class(hot, **defaults, **{k: v for k, v in settings.items() if k in own})
    for name, _ in hot.query:
        if hasattr(back.settings, canonical(name)) and canonical(name) not in _HOT_SETTINGS:
            raise ConfigurationError(f"{name} belongs in the durable tier's part of the URL")
    return front, back
