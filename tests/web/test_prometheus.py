"""The alert rules and the metrics, as Prometheus's own programs judge them."""

import re
import subprocess
from pathlib import Path

import httpx
import pytest

from result_backends import Write
from tests.support import ROOT
from tests.support.commands import start
from tests.support.scrapes import scraped
from tests.support.servers import Server, eventually, program, skipping_if_not_installed
from tests.web.dashboards import client_for, serving

RULES = ROOT / "result_backends/web/alerts.yml"
CASES = Path(__file__).with_name("alert_tests.yml")
DOCS = (ROOT / "docs/observing.md").read_text()
TOKEN = "a-long-secret-token"


def promtool(*arguments, given=None):
    with skipping_if_not_installed():
        command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def page(backend):
    """Give a scrape that has every metric."""
    backend.store_result("t", None, "PENDING", name="export")
    backend.mark_as_started("t")
    backend.mark_as_done("t")
    client = client_for(backend)
    scraped(client, lambda figures: ("lost_tasks", "export") in figures)
    return client.get("/metrics").text


def test_each_metric_and_alert_is_documented_and_each_alert_has_its_metrics_and_a_case(page):
    served = set(re.findall(r"^result_backends_(\w+)", page, re.MULTILINE))
    alerts = set(re.findall(r"alert: (\w+)", RULES.read_text()))
    assert set(re.findall(r"result_backends_(\w+)", RULES.read_text())) < served
    assert alerts == set(re.findall(r"alertname: (\w+)", CASES.read_text()))
    assert [name for name in served | alerts if f"`{name}`" not in DOCS] == []


@pytest.mark.slow
def test_the_alerts_fire_when_they_should():
    promtool("test", "rules", CASES)


@pytest.mark.slow
def test_the_metrics_follow_prometheus_conventions(page):
    promtool("check", "metrics", given=page)


class Prometheus(Server):
    """Has the configuration that the docs show, and so scrapes one dashboard and nothing else."""

    name = "prometheus"

    def __init__(self, dashboard):
        super().__init__()
        self.dashboard = dashboard
        self._account = {}  # it may be in a home folder that is closed to others

    def initialise(self):
        (shown,) = re.findall(r"```yaml\n(.*?)```", DOCS, re.DOTALL)
        own, targets = re.subn(r"targets: .*", f'targets: ["{self.dashboard}"]', shown)
        assert targets == 1
        often = "global: {scrape_interval: 2s, evaluation_interval: 1s}\n"
        self.write("prometheus.yml", often + own)
        self.write("dashboard-token", TOKEN)
        self.write("alerts.yml", RULES.read_text())

    def command(self):
        listen = f"--web.listen-address=127.0.0.1:{self.port}"
        places = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        return [program("prometheus"), listen, *places]

    def query(self, expression):
        address = f"http://127.0.0.1:{self.port}/api/v1/query"
        answer = httpx.get(address, params={"query": expression}, trust_env=False).json()
        return [(each["metric"], float(each["value"][1])) for each in answer["data"]["result"]]


@pytest.mark.slow
def test_a_real_prometheus_scrapes_the_dashboard_and_sees_failures(backend, url, own_server):
    odd = 'a"} 1\n\\n日本語\0'
    for name, outcome in (odd, (KeyError(), "FAILURE")), ("export", (1, "SUCCESS")):
        backend.store_many(Write(f"{outcome[1]}{n}", *outcome, name=name) for n in range(50))
    with serving(start("web", "--port", "0", "--url", url, RESULT_BACKEND_WEB_TOKEN=TOKEN)) as at:
        prometheus = own_server(Prometheus(at.split("/")[2]))
        tasks = eventually(lambda: prometheus.query("result_backends_tasks > 0"))
        found = {(labels["name"], labels["state"], count) for labels, count in tasks}
        assert found == {(odd, "FAILURE", 50), ("export", "SUCCESS", 50)}
        failing = 'ALERTS{alertname="ResultBackendsTasksFailing"}'
        alerts = eventually(lambda: prometheus.query(failing))
        assert [labels["name"] for labels, _ in alerts] == [odd]
        eventually(lambda: prometheus.query('up{job="result_backends"} == 1'))
