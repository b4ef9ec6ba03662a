"""Fixtures that the fault tests share with the cluster tests."""

from contextlib import ExitStack

import pytest

from tests.support.fronts import FRONTS, open_front
from tests.support.load import Retries


@pytest.fixture(params=FRONTS)
def front(request):
    return request.param


@pytest.fixture
def retries():
    return Retries()


@pytest.fixture
def connect(retries):
    """``connect(url, front)``: a patient backend that reports to ``retries``."""
    with ExitStack() as stack:
        yield lambda url, front="sync", **settings: stack.enter_context(
            open_front(front, url, on_event=retries, **settings)
        )
