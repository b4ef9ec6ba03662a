import asyncio

import pytest

from result_backends import current_task
from result_backends.testing import fake_task


def test_a_function_sees_its_id_and_attempt_only_inside_the_block():
    with fake_task("report-7", attempt=3):
        assert (current_task().task_id, current_task().attempt) == ("report-7", 3)
    with pytest.raises(RuntimeError, match="fake_task"):
        current_task()


def test_progress_is_noted_and_says_stop_once_the_task_is_revoked():
    async def job():
        return await current_task().progress_async("awaited")

    with fake_task() as task:
        assert (current_task().progress(1), asyncio.run(job())) == (True, True)
        task.revoke()
        assert (current_task().progress(2), asyncio.run(job())) == (False, False)
    assert task.reported == [1, "awaited", 2, "awaited"]


def test_progress_that_could_not_be_stored_warns_as_it_would_for_real(caplog):
    with fake_task():
        assert current_task().progress(object())
    assert "not storable" in caplog.text
