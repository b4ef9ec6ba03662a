"""A backend's settings, from keywords, a URL's query or Celery's names."""

# ruff: noqa: RUF009 (_setting returns a field)

from __future__ import annotations

import inspect
import math
import os
import pkgutil
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypedDict

from result_backends._config import parsing
from result_backends._model import READY_STATES
from result_backends._model.checks import read_states
from result_backends._model.lifetimes import longest
from result_backends._retention import Keep, Retention, looks_like_rules, read_retention
from result_backends.codec.formats import parse_compression, parse_serializer
from result_backends.codec.payload import Codec
from result_backends.codec.redaction import Redact
from result_backends.errors import ConfigurationError
from result_backends.events import Observer
from result_backends.meta import Duration
from result_backends.retry.backoff import Backoff, Exponential, Linear, parse_backoff
from result_backends.urls import URL

Reader = Callable[[Any], Any]

_RETRY_POLICY = {"max_retries": 20, "interval_start": 0, "interval_step": 1, "interval_max": 1}
#: Celery's names that are not just ours with a prefix.
RENAMED = {
    "result_expires": "expires",
    "result_serializer": "serializer",
    "result_compression": "compression",
    "global_keyprefix": "namespace",
}
#: Among ``driver_options``: the MongoDB database that Celery's settings put before the URL's.
WANTED_DATABASE = "mongodb_backend_settings.database"
#: Among ``driver_options``: a function that gets each new SQLAlchemy engine.
ENGINE_CALLBACK = "database_engine_callback"
# The schemes whose drivers' own parsers read a query in that way.
_PLUS_IS_A_SPACE = "redis", "sentinel", "mongodb", "postgresql", "mysql", "mariadb", "sqlite"
# No driver of these has a parameter named retention. A store of a user's own may.
_BUILT_IN = *_PLUS_IS_A_SPACE, "rediss", "memory", "memcached", "cosmos", "django"
# Drivers' own parameters that look like misspellings of ours.
_LOOKALIKES = frozenset({"compress", "compressors", "statement_timeout", "passfile"})
# Settings that only a closer match suggests, since they resemble drivers' own, such as pool.
_EASILY_CONFUSED = frozenset(
    {
        *("spool", "spool_max_bytes", "client_timeout", "redact", "tracing", "heartbeat"),
        *("history", "journal_limit", "offload", "offload_over", "index"),
    }
)
_LARGEST_OFFLOADED = 2**30


def _retry_policy(value: Any) -> dict[str, float]:
    policy: dict[str, float] = dict(_RETRY_POLICY)
    for name, item in parsing.mapping(value).items():
        if name not in policy:
            raise ValueError(
                f"{name!r} is not one of {', '.join(policy)}.{parsing.suggestion(name, policy)}"
            )
        policy[name] = parsing.limit(item) if name == "max_retries" else parsing.duration(item)
    return policy


def _observers(value: Any) -> tuple[Observer, ...]:
    observers = tuple(value) if isinstance(value, list | tuple) else (value,) if value else ()
    if not all(map(callable, observers)):
        raise ValueError(f"expected a function or a list of functions, got {value!r}")
    if any(map(inspect.iscoroutinefunction, observers)):
        raise ValueError("observers are called on any thread and never awaited; use a plain def")
    return observers


def _exception_classes(value: Any) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise ValueError(f"expected exception classes, got {value!r}")
    return classes


def _namespace(value: Any) -> str:
    name = parsing.text(value or "").strip()
    if len(name) > 100 or not name.isprintable() or re.search("rb:(task|group)", name):
        raise ValueError(
            f"expected up to 100 printable characters without 'rb:task' or 'rb:group', got {name!r}"
        )
    return name


def _spool(value: Any) -> Path | bool:
    with suppress(ValueError):
        return parsing.flag(value)
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value).strip()):
        raise ValueError(f"expected a directory, True or False, got {value!r}")
    text = os.path.expandvars(text)
    if re.search(r"^(none|null|auto|default|(en|dis)abled?)$|://|[$\0]", text, re.IGNORECASE):
        raise ValueError("expected true, false, or a directory such as /var/spool/results")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _offload(value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"expected a folder or a URL such as s3://bucket/prefix, got {value!r}")
    text = os.path.expandvars(os.fsdecode(value).strip())
    if text.lower() in ("", "none", "null", "false", "off", "no", "0"):
        return None
    if re.search("://[^/]*:[^/]*@", text):
        raise ValueError("it holds a password. Give logins in the environment, or to fsspec")
    if re.search(r"^(true|on|yes|1)$|^\w\w+:/?[^/]|[$\0]", text, re.IGNORECASE):
        raise ValueError("expected a folder or a URL such as s3://bucket/prefix")
    scheme, is_url, rest = text.partition("://")
    return f"{scheme.lower()}://{rest}" if is_url else os.path.abspath(os.path.expanduser(text))


def _journal_limit(value: Any) -> int:
    if not 0 < (limit := parsing.count(value)) < 2**31:
        raise ValueError(f"expected a number of entries from 1 to {2**31 - 1}, got {value!r}")
    return limit


