"""Working out where a store is, and as whom a process uses it.

An *address* is the same text in every process that uses one database and namespace. It holds no
user name, password or timeout, so that those can change while results are spooled. Folders on disk
are named by it, so its text must never change. A *login* holds the rest of what may decide which
records a process sees, as where each PostgreSQL role has a schema of its own.
"""

from __future__ import annotations

import json
import os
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
_USER_OPTIONS = "user", "username"


def anchored(url: URL) -> URL:
    """Return the URL with a file's absolute path, which no change of the working folder affects."""
    if not url.scheme.startswith("sqlite"):
        return url
    return replace(url, path=os.path.abspath(os.path.expanduser(url.path)))


def address_of(url: URL, settings: Settings) -> str | None:
    """Return the store's address, or None if a function of the user's makes the connections."""
    family, options = _family(url), _options(url, settings)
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


def login_of(url: URL, settings: Settings) -> str:
    """Return the user's name and all else that chooses a role, or "" if there is none."""
    family, options = _family(url), _options(url, settings)
    user = next((str(options[name]) for name in _USER_OPTIONS if options.get(name)), url.username)
    if family == "postgresql":
        # libpq takes these from the environment, and last of all the name of the process's user.
        user = user or os.environ.get("PGUSER") or _own_user()
        chosen = (os.environ.get(name) for name in ("PGSERVICE", "PGOPTIONS"))
        return " ".join(filter(None, [user, *chosen]))
    if family in ("redis", "sentinel") and not (url.password or options.get("password")):
        return ""  # the name is likely a password whose colon was left out
    return user or ""


def _own_user() -> str:
    return f"uid {os.geteuid()}" if hasattr(os, "geteuid") else os.environ.get("USERNAME", "")


def _family(url: URL) -> str:
    family = url.scheme.partition("+")[0]
    return _SAME_AS.get(family, family)


def _options(url: URL, settings: Settings) -> dict[str, Any]:
    """Return the driver's options by lower-case name, with those that SQLAlchemy nests."""
    options: dict[str, Any] = {**dict(url.query), **settings.store, **settings.driver_options}
    nested = {**options.get("connect_args", {}), **options.get("execution_options", {})}
    return {name.lower(): value for name, value in {**options, **nested}.items()}
