"""The dashboard on a server of its own, behind a token and a check of the host's name."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote, urlsplit

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from result_backends._display.query import query_string
from result_backends.web import safety
from result_backends.web.app import app_for
from result_backends.web.monitoring import HEALTH_PATH, METRICS_PATH
from result_backends.web.visit import Site, Visit


def _without_scheme(host: str) -> str:
    return host.strip().lower().rpartition("//")[2].partition("/")[0]


def _name_in(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(host if "//" in host else f"//{host}").hostname or ""
    return ""


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False


class _Door:
    def __init__(self, token: str, port: int, hosts: Iterable[str]) -> None:
        self._token = token
        self._names = {"localhost", *(_name_in(host) for host in hosts)} - {""}
        # Every port of a host gets its cookies, so this one does not hold the token itself.
        self._cookie = f"rb_session_{port}"
        self._session = hmac.new(token.encode(), b"session", "sha256").hexdigest()

    def is_signed_in(self, request: Request) -> bool:
        return safety.is_same(request.cookies.get(self._cookie, ""), self._session)

    def is_scrape(self, request: Request) -> bool:
        """Return whether this asks for the metrics as a bearer of the token."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Starlette has read the header's bytes as Latin-1.
        given = given.encode("latin-1").decode(errors="replace").strip()
        is_bearer = scheme.lower() == "bearer" and safety.is_same(given, self._token)
        return is_bearer and request.scope["path"] == METRICS_PATH

    def admits(self, request: Request) -> bool:
        return self.is_signed_in(request) or self.is_scrape(request)

    async def stops(self, request: Request) -> Response | None:
        """Return the answer, unless the request may go on to the dashboard."""
        path = request.scope["path"]
        # These come under any name. One has no secret to tell, and the other has shown the token.
        if path == HEALTH_PATH or self.is_scrape(request):
            return None
        if path == METRICS_PATH and not self.is_signed_in(request):
            advice = "Send the dashboard's token in the header Authorization: Bearer TOKEN\n"
            return PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})
        # A name that is not ours may be one that another site has pointed at this machine.
        name = _name_in(request.headers.get("host", ""))
        if name not in self._names and not _is_address(name):
            return PlainTextResponse("Unknown host name. If it is yours, add --allow-host.", 400)
        visit = Visit(None, request)
        given = visit.params.get("token")
        if path.startswith("/static/") or (self.is_signed_in(request) and given is None):
            return None
        if request.method == "POST":
            given = (await safety.read_form(request)).get("token")
        if given is None or not safety.is_same(given.strip(), self._token):
            interrupted = given is None and request.method == "POST"
            return visit.page("sign_in.html", 401, wrong=given is not None, interrupted=interrupted)
        rest = {key: value for key, value in visit.params.items() if key != "token"}
        response = RedirectResponse("/" + quote(path.lstrip("/")) + query_string(rest), 303)
        secure = request.scope["scheme"] == "https"
        response.set_cookie(self._cookie, self._session, secure=secure, httponly=True)
        return response


def standalone_app(site: Site, token: str, port: int, hosts: Iterable[str]) -> ASGIApp:
    allowed = frozenset(map(_without_scheme, hosts))
    door = _Door(token, port, allowed)
    dashboard = app_for(site._replace(hosts=allowed), door.admits)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await door.stops(Request(scope, receive)) if scope["type"] == "http" else None
        except ValueError as exc:
            answer = PlainTextResponse(str(exc), 400)
        await (answer or dashboard)(scope, receive, send)

    return safety.with_headers(app)
