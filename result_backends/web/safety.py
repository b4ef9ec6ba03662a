"""Keeping other sites from using the dashboard through its users' browsers."""

from __future__ import annotations

import hmac
import re
import secrets
from urllib.parse import parse_qsl, urlsplit

from starlette.datastructures import ImmutableMultiDict, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

Params = ImmutableMultiDict[str, str]

CSRF_COOKIE = "rb_csrf"
_LARGEST_FORM = 2**20
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class Forbidden(Exception):
    """Refuses a request, with a message for the user."""


def with_headers(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await app(scope, receive, send_with_headers)

    return guarded


def params_in(data: bytes) -> Params:
    """Parse a query or a form. Unlike Starlette's reader, this changes no task id."""
    return Params(parse_qsl(data.decode("latin-1"), errors="surrogatepass"))


def is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(*(text.encode(errors="replace") for text in (given, secret)))


def csrf_token(request: Request) -> str:
    """Return the browser's own token, or a new one."""
    kept = request.cookies.get(CSRF_COOKIE, "")
    return kept if re.fullmatch(r"[\w-]{32}", kept, re.ASCII) else secrets.token_urlsafe(24)


async def read_form(request: Request) -> Params:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_FORM:
            raise ValueError("the form is over 1 MiB. For so many tasks, use a filter")
    return params_in(bytes(body))


async def checked_form(request: Request, hosts: frozenset[str] | None) -> Params:
    """Return a form that the dashboard's own page sent, or raise ``Forbidden``.

    The origin counts too, since every port of a host shares its cookies.
    """
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    form = await read_form(request)
    if site not in (None, "same-origin") or not is_same(form.get("csrf", ""), csrf_token(request)):
        raise Forbidden(
            "This form did not come from the dashboard. Reload its page, and try again."
        )
    # Over plain HTTP, browsers send no Sec-Fetch-Site to any host but their own.
    if site is None and origin is not None:
        _check_origin(request, urlsplit(origin).netloc.lower(), hosts)
    return form


def _check_origin(request: Request, sender: str, hosts: frozenset[str] | None) -> None:
    host = request.headers.get("host", "").lower()
    # Another site's page cannot make a browser send this header.
    forwarded = request.headers.get("x-forwarded-host", "").partition(",")[0].strip().lower()
    # A name alone does not vouch for port 80 of a host where the dashboard has another port.
    allowed = (hosts or frozenset()) - {host.rpartition(":")[0]}
    if not (sender and sender in {host, forwarded, *allowed}):
        option = f", or start the dashboard with --allow-host {sender}"
        raise Forbidden(
            f"This form came from {sender or 'an unnamed site'}, but reached the dashboard as "
            f"{host}. If that is your own proxy's doing, have it pass on Host or X-Forwarded-Host"
            f"{option if sender and hosts is not None else ''}."
        )
