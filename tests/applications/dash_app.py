"""A Dash app with a background callback, for the test and for its worker."""

import time
from pathlib import Path

import dash
from dash import Input, Output, html

from tests.support.celery_tasks import app

__all__ = ["app", "build"]


def build(celery):
    page = dash.Dash(__name__, background_callback_manager=dash.CeleryManager(celery))
    page.layout = html.Div([html.Div(id=name) for name in ("gate", "done", "progress")])

    @page.callback(
        Output("done", "children"),
        Input("gate", "children"),
        progress=Output("progress", "children"),
        background=True,
    )
    def work(set_progress, gate):
        set_progress("half way")
        while not Path(gate).exists():
            time.sleep(0.01)
        return "finished"

    return page


if app.conf.result_backend:
    build(app)
