"""The pytest plugin, which pytest loads by itself."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from result_backends.backend import Backend
from result_backends.testing.fakes import fake_backend


@pytest.fixture
def result_backend(request: pytest.FixtureRequest) -> Iterator[Backend]:
    """An empty backend in memory. Parametrize it indirectly with names from FAKES for others."""
    with fake_backend(getattr(request, "param", "memory")) as backend:
        yield backend
