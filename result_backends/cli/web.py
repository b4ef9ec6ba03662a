"""``web``: serving the dashboard."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from typing import Any

import click

from result_backends._actions.retrying import Broker
from result_backends._display.query import query_string
from result_backends._display.viewer import Viewer
from result_backends.backend import Backend
from result_backends.cli import options, output, projects
from result_backends.cli.exits import Exit, Failure
from result_backends.errors import missing_driver

_USUAL_PORT = 5556
_SHORTEST_TOKEN = 12


def web_options(command: options.F) -> options.F:
    """Add the options that a command passes to ``serve``."""
    for option in (
        click.option("--read-only", is_flag=True, help="Refuse to retry, cancel or delete."),
        click.option(
            "--allow-host",
            "hosts",
            metavar="NAME[:PORT]",
            multiple=True,
            help="A name by which browsers reach it, as through a proxy.",
        ),
        click.option(
            "--token",
            envvar="RESULT_BACKEND_WEB_TOKEN",
            show_envvar=True,
            help="The secret to sign in with. Default: a new one, on loopback only.",
        ),
        click.option("--port", type=click.IntRange(0, 65535), help=f"Default: {_USUAL_PORT}."),
        click.option("--host", default="127.0.0.1", show_default=True, help="Listen here."),
    ):
        command = option(command)
    return command


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    port = _USUAL_PORT if port is None else port
    try:
        return socket.create_server((host, port), family=family)
    except OSError as exc:
        problem = f"cannot listen on {host}:{port}: {exc.strerror}. Try another --port or --host."
        raise Failure(problem, Exit.USAGE) from None


def serve(
    backend: Backend,
    broker: Broker | None = None,
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    token: str | None = None,
    hosts: tuple[str, ...] = (),
    read_only: bool = False,
    period: str | None = None,
) -> None:
    """Serve the dashboard until Ctrl-C."""
    host, token = host.strip().strip("[]").lower(), token and token.strip()
    if not (token or _is_loopback(host)):
        raise click.UsageError(
            f"other machines can reach {host}, so set RESULT_BACKEND_WEB_TOKEN or --token."
        )
    if token and len(token) < _SHORTEST_TOKEN:
        raise click.UsageError(f"a token has at least {_SHORTEST_TOKEN} characters.")
    try:
        import uvicorn

        from result_backends.web.standalone import standalone_app
        from result_backends.web.visit import Site
    except ModuleNotFoundError as exc:
        raise missing_driver(exc.name or "uvicorn", "web") from None
    secret = token or secrets.token_urlsafe(24)
    with _listen(host, port) as listener:
        port = listener.getsockname()[1]
        app = standalone_app(Site(Viewer(backend), broker, read_only), secret, port, [host, *hosts])
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        # One that the user chose is a password, and stays out of the output.
        params = {"period": period, "token": None if token else secret}
        output.say(f"Dashboard: {address}{query_string(params)}")
        output.note(f"It shows {backend.as_uri()}. Stop it with Ctrl-C.")
        quiet: dict[str, Any] = {"log_level": "warning", "access_log": False}
        config = uvicorn.Config(app, timeout_graceful_shutdown=2, lifespan="off", **quiet)
        try:
            uvicorn.Server(config).run([listener])
        except KeyboardInterrupt:
            return


@click.command()
@web_options
@options.url_option
def web(url: str | None, **given: Any) -> None:
    """Serve the dashboard. With an app, it can also run tasks again."""
    serve(options.open_for_long_steps(url), projects.broker_of(url), **given)
