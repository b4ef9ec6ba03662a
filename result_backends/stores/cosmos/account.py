"""Making a client from a URL, and opening the container."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from azure.cosmos import ContainerProxy, CosmosClient, PartitionKey
from azure.cosmos.documents import ConnectionPolicy
from azure.cosmos.exceptions import CosmosResourceExistsError, CosmosResourceNotFoundError

from result_backends._config import parsing
from result_backends.errors import ConfigurationError
from result_backends.events import logger
from result_backends.stores.cosmos import consistency
from result_backends.stores.cosmos.transport import Transport
from result_backends.urls import URL

_FORM = "Write the URL as cosmos://:KEY@account.documents.azure.com/database."
_INDEXING = {
    "indexingMode": "consistent",
    "includedPaths": [
        {"path": f"/{field}/?"} for field in ("state", "name", "root_id", "created_at", "evict_at")
    ],
    "excludedPaths": [{"path": "/*"}],
}


def _regions(value: Any) -> list[str]:
    return [region.replace("+", " ") for region in parsing.words(value)]


def _one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        for choice in choices:
            if choice.lower() == str(value).strip().lower():
                return choice
        raise ValueError(f"expected one of {', '.join(choices)}, got {value!r}")

    return read


def _an_object(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("expected an object, in driver_options. A key goes in the password")
    return value


#: The options of ``CosmosClient`` that leave the guard and the retry settings whole.
OPTIONS: Mapping[str, Callable[[Any], Any]] = {
    "preferred_locations": _regions,
    "excluded_locations": _regions,
    "enable_endpoint_discovery": parsing.flag,
    "consistency_level": _one_of(*consistency.SAFE_LEVELS),
    "priority": _one_of("High", "Low"),
    "user_agent_suffix": parsing.text,
    "credential": _an_object,
    "proxy_config": _an_object,
    "ssl_config": _an_object,
}


def database_name(url: URL) -> str:
    """Return the checked name of the URL's database."""
    name = url.path.strip("/ ") or "results"
    if len(name) > 255 or not name.isprintable() or set(name) & set("/\\?#"):
        raise ConfigurationError(
            f"a database's name has up to 255 characters, without / \\ ? or #. {_FORM}"
        )
    return name


def client_arguments(url: URL, tls: bool, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checked keywords of ``CosmosClient``."""
    if len(url.hosts) != 1:
        raise ConfigurationError(f"the URL must name one account. {_FORM}")
    if url.username:
        raise ConfigurationError(f"Cosmos DB takes no user name; the key follows a colon. {_FORM}")
    arguments = {"url": URL("https" if tls else "http", hosts=url.hosts).render() + "/"}
    for name, value in options.items():
        try:
            arguments[name] = OPTIONS[name](value)
        except ValueError as exc:
            raise ConfigurationError(f"bad value for {name}: {exc}") from None
    if ("credential" in arguments) == bool(url.password):
        raise ConfigurationError(
            f"give either the account's key, or a credential in driver_options. {_FORM}"
        )
    if url.password:
        arguments["credential"] = key = url.password.strip()
        try:
            b64decode(key, validate=True)
        except ValueError:
            raise ConfigurationError(
                "the account's key is not base64. Copy all of it, with the = signs at its end."
            ) from None
    return arguments


def connect(arguments: Mapping[str, Any], timeout: float) -> CosmosClient:
    """Return a client whose own retries are off. Making one reads the account."""
    policy = ConnectionPolicy()
    # As a keyword, zero retries of throttled requests counts as unset.
    policy.RetryOptions = type(policy.RetryOptions)(max_retry_attempt_count=0)
    return CosmosClient(
        **arguments,
        connection_policy=policy,
        transport=Transport(timeout),
        retry_connect=0,
        retry_read=0,
        no_response_on_write=True,
    )


def open_container(client: CosmosClient, database: str, name: str, create: bool) -> ContainerProxy:
    """Check the account, and return the container.

    This reads before it creates, since many roles may use a container but not make one.
    """
    if risks := consistency.risks(client):
        raise ConfigurationError(" ".join(risks))
    parent = client.get_database_client(database)
    container = parent.get_container_client(name)
    try:
        properties = container.read()
    except CosmosResourceNotFoundError as exc:
        if not create:
            raise ConfigurationError(
                f"there is no container {name!r} in the database {database!r}, and create_schema "
                "is off. Create it with the partition key /id and a default time to live of -1."
            ) from exc
        with suppress(CosmosResourceExistsError):
            client.create_database_if_not_exists(database)
        with suppress(CosmosResourceExistsError):
            # Without a default, even this one of "for ever", the items' own ttl is ignored.
            parent.create_container(
                name, PartitionKey("/id"), indexing_policy=_INDEXING, default_ttl=-1
            )
        properties = container.read()
    if (paths := properties.get("partitionKey", {}).get("paths")) != ["/id"]:
        raise ConfigurationError(
            f"the container {name!r} has the partition key {paths}, and this store needs /id. "
            "Use another database or namespace."
        )
    if properties.get("defaultTtl") is None:
        logger.warning(
            "the container %s has time to live off, so expired records will stay. Set its "
            "default to -1.",
            name,
        )
    return container
