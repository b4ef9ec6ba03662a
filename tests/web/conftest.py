from types import SimpleNamespace

import pytest

from result_backends import Backend
from result_backends.testing.contract.helpers import listed
from tests.support.browser import chromium, watched_page
from tests.support.commands import start
from tests.web.dashboards import serving


@pytest.fixture
def url(url_of):
    return url_of("sqlite")


@pytest.fixture
def address(backend, url):
    backend.health()
    with serving(start("web", "--port", "0", "--url", url)) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def dashboard(tmp_path_factory):
    """One dashboard for many tests, with its process, its address and a backend on its store."""
    url = f"sqlite:///{tmp_path_factory.mktemp('dashboard')}/r.db"
    with Backend.from_url(url, history=True, final_states="SUCCESS") as backend:
        backend.health()
        process = start("web", "--port", "0", "--url", url)
        with serving(process) as address:
            yield SimpleNamespace(process=process, address=address, url=url, backend=backend)


@pytest.fixture
def tasks(dashboard):
    """The shared dashboard's store, which is emptied afterwards."""
    yield dashboard.backend
    for task_id in listed(dashboard.backend):
        dashboard.backend.forget(task_id)


@pytest.fixture
def reader(dashboard, page):
    """A page that is signed in to the shared dashboard, and whose clock a test can move on."""
    page.clock.install()
    page.goto(dashboard.address.replace("/?", "/task?id=none&"))
    return page


@pytest.fixture
def page(browser):
    with watched_page(browser, timezone_id="Asia/Tokyo", locale="en-GB") as page:
        yield page
