"""``MongoServer``: how one backend reaches MongoDB."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from pymongo import MongoClient, errors
from pymongo.common import VALIDATORS, validate

from result_backends._engine.describing import describe, secrets_in
from result_backends._runtime.process import PerProcess
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.settings import WANTED_DATABASE
from result_backends.stores.mongodb import schema
from result_backends.stores.mongodb.clients import Client, Clients
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.internals import PATIENT_SOCKETS

T = TypeVar("T")


class MongoServer:
    """Makes a backend's clients from its URL, or uses a ready one, and runs attempts on them."""

    def __init__(self, backend: Backend, ready_client: Client | None) -> None:
        self._backend = backend
        self._ready_client = ready_client
        self.is_ready_made = ready_client is not None
        self._options = dict(backend.settings.driver_options)
        self._wanted_database = self._options.pop(WANTED_DATABASE, None)
        self._database = backend.url.path.strip("/") or (
            "results" if ready_client is None else ready_client.get_default_database("results").name
        )
        given = [*backend.url.query, *self._options.items()]
        try:
            for name, value in given:
                if name.lower() != "readpreferencetags":
                    validate(name, value)
        except (errors.ConfigurationError, OSError, TypeError, ValueError) as exc:
            raise ConfigurationError(f"bad MongoDB option: {self._describe(exc)}") from None
        self._given = {name.lower(): value for name, value in given}
        self._clients = PerProcess(self._make_clients)

    def _describe(self, error: BaseException) -> str:
        return describe(error, secrets_in(self._backend.url, self._backend.settings))

    def _make_clients(self) -> Clients:
        return Clients(
            self.make_client,
            self._connect,
            most=int(self._given.get("maxpoolsize", 100) or 0) or sys.maxsize,
            ready=self.is_ready_made,
            pass_through=lambda: self._backend.settings.pass_through,
        )

    def make_client(self) -> Client:
        """Return a new client whose own retries are off, or the ready one."""
        if self._ready_client is not None:
            return self._ready_client
        url = replace(self._backend.url, hosts=self._backend.url.hosts or (("localhost", None),))
        options: dict[str, Any] = {"retryReads": False, "retryWrites": False}
        if "maxadaptiveretries" in VALIDATORS:
            options["maxAdaptiveRetries"] = 0
        # Only a heartbeat drops a pool gone silent, or finds a server again that sent an error.
        # At the driver's 10 s, that would take a third of a call's time.
        timing = {
            "connectTimeoutMS": self._backend.settings.attempt_timeout * 1000,
            "heartbeatFrequencyMS": 2000,
        }
        options |= {name: ms for name, ms in timing.items() if name.lower() not in self._given}
        uri = url.render(reveal=True, separator=",")
        return MongoClient(uri, **{**options, **PATIENT_SOCKETS, **self._options})

    def _connect(self, client: Client) -> Connection:
        settings = self._backend.settings
        db = Connection(
            client,
            database=self._database,
            wanted=self._wanted_database,
            namespace=settings.namespace,
            ready=self.is_ready_made,
            create_schema=settings.create_schema,
            describe=self._describe,
        )
        schema.read_version(db)
        return db

    def attempt(self, work: Callable[..., T], *args: Any) -> T:
        """Make one attempt at ``work(connection, *args)``."""
        return self._clients.get().attempt(self._backend.settings.attempt_timeout, work, *args)

    def drop_client(self) -> None:
        """Close the client without waiting for it, so that the next attempt makes another."""
        self._clients.get().drop()

    def close(self) -> None:
        """Close this process's clients."""
        if clients := self._clients.peek():
            clients.close(min(1.0, self._backend.settings.attempt_timeout))