def _function(value: Any) -> Any:
    try:
        function = pkgutil.resolve_name(value.strip()) if isinstance(value, str) else value
    except (ImportError, AttributeError) as exc:
        raise ValueError(f"cannot import {value!r}: {exc}") from None
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise ValueError(f"expected a plain function, or its dotted path, got {value!r}")
    try:
        inspect.signature(function).bind("name", "value")
    except TypeError:
        raise ValueError("the function must take a part's name and its value") from None
    return function


def _tracing(value: Any) -> Any:
    with suppress(ValueError):
        return value if hasattr(value, "get_tracer") else parsing.flag(value)
    raise ValueError(f"expected true, false or a TracerProvider, got {value!r}")


def _optional(read: Reader) -> Reader:
    return lambda value: None if value is None else read(value)


def _setting(default: Any, read: Reader, *, secret: bool = False) -> Any:
    return field(default_factory=lambda: read(default), metadata={"read": read}, repr=not secret)


class RetryOptions(TypedDict, total=False):
    """The settings that one call may override."""

    always_retry: bool
    max_retries: float | None
    base_sleep_between_retries_ms: float
    max_sleep_between_retries_ms: float
    backoff: Backoff | Duration | Iterable[Duration] | None
    retry_policy: Mapping[str, Duration | None]
    call_timeout: Duration | None


class BackendOptions(RetryOptions, total=False):
    """The settings of every store, as keywords."""

    attempt_timeout: Duration
    on_event: Observer | Sequence[Observer] | None
    pass_through: type[BaseException] | Sequence[type[BaseException]]
    thread_safe: bool
    expires: Duration | None
    retention: Sequence[Keep | Mapping[str, Any]] | Keep | Mapping[str, Any] | str | None
    namespace: str | None
    serializer: str
    accept: str | Iterable[str]
    compression: str | bool | None
    max_result_bytes: int | str
    final_states: str | Iterable[str]
    spool: str | os.PathLike[str] | bool | None
    spool_max_bytes: int | str
    redact: Redact | str | None
    tracing: Any
    history: bool | None
    journal_limit: int
    offload: str | os.PathLike[str] | None
    offload_over: int | str
    create_schema: bool
    password: str | None
    driver_options: Mapping[str, Any]


class RedisOptions(BackendOptions, total=False):
    master_name: str
    min_other_sentinels: int
    sentinel_kwargs: Mapping[str, Any]
    sentinel_password: str
    wait_for_replicas: int
    index: bool


class CosmosOptions(BackendOptions, total=False):
    retry_forbidden: bool
    tls: bool


class OpenOptions(RedisOptions, CosmosOptions, total=False):
    """The keywords of ``from_url``, which may open any store."""

    client: Any
    engine: Any


@dataclass(frozen=True)
class Settings:
    """Checked settings; docs/settings.md explains each."""

    always_retry: bool = _setting(True, parsing.flag)
    max_retries: float = _setting(math.inf, parsing.limit)
    base_sleep_between_retries_ms: float = _setting(10, parsing.number)
    max_sleep_between_retries_ms: float = _setting(10_000, parsing.number)
    backoff: Backoff | None = _setting(None, _optional(parse_backoff))
    retry_policy: Mapping[str, float] = _setting({}, _retry_policy)
    call_timeout: float | None = _setting(30, parsing.optional_duration)
    attempt_timeout: float = _setting(5, parsing.positive_duration)
    on_event: tuple[Observer, ...] = _setting((), _observers)
    pass_through: tuple[type[BaseException], ...] = _setting((), _exception_classes)
    thread_safe: bool = _setting(True, parsing.flag)
    expires: float | None = _setting(86_400, parsing.lifetime)
    namespace: str = _setting("", _namespace)
    serializer: str = _setting("msgpack", parse_serializer)
    accept: frozenset[str] = _setting(
        (), lambda value: frozenset(map(parse_serializer, parsing.words(value)))
    )
    compression: str | None = _setting(None, parse_compression)
    max_result_bytes: int = _setting(64 * 2**20, parsing.size)
    final_states: frozenset[str] = _setting(
        READY_STATES, lambda value: read_states(value, READY_STATES)
    )
    create_schema: bool = _setting(True, parsing.flag)
    password: str | None = _setting(None, _optional(parsing.text), secret=True)
    driver_options: Mapping[str, Any] = _setting({}, parsing.mapping, secret=True)
    #: The settings that only this store has.
    store: Mapping[str, Any] = field(default_factory=dict, repr=False)
    spool: Path | bool | None = _setting(None, _optional(_spool))
    spool_max_bytes: int = _setting(2**30, parsing.size)
    redact: Redact | None = _setting(None, _optional(_function))
    tracing: Any = _setting(None, _optional(_tracing))
    history: bool | None = _setting(None, _optional(parsing.flag))
    journal_limit: int = _setting(10_000, _journal_limit)
    offload: str | None = _setting(None, _optional(_offload))
    offload_over: int = _setting(2**20, parsing.size)
    retention: Retention = _setting(None, read_retention)

    def lifetime(self, state: str, name: str | None) -> float | None:
        """Return the seconds for which a record is kept unless its write says, or None for ever."""
        return self.retention.lifetime(state, name, self.expires)

    def longest_lifetime(self) -> float | None:
        """Return the most seconds for which these settings keep any record, or None for ever."""
        return longest([self.expires, *(rule.expires for rule in self.retention)])

    def codec(self) -> Codec:
        limit = self.max_result_bytes
        return Codec(
            self.serializer, self.compression, self.accept, limit, self.pass_through, self.redact
        )

    def schedule(self) -> tuple[Backoff, float]:
        """The backoff and the number of retries that ``always_retry`` selects."""
        if self.always_retry:
            base, most = self.base_sleep_between_retries_ms, self.max_sleep_between_retries_ms
            return self.backoff or Exponential(base / 1000, most / 1000), self.max_retries
        policy = self.retry_policy
        linear = Linear(policy["interval_start"], policy["interval_step"], policy["interval_max"])
        return linear, min(self.max_retries, policy["max_retries"])

    def waits_for_ever(self) -> bool:
        return self.call_timeout is None and self.schedule()[1] == math.inf

    def overridden(self, policy: Mapping[str, Any]) -> Settings:
        """These settings with one call's own retry policy."""
        if fixed := set(map(canonical, policy)) & (READERS.keys() - _POLICY_READERS.keys()):
            raise ConfigurationError(
                f"unknown setting {min(fixed)!r} here: it is not about retries"
            )
        return replace(self, **_read_all(policy, _POLICY_READERS))


