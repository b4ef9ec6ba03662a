"""Opening a ``Backend`` from an app's configuration. Only what the user set overrides defaults."""

from __future__ import annotations

import pkgutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from celery.exceptions import SoftTimeLimitExceeded

from result_backends._config import parsing
from result_backends._engine.engine import Engine, Spooling
from result_backends._engine.lifetimes import Wanted
from result_backends._engine.options import DEFAULT_OPTIONS, CallOptions
from result_backends._model import READY_STATES, SUCCESS
from result_backends._opening.celery_names import ADAPTER_OPTIONS, transport_options
from result_backends._opening.opening import open_tiers, tiers_of
from result_backends._retention import Fallback
from result_backends._runs.leases import USUAL_LEASE
from result_backends._spool import attach_spool
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.integrations._backends import journals_unasked, trace_with_the_app
from result_backends.integrations._runs import check_heartbeat, check_tracking
from result_backends.integrations.celery import drivers, notices, serializers
from result_backends.integrations.celery.internals import without_defaults
from result_backends.integrations.celery.tenants import Tenants, tenants_of
from result_backends.meta import DEFAULT, Expires
from result_backends.retry.backoff import Exponential
from result_backends.settings import READERS, canonical, overridden_by_query
from result_backends.stores.tiered import TieredBackend
from result_backends.urls import URL

_SAME_MEANING = (
    *("result_backend_always_retry", "result_backend_max_retries", "result_expires"),
    "result_backend_base_sleep_between_retries_ms",
    "result_backend_max_sleep_between_retries_ms",
)
#: Our own settings under a name that Celery does not have.
_MISPLACED = sorted(
    {f"result_backend_{name}" for name in (*READERS, *ADAPTER_OPTIONS)}
    - {*_SAME_MEANING, "result_backend_thread_safe"}
)
_CLEANUP = "celery.backend_cleanup"
_READ = (
    *_SAME_MEANING,
    *("result_backend_transport_options", "result_serializer", "result_compression"),
    *("result_accept_content", "accept_content", "result_failure_expires", "result_chord_expires"),
    "result_extended",
    *drivers.SETTINGS,
    *notices.NO_EFFECT,
    *("redis_retry_on_timeout", "database_create_tables_at_setup"),
    *_MISPLACED,
)


@dataclass(frozen=True)
class Setup:
    """Holds the stores and the options that all of an app's backends share."""

    tenants: Tenants
    #: The options for what a client asks, which has the ``client_timeout``.
    client_options: CallOptions
    #: The options for writes of a ready state, and for the steps of a chord.
    final_options: CallOptions
    #: The setting ``result_failure_expires``, which gives way to the rules.
    failure_expires: Wanted
    chord_expires: Expires
    migrate_from: str | None
    record_pending: bool
    heartbeat: float | None
    #: Whether queued and running tasks are stored, with their times and messages.
    tracking: bool
    #: The setting ``result_extended``, or None if the user has left it alone.
    extended: bool | None
    #: Whether a worker's outcome goes to a default spool soon, since no setting says when.
    spools_soon: bool
    #: Whether unfinished states go in the journal without ``history``, for ``on_message``.
    keeps_updates: bool
    #: The backend classes that have been checked for overrides that have no effect.
    checked: set[type] = field(default_factory=set)
    #: Holds ``backend.client``, from its first use.
    redis_client: list[Any] = field(default_factory=list)

    @property
    def store(self) -> Backend:
        return self.tenants.store

    @property
    def engine(self) -> Engine:
        """The engine of the current tenant's store."""
        return self.tenants.current().rb_engine

    @property
    def lease(self) -> float | None:
        """The seconds of a running task's lease, or None if it has none."""
        return self.heartbeat or (USUAL_LEASE if self.tracking else None)

    def history_of(self, state: str) -> bool | None:
        """Return True if this state goes in the journal, or None to ask ``history``."""
        return (self.keeps_updates and state not in READY_STATES) or None


_setups: WeakKeyDictionary[Any, dict[str, Setup]] = WeakKeyDictionary()


def setup_for(app: Any, url: str | None, overrides: Mapping[str, Any]) -> Setup:
    """Return the app's setup, which Celery's backends for all threads and greenlets share."""
    given = {**_set_by_user(app.conf), **overrides}
    key = repr((url, given))
    known = _setups.setdefault(app, {})
    return known.get(key) or known.setdefault(key, _build(app, given, url))


def separate_setup(app: Any, url: str, options: Mapping[str, Any], schema: str | None) -> Setup:
    """Build a setup that is not shared, with these transport options, for that tenant if any."""
    given = {**_set_by_user(app.conf), "result_backend_transport_options": options}
    return _build(app, given, url, schema)


def open_setups() -> list[Setup]:
    return [setup for known in list(_setups.values()) for setup in list(known.values())]


def open_spools() -> list[Spooling]:
    return [spool for setup in open_setups() if (spool := setup.tenants.public.rb_engine.spool)]


def _set_by_user(conf: Any) -> dict[str, Any]:
    """Return the settings that the user set, under their current names."""
    conf.finalize()
    own = without_defaults(conf)
    return {name: conf.get(name) for name in _READ if own.get(name, DEFAULT) is not DEFAULT}


