"""``Visit``: one request, and rendering its answer."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse

from result_backends._actions.retrying import Broker
from result_backends._display import values, words
from result_backends._display.orders import field_of
from result_backends._display.query import CARRIED, FIELDS, LABELS, TIMES, exactly, query_string
from result_backends._display.viewer import Viewer, states_in_order
from result_backends.meta import Health
from result_backends.web import safety

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "number": "{:,}".format,
    "counted": words.counted,
    "span": words.span,
    "line": words.printable,
    "summary": values.summary,
    "has_failed_unsent": values.has_failed_unsent,
    "run_time": values.run_time,
    "iso": datetime.isoformat,
    "quoted": field_of,
    "state_class": words.state_class,
    "sentence": words.sentence,
}
_templates.globals |= {"LABELS": LABELS, "TIMES": TIMES, "FIELDS": FIELDS, "CARRIED": CARRIED}
_templates.globals |= {"exactly": exactly, "states_in_order": states_in_order}


class Site(NamedTuple):
    viewer: Viewer
    broker: Broker | None
    read_only: bool
    #: What ``--allow-host`` gave, or None for a dashboard that is mounted in an app.
    hosts: frozenset[str] | None = None


class Visit:
    """Answers one request. ``site`` is None for somebody who may not see it."""

    def __init__(self, site: Site | None, request: Request) -> None:
        self._site, self._request = site, request
        self._prefix = quote(request.scope.get("root_path", "").rstrip("/"))
        self.form = safety.Params()
        self.health: Health | None = None
        self._csrf = safety.csrf_token(request)

    @cached_property
    def params(self) -> safety.Params:
        return safety.params_in(self._request.scope["query_string"])

    @property
    def site(self) -> Site:
        assert self._site
        return self._site

    def url(self, path: str, /, **params: object) -> str:
        return self._prefix + path + query_string(params)

    def redirect(self, path: str, /, **params: object) -> Response:
        return RedirectResponse(self.url(path, **params), 303)

    def _render(self, template: str, context: dict[str, Any]) -> Iterator[str]:
        shared = {"url": self.url, "site": self._site, "health": self.health, "csrf": self._csrf}
        return _templates.get_template(template).generate(shared | context)

    def page(self, template: str, status: int = 200, /, **context: Any) -> Response:
        text = "".join(self._render(template, context))
        return self._finished(Response(_encoded(text), status, media_type="text/html"))

    def streamed_page(self, template: str, /, **context: Any) -> Response:
        """Send a page in parts, for a template that does its work as it is rendered."""
        chunks = map(_encoded, self._render(template, context))
        unbuffered = {"X-Accel-Buffering": "no"}
        return self._finished(StreamingResponse(chunks, 200, unbuffered, "text/html"))

    def problem(self, status: int, title: str, detail: str, kind: str | None = None) -> Response:
        return self.page("problem.html", status, title=title, detail=detail, kind=kind)

    def _finished(self, response: Response) -> Response:
        response.headers["Cache-Control"] = "no-store"
        if self._site and self._request.cookies.get(safety.CSRF_COOKIE) != self._csrf:
            secure = self._request.scope["scheme"] == "https"
            path = self._prefix or "/"
            response.set_cookie(
                safety.CSRF_COOKIE, self._csrf, path=path, secure=secure, httponly=True
            )
        return response


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
