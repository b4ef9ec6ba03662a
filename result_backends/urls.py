"""Reading URLs, and showing them without their passwords.

No error here quotes the URL: in one that does not parse, any part may be a piece of a password.
"""

from __future__ import annotations

import os
import re
import warnings
from dataclasses import dataclass, field, replace
from typing import Protocol
from urllib.parse import quote, unquote

from result_backends.errors import ConfigurationError

MASK = "***"

_SCHEME = r"[A-Za-z][A-Za-z0-9+._-]*"
_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.%\w]+)\]|([^\s:@\[\]]*))(?::([0-9]*))?")
_SECRET_PARAMETER = r"pass(word|wd|phrase)|pwd|secret|token|^pass$|^(account|api)?_?key$"
_OFTEN_NO_USER = ("redis", "sentinel", "cosmos")
_ALIASES = {
    "postgres": "postgresql",
    "memcache": "memcached",
    "pymemcache": "memcached",
    "pylibmc": "memcached",
    "mongo": "mongodb",
    "sqlite3": "sqlite",
    "socket": "redis+socket",
    "unix": "redis+socket",
    "valkey": "redis",
    "valkeys": "rediss",
    "postgis": "postgresql",
    "cosmosdbsql": "cosmos",
}
_ODD_FILE_NAMES = [
    (r"\s#", "ends in a comment. Remove it, or write # as %23."),
    (r"&\w+=", "has & before its first setting. Write ? there, or & as %26."),
    (r"^file:", "holds a file: URI. Write sqlite:///results.db, or sqlite:// for a temporary one."),
]
if os.name != "nt":
    _ODD_FILE_NAMES.append((r"^/?[A-Za-z]:/|\\", "has a Windows path, and this is not Windows."))
_ENCODE_HINT = (
    "If the password holds any of # / ? @ % ; percent-encode it, as "
    "urllib.parse.quote(password, safe='') does. Elsewhere write @ as %40."
)


@dataclass(frozen=True, repr=False)
class URL:
    """One store's URL, with every part percent-decoded. It prints without its password."""

    scheme: str
    username: str | None = None
    password: str | None = None
    hosts: tuple[tuple[str, int | None], ...] = ()
    #: What follows the slash after the hosts.
    path: str = ""
    query: tuple[tuple[str, str], ...] = field(default=())
    #: The parameters that were written with a ``+``, with a space for each, as drivers read them.
    with_spaces: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    def render(self, *, reveal: bool = False, separator: str = "") -> str:
        separator = separator or ("," if self.scheme.startswith("mongodb") else ";")
        user = quote(self.username or "", safe="")
        if user and not (self.password or reveal) and self.scheme.startswith(_OFTEN_NO_USER):
            user = MASK  # likely a password whose colon was left out
        if self.password:
            user += ":" + (quote(self.password, safe="") if reveal else MASK)
        hosts = separator.join(
            (f"[{host}]" if ":" in host else quote(host, safe="")) + (f":{port}" if port else "")
            for host, port in self.hosts
        )
        plus = {name: "+" for name, _ in self.with_spaces}  # so that it reads the same again
        query = "&".join(
            f"{quote(k)}={quote(v, safe='/:,' + plus.get(k, ''))}" for k, v in self.query
        )
        path = "/" + quote(self.path, safe="/:") if self.path or query else ""
        return f"{self.scheme}://{user}{user and '@'}{hosts}{path}{query and '?'}{query}"

    def __repr__(self) -> str:
        return self.render()


class _SQLAlchemyURL(Protocol):
    def render_as_string(self, hide_password: bool = ...) -> str: ...


class _PydanticURL(Protocol):
    def unicode_string(self) -> str: ...


#: A path stands for a SQLite file.
Location = str | URL | os.PathLike[str] | _SQLAlchemyURL | _PydanticURL


def parse(text: Location) -> URL:
    """Read the URL of one store."""
    tiers = parse_tiers(text)
    if len(tiers) > 1:
        raise ConfigurationError("this URL names two stores; open it with Backend.from_url")
    return tiers[0]


def parse_tiers(given: Location) -> list[URL]:
    """Read a URL that names one store, or several with ``;`` before each further scheme."""
    if isinstance(given, URL):
        return [given]
    if isinstance(given, os.PathLike):
        if re.match(r"\w{2,}:/", path := os.fspath(given)):
            raise ConfigurationError("a Path stands for a SQLite file; give a URL as a string")
        return [URL("sqlite", path=path)]
    text = _tidied(_as_text(given))
    if re.match(r"(rb\+)?Account(Endpoint|Key)\s*=", text, re.IGNORECASE):
        return [_from_connection_string(text.removeprefix("rb+"))]
    tiers: list[URL] = []
    for part in re.split(rf";\s*(?={_SCHEME}://)", text.rstrip(";")):
        url = _parse_one(part.strip())
        if tiers and url.scheme == tiers[-1].scheme == "sentinel":
            # Celery lists sentinels as whole URLs.
            last = tiers.pop()
            url = replace(
                last,
                hosts=last.hosts + url.hosts,
                username=last.username or url.username,
                password=last.password or url.password,
                path=last.path or url.path,
                query=tuple(dict(last.query + url.query).items()),
                with_spaces=last.with_spaces + url.with_spaces,
            )
        tiers.append(url)
    return tiers


def _as_text(given: object) -> str:
    if isinstance(given, str):
        return given
    if hasattr(given, "render_as_string"):
        return str(given.render_as_string(hide_password=False))
    if hasattr(given, "unicode_string"):
        return str(given)
    raise ConfigurationError(f"a URL is a string, not {type(given).__name__}")


