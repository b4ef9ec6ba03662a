"""The pytest fixture, and the fakes behind it."""

import pytest

from result_backends import ConfigurationError
from result_backends.testing import FAKES, fake_backend


@pytest.mark.parametrize("result_backend", FAKES, indirect=True)
def test_the_fixture_gives_an_empty_backend_of_each_kind(result_backend, request):
    assert result_backend.mark_as_done("t", 1)
    assert (
        result_backend.get_task_meta("t").source == request.node.callspec.params["result_backend"]
    )


def test_an_unknown_fake_is_named():
    with pytest.raises(ConfigurationError, match="Did you mean 'mongodb'"):
        fake_backend("mongo")
