"""The class that Celery loads for ``rb+`` URLs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import exceptions, states
from celery.backends.base import BaseBackend, BaseKeyValueStoreBackend
from celery.exceptions import ImproperlyConfigured
from celery.result import result_from_tuple
from celery.utils.imports import symbol_by_name

from result_backends import urls
from result_backends._engine.engine import Engine
from result_backends._groups.groups import Group, SavedGroups
from result_backends._model import Record
from result_backends._runs.callers import run_now, unless_down
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.integrations.celery import (  # noqa: F401
    eager,
    hiding,
    lifecycle,
    lineage,
    main_loop,
    notices,
    sending,
)
from result_backends.integrations.celery.chords import Chord
from result_backends.integrations.celery.config import redis_tiers, setup_for, warn
from result_backends.integrations.celery.ending import Ending
from result_backends.integrations.celery.internals import current_worker_task
from result_backends.integrations.celery.joining import Joining
from result_backends.integrations.celery.keys import KeyValue
from result_backends.integrations.celery.migration import OldBackend
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.runs import run_for
from result_backends.integrations.celery.tenants import Tenants
from result_backends.integrations.celery.translation import (
    Meta,
    Originals,
    meta_of_record,
    our_id,
    translating,
)

# Where Celery's own backends keep their drivers.
_DRIVERS_OBJECTS = "client", "connparams", "database", "collection", "ResultSession", "task_cls"
# Arguments of Celery's backends, and the settings that they stand for.
_ARGUMENTS = {
    "expires": "result_expires",
    "serializer": "result_serializer",
    "accept": "result_accept_content",
}


class CeleryBackend(Ending, Joining, KeyValue, BaseKeyValueStoreBackend, BaseBackend):  # type: ignore[misc]
    """Serves as Celery's result backend on any store. ``store`` is the plain ``Backend``."""

    supports_autoexpire = True
    supports_result_compression = True
    supports_failure_expires = True

    #: What Celery's errors for a store's fault derive from. Flower answers 503 for these.
    connection_errors = (exceptions.BackendError,)

    store: Backend

    def __new__(cls, app: Any = None, url: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Celery lets an entry point win over override_backends, so that is looked up here.
        chosen = cls is CeleryBackend and app and (app.loader.override_backends or {}).get("rb")
        return super().__new__(symbol_by_name(chosen) if chosen else cls)

    def __init__(self, app: Any, url: str | None = None, **kwargs: Any) -> None:
        self._promised = {}
        self._originals = Originals()
        # Celery strips the prefix, but a user who builds a task's own backend may not.
        url = url and url.removeprefix("rb+")
        self._overrides = {n: kwargs[n] for n in _ARGUMENTS if kwargs.get(n) is not None}
        overrides = {_ARGUMENTS[name]: value for name, value in self._overrides.items()}
        try:
            self._setup = setup = setup_for(app, url, overrides)
            self.store, public = setup.store, setup.tenants.public
            self.old_backend = (
                OldBackend(app, setup.migrate_from, setup.tenants.current)
                if setup.migrate_from
                else None
            )
        except ConfigurationError as exc:
            raise ImproperlyConfigured(f"result_backend: {exc}") from None
        if self.store is not public:
            kwargs["max_cached_results"] = -1  # Celery's cache goes by the id alone
        super().__init__(app, url=url, **kwargs)
        # Where this is False, beat calls cleanup each day.
        needs_purges = public.rb_engine.store.expiry or public.settings.offload
        self.supports_autoexpire = not needs_purges and (
            self.old_backend is None or self.old_backend.expires_by_itself
        )
        self._has_groups = "groups" in public.capabilities
        if app.conf.result_extended:
            hiding.connect()
        if type(self) not in setup.checked:
            setup.checked.add(type(self))
            for notice in notices.about_classes(app, type(self), CeleryBackend):
                warn(notice)

    def _add_global_keyprefix(self) -> None:
        if self.app.conf.get("result_backend_transport_options"):  # which may be None
            super()._add_global_keyprefix()

    def __getattr__(self, name: str) -> Any:
        if name == "client" and (on_redis := redis_tiers(self._setup.tenants.public)):
            from result_backends.stores.redis.clients import client_for

            made = self._setup.redis_client
            made[:] = made or [client_for(on_redis[0])]
            return made[0]
        hint = ". Use its get and set, or backend.store" if name in _DRIVERS_OBJECTS else ""
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")

    def prepare_compression(self, compression: Any) -> None:
        """Do nothing, since the store compresses."""

    def __reduce__(self, args: Any = (), kwargs: Any = None) -> Any:
        return super().__reduce__(args, {**self._overrides, **(kwargs or {}), "url": self.url})

    def as_uri(self, include_password: bool = False) -> str:
        if self.url is None:
            return f"rb+{self._setup.tenants.public.as_uri()}"
        return "rb+" + (self.url if include_password else urls.masked(self.url))

    def _engine_for_clients(self) -> Engine:
        return self._engine.using(self._options_for_clients())

    @property
    def tenants(self) -> Tenants:
        """Chooses the store of each call's tenant. It is for this package's own use."""
        return self._setup.tenants

    # Tasks.

    def _get_task_meta_for(self, task_id: Any) -> Meta:
        with self._setup.tenants.of_request(None, task_id), translating:
            engine, task_id = self._engine, our_id(task_id)
            read = partial(engine.read, task_id, "get_task_meta")
            if self._deduplicates():
                return self._meta_of(task_id, run_now(unless_down(engine, read)))
            return self._meta_of(task_id, read(self._options_for_clients()))

    def _meta_of(self, task_id: str, record: Record | None) -> Meta:
        meta = meta_of_record(task_id, record, self._engine.codec)
        return self.old_backend.merged(meta) if self.old_backend else meta

    def _deduplicates(self) -> bool:
        """Return whether a worker asks if a redelivery has succeeded. With no answer, it runs."""
        return bool(
            self._spools()
            and current_worker_task() is None
            and self.app.conf.worker_deduplicate_successful_tasks
        )

    def _ensure_retryable(
        self,
        func: Callable[..., Any],
        *args: Any,
        fallback_exc: Any = None,
        fallback_msg: Any = None,
        max_retries: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call ``func`` once, since the engine does the retrying.

        Celery gives a limit only where its main process asks whether a lost child had finished.
        """
        if max_retries is None or func != self._get_task_meta_for:
            return func(*args, **kwargs)
        return self._in_a_moment(partial(self._meta_of_lost_task, max_retries), *args, **kwargs)

    def get_state(self, task_id: Any) -> Any:
        if not main_loop.is_here():
            return super().get_state(task_id)
        return self._in_a_moment(self._state_for_revoke, task_id)

    def _state_for_revoke(self, task_id: Any) -> Any:
        """Return a state for Celery's ``revoke``, which spares a task that is running."""
        with translating:
            head = self._engine.read_head(our_id(task_id), "get_task_meta")
        is_running = head and head.state == states.STARTED
        return states.STARTED if is_running else super().get_state(task_id)

    def _in_a_moment(self, read: Callable[[Any], Any], task_id: Any) -> Any:
        """Read of a task. On a worker's main loop, a store that is slow counts as down."""
        if not main_loop.is_here():
            return read(task_id)
        with self.tenants.of_request(None, task_id):
            work = partial(self.tenants.binding(), read, task_id)
        try:
            return main_loop.call(work, even_if_late=False)
        except main_loop.NoAnswerYet as exc:
            raise exceptions.BackendGetMetaError(str(exc), task_id=task_id) from None

    def _meta_of_lost_task(self, max_retries: float, task_id: Any) -> Meta:
        with self._setup.tenants.of_request(None, task_id), translating:
            engine = self._engine.using(self._with_few_retries(max_retries))
            meta = self._meta_of(our_id(task_id), engine.read(our_id(task_id), "get_task_meta"))
            in_chord = meta["status"] == states.SUCCESS and meta.get("in_chord")
            group = partial(Group, engine, str(meta.get("group_id")))
            if in_chord and group(round=meta.get("chord_round", 0)).awaits(meta["task_id"]):
                # Celery would take SUCCESS for the end, and the chord would never hear of the task.
                return {**meta, "status": states.STARTED}
        is_ours = type(self)._get_task_meta_for is CeleryBackend._get_task_meta_for  # noqa: SLF001 (our own)
        return meta if is_ours else self._get_task_meta_for(task_id)

    def meta_from_decoded(self, meta: Meta) -> Meta:
        return meta

    def task_result_exists(self, task_id: Any) -> bool:
        meta = self._get_task_meta_for(task_id)
        return meta["status"] != states.PENDING or "date_done" in meta  # a stored PENDING

    def _forget(self, task_id: Any) -> None:
        if self.old_backend:
            self.old_backend.call("forget", task_id)
        with translating:
            self._engine_for_clients().delete([our_id(task_id)], "forget")

    def cleanup(self) -> None:
        """Purge expired records. Beat's task has no tenant, and so does that for every tenant."""
        for in_tenant in self._setup.tenants.each():
            in_tenant(self._clean_up)

    def _clean_up(self) -> None:
        with translating:
            self.tenants.current().purge_expired()
        if self.old_backend:
            self.old_backend.call("cleanup")

    def on_task_call(self, producer: Any, task_id: Any) -> dict[str, Any]:
        sending.announce(self, task_id)
        return {}

    # Saved groups.

    def _saved(self) -> SavedGroups:
        return SavedGroups(self._engine_for_clients())

    def _save_group(self, group_id: Any, result: Any) -> Any:
        with translating:
            self._saved().save(str(group_id), result.as_tuple())
        if self.old_backend:
            self.old_backend.mirror("save_group", group_id, result)
        return result

    def _restore_group(self, group_id: Any) -> Meta | None:
        with translating:
            saved = self._saved().load(str(group_id))
        if (
            saved is None
            and self.old_backend
            and (old := self.old_backend.call("restore_group", group_id))
        ):
            saved = old.as_tuple()
        return None if saved is None else {"result": result_from_tuple(saved, self.app)}

    def _delete_group(self, group_id: Any) -> None:
        if self.old_backend:
            self.old_backend.call("delete_group", group_id)
        with translating:
            self._saved().delete(str(group_id))

    # Chords. A store without groups leaves them to Celery's polling task.

    def rb_chord(self, group_id: Any) -> Chord:
        engine = self._engine.using(self._options_for_clients().over(self._setup.final_options))
        relay = Relay(self.app, self._setup) if self._spools() else None
        return Chord(self, engine, str(group_id), self._setup.chord_expires, relay)

    def rb_deliver_report(self, group_id: str, task_id: str, payload: bytes, chord: Any) -> None:
        """Add a report that another worker has handed to the broker."""
        self.rb_chord(group_id).deliver(task_id, payload, chord)

    def apply_chord(self, header_result_args: Any, body: Any, **kwargs: Any) -> None:
        with sending.beginning_chord(self, header_result_args[1], body):
            if self._has_groups:
                with translating:
                    self.rb_chord(header_result_args[0]).begin(header_result_args, body)
            else:
                super().apply_chord(header_result_args, body, **kwargs)

    def set_chord_size(self, group_id: Any, chord_size: int) -> None:
        if self._has_groups:
            with translating:
                self.rb_chord(group_id).group.set_size(chord_size)

    def add_to_chord(self, chord_id: Any, result: Any) -> None:
        if not self._has_groups:
            raise NotImplementedError(f"add_to_chord cannot work on {self.store.store_name}")
        callback = task.request.chord if (task := current_worker_task()) else None
        with translating:
            group = self.rb_chord(chord_id).round(lineage.of_callback(callback or {}).round)
            group.grow(str(result.id))

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> None:
        def report() -> None:
            run = run_for(self._engine, self._setup, request.id, request)
            outcome = state, self._storable(result)
            if run and state == states.SUCCESS and run.was_cancelled():
                outcome = states.REVOKED, exceptions.TaskRevokedError("cancelled")
            with translating:
                self.rb_chord(request.group).report(request, *outcome)

        if self._has_groups and request.id and request.group:
            self._off_the_main_loop(request, request.id, report)