def _build(app: Any, given: Mapping[str, Any], url: str | None, schema: str | None = None) -> Setup:
    tiers = tiers_of(url)
    options = transport_options(given.get("result_backend_transport_options") or {}, tiers)
    own = {name: options.pop(name, None) for name in ADAPTER_OPTIONS}
    for name in {canonical(name) for name, _ in tiers[-1].query} & own.keys():
        raise ConfigurationError(f"{name} belongs in result_backend_transport_options")
    for notice in notices.about_settings(given, tiers):
        warn(notice)
    for name in given.keys() & _MISPLACED:
        warn(f"{name} has no effect: put {canonical(name)} in result_backend_transport_options")
    settings: dict[str, Any] = {"final_states": [SUCCESS], **serializers.settings(given)}
    settings |= {canonical(name): given[name] for name in _SAME_MEANING if name in given}
    tiers, from_drivers = drivers.apply(given, tiers)
    if "socket_timeout" in from_drivers:
        settings["attempt_timeout"] = from_drivers["socket_timeout"]
    settings |= options
    settings["driver_options"] = from_drivers | dict(options.get("driver_options") or {})
    extra = READERS["pass_through"](settings.get("pass_through", ()))
    settings["pass_through"] = (SoftTimeLimitExceeded, *extra)
    settings = overridden_by_query(settings, tiers[-1])
    chosen = {*settings, *(canonical(name) for name, _ in tiers[-1].query)}

    def open_store(tiers: list[URL]) -> Backend:
        store: Backend = open_tiers(tiers, overridden_by_query(settings, tiers[-1]))
        _follow_celerys_curves(store, chosen)
        trace_with_the_app(store)
        _retry_more_errors(store, own["additional_connection_errors"])
        serializers.adapt(store.rb_engine.codec, given)
        if spool := attach_spool(store.rb_engine, for_workers=True):
            spool.is_copied = not spool.asked_for
        return store

    tenants = tenants_of(app, tiers, settings, open_store, schema)
    store = tenants.public
    if given.get("database_create_tables_at_setup"):
        store.health(store.settings.attempt_timeout)  # its first call creates them
    _warn_if_never_purged(app, store)
    patient = chosen & {"always_retry", "max_retries"} and "call_timeout" not in chosen
    timeout = _read("client_timeout", own, parsing.positive_duration, None)
    return Setup(
        tenants,
        DEFAULT_OPTIONS if timeout is None else CallOptions(deadline=timeout),
        CallOptions({"call_timeout": None}) if patient else DEFAULT_OPTIONS,
        _read("result_failure_expires", given, lambda v: Fallback(parsing.lifetime(v)), DEFAULT),
        _read("result_chord_expires", given, parsing.lifetime, DEFAULT),
        _read("migrate_from", own, lambda value: parsing.text(value).strip() or None, None),
        _read("record_pending", own, parsing.flag, False),
        check_heartbeat(store, own["heartbeat"]),
        check_tracking(store, own["tracking"]),
        None if given.get("result_extended") is None else bool(given["result_extended"]),
        not chosen & {"always_retry", "max_retries", "call_timeout", "retry_policy"},
        journals_unasked(store),
    )


def warn(notice: str) -> None:
    warnings.warn(f"result_backend: {notice}.", stacklevel=2)


def _warn_if_never_purged(app: Any, store: Backend) -> None:
    """Warn if rules let offloaded results expire, since beat purges only with result_expires."""
    settings, conf = store.settings, app.conf
    if conf.result_expires or not (settings.offload and any(r.expires for r in settings.retention)):
        return
    if all(entry.get("task") != _CLEANUP for entry in (conf.beat_schedule or {}).values()):
        warn(
            "without result_expires, beat does not remove the offloaded results that retention "
            f"lets expire: add the task {_CLEANUP} to beat_schedule"
        )


def _retry_more_errors(store: Backend, listed: Any) -> None:
    """Apply the option ``additional_connection_errors``."""
    entries = [listed] if isinstance(listed, str | type) else listed or []
    try:
        classes = READERS["pass_through"](
            [pkgutil.resolve_name(entry) if isinstance(entry, str) else entry for entry in entries]
        )
    except (ImportError, AttributeError, ValueError) as exc:
        warn(f"additional_connection_errors has no effect: {exc}")
        return
    if classes and not (on_redis := redis_tiers(store)):
        warn("additional_connection_errors has no effect: it is for Redis")
    for tier in on_redis if classes else ():
        tier.connection_errors = (*tier.connection_errors, *classes)


def redis_tiers(store: Backend) -> list[Backend]:
    tiers = [store.durable, store.hot] if isinstance(store, TieredBackend) else [store]
    return [tier for tier in tiers if tier.store_name == "redis"]


def _read(name: str, given: Mapping[str, Any], read: Callable[[Any], Any], default: Any) -> Any:
    try:
        return default if given.get(name) is None else read(given[name])
    except ValueError as exc:
        raise ConfigurationError(f"bad value for {name}: {exc}") from None


def _follow_celerys_curves(store: Backend, chosen: set[str]) -> None:
    """Give the store the backoff that Celery would use with the same settings."""
    settings = store.settings
    if settings.backoff is not None:
        return
    if "retry_policy" in chosen and "always_retry" not in chosen:
        backoff, retries = replace(settings, always_retry=False).schedule()
        store.settings = replace(settings, backoff=backoff, max_retries=retries)
    else:
        # Celery's first delay is twice ours. Match it, or the same settings would give up sooner.
        base, most = settings.base_sleep_between_retries_ms, settings.max_sleep_between_retries_ms
        store.settings = replace(settings, backoff=Exponential(base / 500, most / 1000))
