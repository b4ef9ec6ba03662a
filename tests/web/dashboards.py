"""Reaching a dashboard, in this process or as the command that people start."""

import re
from contextlib import contextmanager
from html import unescape

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from result_backends.testing.contract.helpers import eventually
from result_backends.web import create_app


def client_for(backend, authorize=lambda request: True, **options):
    app = create_app(backend, authorize=authorize, **options)
    return TestClient(Starlette(routes=[Mount("/ops/rb", app)]), "http://testserver/ops/rb")


def post(client, path, **fields):
    client.get("/tasks")
    return client.post(path, data={**fields, "csrf": client.cookies["rb_csrf"]})


def hidden_fields(response):
    found = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', response.text)
    return {name: unescape(value) for name, value in found}


@contextmanager
def serving(process):
    """Yields the address that the command prints."""
    with process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Dashboard: http://127.0.0.1:"), process.stderr.read()
            yield line.split()[1]
        finally:
            process.terminate()


def go(page, path):
    page.goto(re.match(r"http://[^/]+", page.url)[0] + path)


def shows(page, selector, text):
    """Move the page's clock on, until a refresh has put this text in such an element."""
    found = page.locator(selector, has_text=text).filter(visible=True)
    eventually(lambda: found.count() or page.clock.run_for(500))
