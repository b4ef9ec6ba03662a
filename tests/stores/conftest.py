from functools import partial

import pytest


@pytest.fixture
def another_backend(url, opened):
    return partial(opened, url)
