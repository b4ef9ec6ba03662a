"""One worker for a module's tests of workflows, and what an operator does with it."""

import uuid

import pytest

from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends.integrations.celery.rerunning import CeleryBroker
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import PATIENCE, Fleet
from tests.support.workers import quick_on


def _stand_in(*args, **kwargs):
    """Importing the workers' own tasks would give them to every app in this process."""


class Pipelines(Fleet):
    def know(self, *names):
        for name in names:
            self.app.task(name=name, shared=False)(_stand_in)

    def fixed(self, label, **keywords):
        """Return a step that takes no value from the one before, and returns its label."""
        return self.step(label, **keywords).set(immutable=True)

    def ids(self, result, label):
        """Return the ids of the failures with that label in a result's workflow."""
        tasks = self.store.workflow(result.id).tasks
        return [m.task_id for m in tasks if m.worker and m.error_type and label in m.result.args]

    def ended(self, result):
        """Wait until the task that a result stands for, and all in its workflow, are ready."""
        self.store.wait(result.id, PATIENCE)
        eventually(lambda: all(m.ready for m in self.store.workflow(result.id).tasks), PATIENCE)
        return self.store.workflow(result.id)

    def retry(self, *task_ids):
        engine = self.store.rb_engine
        operator = Operator(engine, CeleryBroker(self.app))
        return [reason for _, reason in operator.retry(targets.named(engine, task_ids))]

    def resume(self, result, mend="mended"):
        """Mend what has failed and retry it. Return the workflow once that has ended again."""
        failure = self.ended(result).first_failure
        self.open(mend)
        (refusal,) = self.retry(failure.task_id)
        assert refusal is None, refusal
        return self.ended(result)


@pytest.fixture(scope="module", params=quick_on("redis", among=["redis", "postgresql", "mongodb"]))
def pipelines_on(request, shared_server, tmp_path_factory):
    url = f"{shared_server(request.param).url()}?namespace=w{uuid.uuid4().hex[:12]}"
    with Pipelines(tmp_path_factory.mktemp("fleet"), url, shared_server("redis")) as fleet:
        fleet.know("step", "pops")
        fleet.worker(concurrency=3)
        yield fleet


@pytest.fixture
def fleet(pipelines_on, tmp_path):
    pipelines_on.folder = tmp_path
    pipelines_on.app.set_current()
    return pipelines_on


#: For a test of what does not depend on the store.
on_one_store = pytest.mark.parametrize("pipelines_on", ["redis"], indirect=True)
