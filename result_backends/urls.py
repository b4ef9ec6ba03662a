"""Reading URLs, and showing them without their passwords.

No error here quotes the URL: in one that does not parse, any part may be a piece of a password.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

from result_backends.errors import ConfigurationError

MASK = "***"

_SCHEME = r"[A-Za-z][A-Za-z0-9+._-]*"
_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.%\w]+)\]|([^\s:@\[\]]*))(?::([0-9]*))?")
_SECRET_PARAMETER = re.compile(
    r"pass(word|wd|phrase)|pwd|secret|token|^pass$|^(account|api)?_?key$"
)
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
}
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
        query = "&".join(f"{quote(k)}={quote(v, safe='/:,')}" for k, v in self.query)
        path = "/" + quote(self.path, safe="/:") if self.path or query else ""
        return f"{self.scheme}://{user}{user and '@'}{hosts}{path}{query and '?'}{query}"

    def __repr__(self) -> str:
        return self.render()


def parse(text: str | URL) -> URL:
    """Read the URL of one store."""
    if isinstance(text, URL):
        return text
    tiers = parse_tiers(text)
    if len(tiers) > 1:
        raise ConfigurationError("this URL names two stores; open it with Backend.from_url")
    return tiers[0]


def parse_tiers(text: str) -> list[URL]:
    """Read a URL that names one store, or several with ``;`` before each further scheme."""
    if not isinstance(text, str):
        raise ConfigurationError(f"a URL is a string, not {type(text).__name__}")
    tiers: list[URL] = []
    for part in re.split(rf";\s*(?={_SCHEME}://)", text.strip().rstrip(";")):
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
            )
        tiers.append(url)
    return tiers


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
    authority, _, path = rest.partition("/")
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
        tuple(_parse_parameter(pair) for pair in query.split("&") if pair.strip()),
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
    if _SECRET_PARAMETER.search(name.lower()) or "session_token" in value.lower():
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