READERS: dict[str, Reader] = {f.name: f.metadata["read"] for f in fields(Settings) if f.metadata}
_POLICY_READERS = {name: READERS[name] for name in RetryOptions.__annotations__}


def canonical(name: str) -> str:
    name = str(name).strip().lower().replace("-", "_")
    return RENAMED.get(name, name).removeprefix("result_backend_")


def _read_all(given: Mapping[str, Any], readers: Mapping[str, Reader]) -> dict[str, Any]:
    values = {}
    for spelling, value in given.items():
        name = canonical(spelling)
        if name not in readers:
            hint = parsing.suggestion(name, readers) or f" Known: {', '.join(sorted(readers))}."
            raise ConfigurationError(f"unknown setting {spelling!r}.{hint}")
        try:
            values[name] = readers[name](value)
        except (TypeError, ValueError) as exc:
            raise ConfigurationError(f"bad value for {name}: {exc}") from None
    return values


def misspelling(name: str, value: Any, known: set[str]) -> str:
    """Return a hint, if a name that might be a driver's is more likely a slip for one of ours."""
    if not looks_like_rules(value):
        known = known - {"retention"}
    return parsing.suggestion(name, known - _EASILY_CONFUSED, 0.8) or parsing.suggestion(
        name, known & _EASILY_CONFUSED, 0.9
    )


def _rules_in_query(text: str, with_spaces: str | None) -> str:
    """Return the text, with a space for each + unless it reads as it is. urlencode writes so."""
    try:
        if with_spaces:
            read_retention(text)
    except ValueError:
        return with_spaces or text
    return text


def split_query(url: URL, store_names: Collection[str] = ()) -> tuple[dict[str, str], URL]:
    """The settings in a URL's query, and the URL with what is left for the driver."""
    known = {*READERS, *store_names}
    ours, theirs = {}, []
    spaced = dict(url.with_spaces) if url.scheme.startswith(_PLUS_IS_A_SPACE) else {}
    for spelling, value in url.query:
        name = canonical(spelling)
        if name == "retention" and name not in store_names:
            if url.scheme.partition("+")[0] not in _BUILT_IN and not looks_like_rules(value):
                theirs.append((spelling, spaced.get(spelling, value)))
            elif name in ours:
                raise ConfigurationError("the URL gives retention twice. Put the rules in one list")
            else:
                ours[name] = _rules_in_query(value, dict(url.with_spaces).get(spelling))
        elif name in known:
            ours[name] = value
        elif name not in _LOOKALIKES and (hint := misspelling(name, value, known)):
            raise ConfigurationError(f"unknown setting {spelling!r} in the URL.{hint}")
        else:
            theirs.append((spelling, spaced.get(spelling, value)))
    return ours, replace(url, query=tuple(theirs), with_spaces=())


def read_settings(given: Mapping[str, Any], store_readers: Mapping[str, Reader]) -> Settings:
    """Check every value. Of two spellings of one setting, the later wins."""
    values = _read_all(given, {**READERS, **store_readers})
    store = {name: values.pop(name) for name in store_readers if name in values}
    if values.get("offload"):
        values.setdefault("max_result_bytes", _LARGEST_OFFLOADED)
    return Settings(**values, store=store)


def overridden_by_query(settings: Mapping[str, Any], url: URL) -> dict[str, Any]:
    """``settings`` without those that the URL's query gives too."""
    in_query = {canonical(name) for name, _ in url.query}
    return {name: value for name, value in settings.items() if name not in in_query}
