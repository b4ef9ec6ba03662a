"""A store's address: the same text in every process that uses those records, and in no other.

It holds no user name, password or timeout, so that those can change while results are spooled.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from result_backends._engine.describing import is_secret
from result_backends.settings import WANTED_DATABASE, Settings
from result_backends.urls import URL

_SAME_AS = {"rediss": "redis", "mariadb": "mysql"}
_USUAL_PORTS = {
    "redis": 6379,
    "sentinel": 26379,
    "postgresql": 5432,
    "mysql": 3306,
    "mongodb": 27017,
    "memcached": 11211,
    "cosmos": 443,
    "sqlite": None,
}
_DATABASE_OPTIONS = "db", "virtual_host", "dbname", "database", WANTED_DATABASE
#: The other options, of any driver, that have a say in where records go.
_LOCATING_OPTIONS = (
    *("host", "hostaddr", "port", "path", "unix_socket", "master_name", "service", "options"),
    *("read_default_file", "schema_translate_map"),
)
_LIBPQ_VARIABLES = "PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGSERVICE", "PGOPTIONS"


def anchored(url: URL) -> URL:
    """With a file's absolute path, which a later change of the working folder leaves alone."""
    if not url.scheme.startswith("sqlite"):
        return url
    return replace(url, path=os.path.abspath(os.path.expanduser(url.path)))


def address_of(url: URL, settings: Settings) -> str | None:
    """None if a function of the user's makes the connections, which may then lead anywhere."""
    family = url.scheme.partition("+")[0]
    family = _SAME_AS.get(family, family)
    options = _flattened({**dict(url.query), **settings.store, **settings.driver_options})
    if "creator" in options or "pool" in options:
        return None
    hosts = sorted(
        f"{host.lower() or 'localhost'}:{port or _USUAL_PORTS.get(family)}"
        for host, port in url.hosts or [("", None)]
    )
    path = os.path.realpath(url.path) if family == "sqlite" else url.path
    databases = path.strip("/ "), *(str(options.get(name, "")) for name in _DATABASE_OPTIONS)
    default = {"redis": "0", "sentinel": "0", "postgresql": url.username}.get(family) or ""
    where = {name: str(options[name]) for name in _LOCATING_OPTIONS if name in options}
    if family not in _USUAL_PORTS:
        # Someone else's store, where any option may matter.
        where |= {
            k: str(v) for k, v in options.items() if isinstance(v, str | int) and not is_secret(k)
        }
    elif family == "postgresql" and not (url.hosts and url.path):
        where |= {name: os.environ[name] for name in _LIBPQ_VARIABLES if name in os.environ}
    database = [*dict.fromkeys(filter(None, databases))] or [default]
    return json.dumps([family, hosts, database, settings.namespace, where], sort_keys=True)


def _flattened(options: Mapping[str, Any]) -> dict[str, Any]:
    """With the options that SQLAlchemy nests, and every name in lower case."""
    nested = {**options.get("connect_args", {}), **options.get("execution_options", {})}
    return {name.lower(): value for name, value in {**options, **nested}.items()}
