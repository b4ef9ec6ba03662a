"""An operator's actions, as the commands and the dashboard carry them out."""

from result_backends._actions import targets
from result_backends._actions.actions import Operator


def forget_as_an_operator(backend, task_id):
    engine = backend.rb_engine
    return list(Operator(engine).forget(targets.named(engine, [task_id])))
