"""What keeps other sites from using the dashboard through its users' browsers."""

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
    """Its message is for the user."""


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
    """Unlike Starlette's reader, it lets any task id through unchanged."""
    return Params(parse_qsl(data.decode("latin-1"), errors="surrogatepass"))


def is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(*(text.encode(errors="replace") for text in (given, secret)))


def csrf_token(request: Request) -> str:
    """The browser's own, or a new one."""
    kept = request.cookies.get(CSRF_COOKIE, "")
    return kept if re.fullmatch(r"[\w-]{32}", kept, re.ASCII) else secrets.token_urlsafe(24)


async def read_form(request: Request) -> Params:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_FORM:
            raise ValueError("the form is over 1 MiB. For so many tasks, use a filter")
    return params_in(bytes(body))


async def checked_form(request: Request) -> Params:
    """The origin counts too, since every port of a host shares its cookies."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site:
        foreign = site != "same-origin"
    else:
        foreign = origin is not None and urlsplit(origin).netloc != request.headers.get("host")
    form = await read_form(request)
    if foreign or not is_same(form.get("csrf", ""), csrf_token(request)):
        raise Forbidden(
            "This form did not come from the dashboard. Reload its page, and try again."
        )
    return form
