"""Asking django-tenants for a project's tenants, and choosing where each one's records go."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections

from result_backends.integrations._tenants.alias_urls import alias_in
from result_backends.settings import canonical
from result_backends.urls import URL

_APP = "result_backends.integrations.django"
#: It starts as our Redis keys do, so that a user who may use those may use a tenant's.
_MARK = "rb:tenant:"


def is_used() -> bool:
    """Return whether the project uses django-tenants."""
    return hasattr(settings, "TENANT_MODEL") and bool(importlib.util.find_spec("django_tenants"))


def _utils() -> Any:
    return importlib.import_module("django_tenants.utils")


def separates() -> bool:
    """Return whether each tenant has a store of its own, as it does if this is a tenant's app."""
    if not is_used():
        return False
    if getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
        kinds = getattr(settings, "TENANT_TYPES", {})
        names = [name for kind in kinds.keys() - {public()} for name in kinds[kind]["APPS"]]
    else:
        names = getattr(settings, "TENANT_APPS", [])
    return any(f"{name}.".startswith(f"{_APP}.") for name in names)


def alias() -> str:
    """Return the alias of the database that holds the tenants' schemas."""
    return getattr(settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)


def public() -> str:
    """Return the schema of everything that has no tenant."""
    return getattr(settings, "PUBLIC_SCHEMA_NAME", "public")


def current() -> str:
    """Return the schema that this thread's queries go to."""
    return getattr(connections[alias()], "schema_name", None) or public()


def entering(schema: str) -> AbstractContextManager[object]:
    """Return a block in which this thread's queries and results go to that schema."""
    return nullcontext() if schema == current() else _utils().schema_context(schema)


def model() -> Any:
    """Return the model whose rows are the tenants."""
    return _utils().get_tenant_model()


def exists(schema: str) -> bool:
    """Return whether the database has that schema."""
    return schema in _existing()


def _existing() -> set[str]:
    with connections[alias()].cursor() as cursor:
        cursor.execute("SELECT nspname FROM pg_catalog.pg_namespace")
        return {name for (name,) in cursor.fetchall()}


def schemas() -> list[str]:
    """Return the public schema, and then that of each tenant whose schema exists."""
    names = model().objects.values_list("schema_name", flat=True)
    return [public(), *sorted(_existing().intersection(names) - {public()})]


def has_schemas(url: URL) -> bool:
    """Return whether this is a ``django://`` URL of the database that holds the tenants."""
    is_theirs = url.scheme == "django" and alias_in(url) == alias() and is_used()
    return is_theirs and hasattr(connections[alias()], "schema_name")


def namespace_of(schema: str, base: str) -> str:
    """Return a tenant's namespace within the project's. No two tenants have the same."""
    name = re.sub(r"[^\w.-]", lambda match: quote(match[0], safe=""), schema)
    return f"{base}{base and ':'}{_MARK}{name}"


def tiers_of(schema: str, tiers: Sequence[URL], options: Mapping[str, Any]) -> list[URL]:
    """Return the project's URLs, each leading to this schema or to a namespace named for it."""
    usual = _given(tiers[-1], "namespace") or _option(options, "namespace")

    def moved(url: URL) -> URL:
        if schema == public():
            named = _given(url, "schema") or _option(options, "schema")
            return _with(url, "schema", named or schema) if has_schemas(url) else url
        if has_schemas(url):
            return _with(url, "schema", schema)
        return _with(url, "namespace", namespace_of(schema, _given(url, "namespace") or usual))

    return list(map(moved, tiers))


def schema_in(label: str) -> str | None:
    """Return the tenant whose URLs a spool's label shows, if it shows any."""
    found = re.search(rf"{_MARK}(\S+)\)$", label) or re.search(r"[?&]schema=([^&; ]+)", label)
    return unquote(found[1]) if found else None


def _option(options: Mapping[str, Any], name: str) -> str:
    return next((str(v or "").strip() for k, v in options.items() if canonical(k) == name), "")


def _given(url: URL, name: str) -> str:
    return _option(dict(url.query), name)


def _with(url: URL, name: str, value: str) -> URL:
    others = (pair for pair in url.query if canonical(pair[0]) != name)
    return replace(url, query=(*others, (name, value)))
