"""What every kind of cluster must do. A test module gives these a ``group`` fixture."""

from functools import partial
from typing import ClassVar

import pytest

from result_backends.testing import BackendContract
from tests.clusters.chords import check_chords
from tests.clusters.groups import namespaced
from tests.support.load import Load


class Contract(BackendContract):
    @pytest.fixture
    def another_backend(self, group, opened):
        return partial(opened, namespaced(group.url()), **group.settings)

    @pytest.fixture
    def backend(self, another_backend):
        return another_backend()


class Failover:
    #: The settings under which a failover loses nothing.
    safe: ClassVar = {}

    @pytest.mark.parametrize("fault", ["killed", "paused"])
    def test_failover_under_load_loses_nothing(self, group, fault, connect, retries):
        url, settings = namespaced(group.url()), {**group.settings, **self.safe}
        with (
            Load(connect(url, "sync", **settings), name="s") as blocking,
            Load(connect(url, "async", **settings), name="a") as awaited,
            group.failed_over(fault),
        ):
            self.during(blocking, awaited)
        assert retries.causes
        assert blocking.violations(awaited.history, dirty_reads=True) == []

    def test_chords_call_back_once_through_a_failover(self, group, shared_server):
        def fail_over():
            with group.failed_over("killed") as old:
                assert group.primary() is not old

        check_chords(shared_server("redis"), group.url(), group.settings | self.safe, fail_over)

    def during(self, *loads):
        for load in loads:
            load.progress()
