"""An alias of ``DATABASES``, in the SQL store's terms."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from result_backends._config import parsing
from result_backends.errors import ConfigurationError
from result_backends.integrations.django import sessions
from result_backends.stores.sql.logins import Login, logging_in
from result_backends.stores.sql.mysql import SET_MODE
from result_backends.urls import URL

#: For each kind of database, the modules that Django may use and SQLAlchemy's names for them.
_DRIVERS = {
    "postgresql": {"psycopg": "psycopg", "psycopg2": "psycopg2"},
    "mysql": {"MySQLdb": "mysqldb", "pymysql": "pymysql"},
    "sqlite": {"sqlite3": "pysqlite"},
}
#: Keywords that shape rows and cursors for Django's models, and would break our statements.
_FOR_THE_ORM = "context", "cursor_factory", "cursorclass", "conv", "charset", "client_flag"


class Alias:
    """Reads ``DATABASES`` each time that it is asked, and never uses a caller's connection."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            if name not in (known := list(connections)):
                hint = parsing.suggestion(name, known) or f" It has {', '.join(known)}."
                raise ConfigurationError(f"DATABASES has no alias {name!r}.{hint}")
            wrapper: Any = connections.create_connection(name)
        except ImproperlyConfigured as exc:
            raise ConfigurationError(f"django://{name} needs Django's settings: {exc}") from None
        self.vendor: str = wrapper.vendor
        if self.vendor not in _DRIVERS:
            raise ConfigurationError(
                f"DATABASES[{name!r}] has the engine {self.entry['ENGINE']}. django:// works on "
                "PostgreSQL, MySQL and SQLite; for any other store, give its own URL."
            )
        module = wrapper.Database.__name__.partition(".")[0]
        drivers = _DRIVERS[self.vendor]
        self._driver = drivers.get(module) or next(reversed(drivers.values()))

    @property
    def entry(self) -> dict[str, Any]:
        entry: dict[str, Any] = connections.settings[self.name]
        return entry

    def place(self) -> tuple[Any, ...]:
        entry = self.entry
        return entry["NAME"], entry["HOST"], entry["PORT"]

    def file(self) -> Path | None:
        """Return Django's own SQLite file, or None if its database is in memory."""
        name = str(self.entry["NAME"] or "")
        if name in ("", ":memory:") or name.startswith("file::memory:") or "mode=memory" in name:
            return None
        return Path(unquote(urlsplit(name).path) if name.startswith("file:") else name).absolute()

    def url(self) -> URL:
        """Return a plain URL that says where the database is and who logs in."""
        entry = self.entry
        if self.vendor == "sqlite":
            return URL("sqlite", path=str(self.file() or ""))
        options, port = entry["OPTIONS"], str(entry["PORT"] or "")
        hosts = [(entry["HOST"], int(port) if port.isdecimal() else None)] if entry["HOST"] else []
        return URL(
            f"{self.vendor}+{self._driver}",
            entry["USER"] or None,
            entry["PASSWORD"] or options.get("password"),
            tuple(hosts),
            entry["NAME"] or "",
            tuple((k, v) for k, v in options.items() if isinstance(v, str)),
        )

    def connecting(self, driver_options: dict[str, Any]) -> tuple[URL, dict[str, Any]]:
        """Return the URL and the ``driver_options`` that open the SQL store on this database."""
        url = self.url()
        if self.vendor == "sqlite":
            return url, driver_options
        bare = replace(url, username=None, password=None, hosts=(), query=())
        return bare, logging_in(driver_options, partial(self._login, self.place()))

    def _login(self, place: tuple[Any, ...]) -> Login:
        wrapper = connections.create_connection(self.name)
        # A store stays on its database, also if the alias has just been pointed at another.
        entry = {**self.entry, **dict(zip(("NAME", "HOST", "PORT"), place, strict=True))}
        wrapper.settings_dict, options = entry, entry["OPTIONS"]
        try:
            keywords = {**wrapper.get_connection_params()}
        except ImproperlyConfigured as exc:
            raise ConfigurationError(f"DATABASES[{self.name!r}]: {exc}") from None
        # Django turns prepared statements off for poolers' sake. We notice a pooler ourselves.
        for name in *_FOR_THE_ORM, *({"prepare_threshold"} - options.keys()):
            keywords.pop(name, None)
        statements: list[sessions.Statement] = []
        if first := keywords.pop("init_command", None):
            statements += [(first, None), (SET_MODE, None)]  # which it often replaces
        if sessions.may_be_customised(wrapper):
            statements += sessions.statements_like(wrapper)
        elif role := options.get("assume_role"):
            statements.append(sessions.setting("role", role))
        return Login(keywords, statements)
