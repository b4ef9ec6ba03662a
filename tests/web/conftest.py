import pytest

from tests.support.browser import chromium, watched_page


@pytest.fixture
def url(url_of):
    return url_of("sqlite")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser, timezone_id="Asia/Tokyo", locale="en-GB") as page:
        yield page
