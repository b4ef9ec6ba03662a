"""Settings under Celery's names, for its adapter and for a plain backend beside it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from result_backends._engine.hook_store import store_settings
from result_backends._opening.schemes import store_class
from result_backends.errors import ConfigurationError
from result_backends.settings import READERS, RENAMED, canonical, misspelling
from result_backends.urls import URL

#: Transport options that only the Celery adapter acts on.
ADAPTER_OPTIONS = (
    "additional_connection_errors",
    "client_timeout",
    "heartbeat",
    "migrate_from",
    "record_pending",
    "tracking",
)
# The first is the broker's. A chord's values are in order whatever the second says.
_IGNORED_OPTIONS = {"visibility_timeout", "result_chord_ordered"}
_SENTINEL_OPTIONS = {"master_name", "sentinel_kwargs", "sentinel_password", "min_other_sentinels"}


def transport_options(given: Mapping[str, Any], tiers: Sequence[URL]) -> dict[str, Any]:
    known = {*READERS, *ADAPTER_OPTIONS}
    known.update(name for tier in tiers for name in store_settings(store_class(tier.scheme)))
    options = {}
    for spelling, value in given.items():
        name = canonical(spelling)
        if name in known:
            options[name] = value
        elif name in _IGNORED_OPTIONS | _SENTINEL_OPTIONS:
            continue
        elif hint := misspelling(name, value, {*known, "global_keyprefix"}):
            raise ConfigurationError(f"unknown transport option {spelling!r}.{hint}")
        else:
            # Only a warning, since apps often copy the broker's options here.
            warnings.warn(f"the result backend ignores transport option {spelling!r}", stacklevel=2)
    if isinstance(policy := options.get("retry_policy"), Mapping) and "timeout" in policy:
        options["retry_policy"] = {k: v for k, v in policy.items() if k != "timeout"}
        options.setdefault("call_timeout", policy["timeout"])
    return options


def from_celery_names(config: Mapping[str, Any], tiers: Sequence[URL]) -> dict[str, Any]:
    """The settings in a mapping with Celery's names. Keys about other things are passed over."""
    config = {name: value for name, value in config.items() if name != "result_backend_url"}
    options = transport_options(config.pop("result_backend_transport_options", None) or {}, tiers)
    settings = {
        canonical(name): value
        for name, value in config.items()
        if name.startswith("result_backend_") or name in RENAMED
    }
    return settings | {k: v for k, v in options.items() if k not in ADAPTER_OPTIONS}
