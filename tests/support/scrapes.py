"""Reading what a dashboard tells Prometheus, and counting what that takes from the store."""

from contextlib import contextmanager
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

from result_backends._engine.engine import Engine
from result_backends._model import Record
from result_backends.testing.contract.helpers import eventually


def figures_in(response):
    """Return a scrape's numbers, by the metric's short name and then its labels' values."""
    assert response.status_code == 200, response.text
    samples = [s for each in text_string_to_metric_families(response.text) for s in each.samples]
    figures = {(s.name.removeprefix("result_backends_"), *s.labels.values()): s for s in samples}
    assert len(figures) == len(samples), "a series is there twice"
    return {key: sample.value for key, sample in figures.items()}


@contextmanager
def records_sent():
    """Yield a list, which gets the number of records in each answer to a search or a scan."""
    sent, run = [], Engine.run

    def counting(engine, operation, method, *args):
        answer = run(engine, operation, method, *args)
        page = answer[0] if isinstance(answer, tuple) else answer or ()
        sent.append(sum(isinstance(each, Record) for each in page))
        return answer

    with patch.object(Engine, "run", counting):
        yield sent


def scraped(client, until=lambda figures: figures["reading_ok", "tasks"]):
    """Scrape until the figures meet a condition, and return them."""

    def meeting_it():
        figures = figures_in(client.get("/metrics"))
        return until(figures) and figures

    return eventually(meeting_it, 60)
