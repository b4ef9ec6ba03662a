"""The store behind ``django://`` URLs: the SQL store, wherever an alias points at the moment."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, Unpack, cast
from weakref import WeakValueDictionary

from result_backends import urls
from result_backends._config import parsing
from result_backends._engine.address import address_of, login_of
from result_backends._engine.describing import describe, secrets_in
from result_backends._engine.layers.layer import Layer
from result_backends._engine.store import (
    Expiry,
    Fault,
    Groups,
    Journal,
    Schema,
    Searcher,
    Store,
    Subscription,
    Traits,
)
from result_backends._model.search import Finder
from result_backends.errors import ConfigurationError, UnsupportedOperation, lacks
from result_backends.integrations._tenants import tenancy
from result_backends.integrations._tenants.alias_urls import alias_in
from result_backends.integrations._tenants.tenant_stores import TenantStores
from result_backends.integrations.django import sandbox
from result_backends.integrations.django.aliases import Alias
from result_backends.settings import BackendOptions, Reader, Settings, canonical
from result_backends.stores._shared.layered import LayeredBackend
from result_backends.stores.sql.backend import SQLBackend, database_class
from result_backends.stores.sql.database import Database
from result_backends.stores.sql.logins import without_pool
from result_backends.urls import URL

#: The connections that the stores in the schemas of one database share.
_pools: WeakValueDictionary[str, Database] = WeakValueDictionary()


class DjangoBackend(LayeredBackend):
    """Keeps records in the database of an alias of ``DATABASES``.

    Where tenants have stores of their own, a URL with no ``schema`` follows the caller's tenant.
    """

    _store_settings: ClassVar[dict[str, Reader]] = {"schema": parsing.text}

    def __new__(cls, url: URL, **settings: Any) -> Any:
        url = urls.parse(url)
        is_placed = "schema" in settings or "schema" in map(canonical, dict(url.query))
        if is_placed or not (tenancy.has_schemas(url) and tenancy.separates()):
            return super().__new__(cls)
        return TenantStores(
            lambda schema: cls(*tenancy.tiers_of(schema, [url], {}), **settings)
        ).proxy

    def __init__(self, url: URL, **settings: Unpack[BackendOptions]) -> None:
        super().__init__(url, **settings)
        if self.settings.password:
            raise ConfigurationError("django:// takes its password from DATABASES")
        alias = Alias(alias_in(self.url))
        self.store_name = alias.vendor
        self._rb_stand_on(AliasStore(alias, self.url, lambda: self.settings), self.settings)


class AliasStore(Layer):
    """Passes each call to the SQL store on the alias's present database.

    ``url`` is the ``django://`` one, whose query holds what is meant for the driver.
    """

    def __init__(self, alias: Alias, url: URL, settings: Callable[[], Settings]) -> None:
        self._alias, self._url, self._settings = alias, url, settings
        self._schema: str | None = settings().store.get("schema") or None
        if self._schema and alias.vendor != "postgresql":
            raise ConfigurationError(f"schema is for PostgreSQL, and {alias.name!r} is not on that")
        #: The schema that the URL means when it names none, if that is known without asking.
        self._usual_schema = tenancy.public() if tenancy.has_schemas(url) else None
        self._latest = self._key(), self._open()

    @property
    def _other_schema(self) -> str | None:
        return None if self._schema == self._usual_schema else self._schema

    def _key(self) -> Hashable:
        # Each of a parallel run's processes has a temporary file of its own.
        return self._alias.place(), sandbox.in_tests() and os.getpid()

    @property
    def _opened(self) -> Store:
        return self._latest[1].rb_engine.store

    def _follow_the_alias(self) -> None:
        if (key := self._key()) != self._latest[0]:
            (_, stale), self._latest = self._latest, (key, self._open())
            stale.close()

    @property
    def inner(self) -> Store:  # type: ignore[override]
        self._follow_the_alias()
        if sandbox.in_tests():
            key, backend = self._latest
            sandbox.empty_once_a_test((self._alias.name, key), backend)
        return self._opened

    def _open(self) -> SQLBackend:
        settings, testing = self._settings(), sandbox.in_tests()
        options: dict[str, Any] = {**settings.driver_options}
        if self._alias.vendor == "sqlite":
            url = replace(self._file(testing), query=self._url.query)
        elif testing and not sandbox.has_test_database(self._alias):
            url, options = self._file(testing), {}
        else:
            # An idle connection would keep Django from copying or dropping the test database.
            url, options = self._alias.connecting(without_pool(options) if testing else options)
            url = replace(url, query=self._url.query)
        namespace, placement = settings.namespace, None
        if testing and self._other_schema:
            # A schema that a test's transaction has made is hidden from our connections.
            namespace = tenancy.namespace_of(self._other_schema, namespace)
        elif not testing and (schema := self._schema or self._usual_schema):
            placement = self._pool(url, options), schema
        return SQLBackend(
            url,
            placement=placement,
            namespace=namespace,
            create_schema=settings.create_schema or testing,
            attempt_timeout=settings.attempt_timeout,
            pass_through=settings.pass_through,
            driver_options=options,
        )

    def _pool(self, url: URL, options: dict[str, Any]) -> Database:
        """Return the same connections for every schema, however many tenants there are."""
        settings = self._settings()
        shared = settings.namespace, settings.create_schema, settings.attempt_timeout
        given = settings.pass_through, settings.driver_options
        key = repr((self._alias.name, self._alias.place(), url.query, shared, given))
        return _pools.get(key) or _pools.setdefault(
            key, database_class("postgresql")(url, replace(settings, driver_options=options), None)
        )

    def _file(self, temporary: bool) -> URL:
        """Return a file beside Django's own, where an open transaction would shut us out."""
        if temporary or (own := self._alias.file()) is None:
            return URL("sqlite", path=sandbox.temporary_file(self._alias))
        return URL("sqlite", path=str(own.with_name(f"{own.stem}-results{own.suffix}")))

    # The rest must not ask for ``inner`` before they do I/O, since that may empty the store.

    def _late(self, method: str) -> Callable[..., Any]:
        """Return a function that calls this method of whichever store is ``inner`` by then."""
        return lambda *args: attrgetter(method)(self.inner)(*args)

    @cached_property
    def search(self) -> Searcher:
        finder = cast("Finder", _LatePart(self._late, "search.finder"))
        listing, count = self._late("search.list"), self._late("search.count_by_state")
        return Searcher(None, listing, count, finder, self._late("search.workflow"))

    @cached_property
    def journal(self) -> Journal:
        return cast("Journal", _LatePart(self._late, "journal"))

    @cached_property
    def groups(self) -> Groups:
        return Groups(*(self._late(f"groups.{name}") for name in Groups._fields))

    @cached_property
    def expiry(self) -> Expiry:
        return Expiry(*(self._late(f"expiry.{name}") for name in Expiry._fields))

    @cached_property
    def schema(self) -> Schema:
        return cast("Schema", _LatePart(self._late, "schema"))

    @cached_property
    def push(self) -> Callable[[], Subscription] | None:
        return self._subscribe if self._opened.push else None

    def _subscribe(self) -> Subscription:
        if sandbox.in_tests():
            raise UnsupportedOperation("a listening connection would outlive the test")
        subscribe = self.inner.push
        if subscribe is None:
            raise lacks(self._alias.vendor, "push changes")
        return subscribe()

    @cached_property
    def traits(self) -> Traits:
        url, settings = self._alias.url(), self._settings()
        login = login_of(url, settings), self._alias.entry["OPTIONS"].get("assume_role")
        return replace(
            self._opened.traits,
            place=self.address(),
            secrets=secrets_in(url, settings),
            login=" ".join(filter(None, login)),
        )

    def address(self) -> str | None:
        """Return the address of the database in use, which in tests is never the real one."""
        self._follow_the_alias()
        if self._opened.traits.name == "sqlite":
            return self._opened.address()
        address = address_of(self._alias.url(), self._settings())
        return address and " ".join(filter(None, [address, self._other_schema]))

    def describe(self, error: BaseException) -> str:
        return describe(error, secrets_in(self._alias.url(), self._settings()))

    def uri(self) -> str:
        return self._url.render()

    def shard(self, task_id: str) -> Hashable:
        return self._opened.shard(task_id)

    def classify(self, error: Exception) -> Fault:
        return self._opened.classify(error)

    def reset(self, error: Exception) -> None:
        self._opened.reset(error)

    def close(self) -> None:
        self._opened.close()


class _LatePart:
    """Stands for a part of an ``AliasStore``'s inner store, such as its journal."""

    def __init__(self, late: Callable[[str], Callable[..., Any]], part: str) -> None:
        self._late, self._part = late, part

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return self._late(f"{self._part}.{method}")