def _tidied(text: str) -> str:
    """Strip what a line of a .env file leaves around a URL: a mark, quotes, a comment."""
    text = text.strip().lstrip("\ufeff").strip()
    if quoted := re.fullmatch(r"""(["'])(.*?)\1\s*(#.*)?""", text, re.DOTALL):
        return quoted[2].strip()
    comment = re.search(r"\s#", text)
    # After an @ it may be part of a password, and in the name of a file that exists, part of that.
    if not comment or "@" in text[comment.start() :] or _names_a_file(text):
        return text
    return text[: comment.start()].strip()


def _names_a_file(text: str) -> bool:
    _, is_sqlite, path = text.partition("?")[0].partition("sqlite:///")
    return bool(is_sqlite) and os.path.isfile(os.path.expanduser(unquote(path)))


def _from_connection_string(text: str) -> URL:
    """Cosmos DB's ``AccountEndpoint=https://...;AccountKey=...``, as Azure's portal shows it."""
    pairs = (part.partition("=") for part in text.split(";") if part.strip())
    parts = {name.strip().lower(): value.strip() for name, _, value in pairs}
    scheme, _, rest = parts.pop("accountendpoint", "").partition("://")
    key, database = parts.pop("accountkey", None), parts.pop("database", "")
    if parts or not (rest and key):
        raise ConfigurationError(
            "a connection string has AccountEndpoint=https://..., AccountKey and perhaps Database"
        )
    query = (("tls", "false"),) if scheme.lower() == "http" else ()
    return URL("cosmos", None, key, (_parse_host(rest.strip("/")),), database, query)


def _check_file_name(path: str) -> None:
    """Any text names a file, so a slip would put the results in an odd place without a word."""
    for pattern, mend in _ODD_FILE_NAMES:
        if re.search(pattern, path):
            if not os.path.isfile(os.path.expanduser(unquote(path))):
                raise ConfigurationError(f"the SQLite URL {mend}")
            warnings.warn(f"using a file that exists, though the SQLite URL {mend}", stacklevel=2)


def _parse_one(text: str) -> URL:
    match = re.fullmatch(rf"({_SCHEME})://(.*)", text, re.DOTALL)
    if not match:
        raise ConfigurationError(
            "the URL does not start with a scheme. Write it as redis://localhost/0 or "
            "sqlite:///results.db."
        )
    scheme = re.sub(r"^(rb\+)?(db\+|cache\+)?", "", match[1].lower())
    store, plus, variant = scheme.partition("+")
    scheme = _ALIASES.get(store, store) + plus + variant
    # Azure's MongoDB connection strings end in appName=@account@.
    rest = re.sub(r"(?<=[?&]appName=)@([\w-]+)@", r"%40\1%40", match[2])
    rest, _, query = rest.partition("?")
    if scheme.startswith("sqlite"):
        rest = "/:memory:" if rest == ":memory:" else rest
        _check_file_name(rest.partition("/")[2])
    elif scheme == "memcached":
        rest = rest.removeprefix("unix:")
    authority, _, path = rest.partition("/")
    pairs = [pair for pair in query.split("&") if pair.strip()]
    userinfo, _, hosts = authority.rpartition("@")
    username, _, password = userinfo.partition(":")
    if (
        (authority and "@" in path + query)
        or re.search(r"[@#]|%(?![0-9A-Fa-f]{2})", password)
        or (authority and "#" in hosts + path + query)
    ):
        raise ConfigurationError(f"the URL has a stray #, /, ?, @ or %. {_ENCODE_HINT}")
    return URL(
        scheme,
        unquote(username) or None,
        unquote(password) or None,
        tuple(_parse_host(host.strip()) for host in re.split("[;,]", hosts) if host.strip()),
        unquote(path),
        tuple(map(_parse_parameter, pairs)),
        tuple(_parse_parameter(pair.replace("+", " ")) for pair in pairs if "+" in pair),
    )


def _parse_host(text: str) -> tuple[str, int | None]:
    match = _HOST.fullmatch(text)
    if not match or (match[3] and not 0 < int(match[3][:6]) < 65536):
        raise ConfigurationError(
            f"the URL's host is not of the form host:port, with a port from 1 to 65535. "
            f"{_ENCODE_HINT}"
        )
    return unquote(match[1] or match[2]) or "localhost", int(match[3]) if match[3] else None


def _parse_parameter(pair: str) -> tuple[str, str]:
    name, _, value = (unquote(part).strip() for part in pair.partition("="))
    if re.search(_SECRET_PARAMETER, name.lower()) or "session_token" in value.lower():
        raise ConfigurationError(
            f"the URL's query holds a secret in {name!r}, where logs would show it. Put it in "
            "the user part (scheme://user:password@host), or pass it as a setting."
        )
    return name, value


def masked(text: str) -> str:
    """Any URL without its passwords. Of one that does not parse, only the scheme is shown."""
    try:
        return ";".join(url.render() for url in parse_tiers(text))
    except ConfigurationError:
        scheme = re.match(rf"\s*(?:rb\+)?({_SCHEME}://)", text)
        return (scheme[1] if scheme else "") + MASK


def passwords_in(text: str) -> list[str]:
    """Whatever looks like a password in a URL that need not be one of ours."""
    return [unquote(found) for found in re.findall(r"://[^:/@]*:([^@]+)@", text)]


def redact(text: str, secrets: list[str]) -> str:
    """``text`` without any of the secrets, plain or percent-encoded."""
    for secret in sorted(secrets, key=len, reverse=True):
        for form in secret, quote(secret, safe="", errors="replace"), repr(secret)[1:-1]:
            text = text.replace(form, MASK)
    return text
