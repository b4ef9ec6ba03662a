"""Random calls, on each store and on a dict that says what should happen."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from result_backends import Write
from result_backends.testing import FAKES, fake_backend
from tests.support.servers import STORES

IDS = ["a", "A", "a ", "\x00é"]
states = st.sampled_from(["PENDING", "STARTED", "progress", "SUCCESS", "FAILURE", "REVOKED"])
conditions = (
    st.just({})
    | st.just({"if_absent": True})
    | st.fixed_dictionaries({"if_state": st.sets(states, max_size=3)})
)
writes = st.builds(
    lambda task_id, value, state, name, condition: Write(
        task_id, value, state, name=name, **condition
    ),
    *(st.sampled_from(IDS), st.integers(), states, st.sampled_from([None, "x", "yy"]), conditions),
)
steps = st.lists(st.lists(writes, min_size=1, max_size=4) | st.sampled_from(IDS), max_size=10)
ABSENT = {"status": "PENDING", "result": None, "name": None, "exists": False, "started": False}


def expect(model, write):
    old = model[write.task_id]
    if (
        old["status"] in ("SUCCESS", "FAILURE", "REVOKED")
        or (write.if_absent and old["exists"])
        or (write.if_state is not None and old["status"] not in write.if_state)
    ):
        return False
    model[write.task_id] = {
        "status": write.state,
        "result": write.result,
        "name": write.name or old["name"],
        "exists": True,
        "started": old["started"] or write.state == "STARTED",
    }
    return True


@pytest.fixture(params=[*STORES, *(f"fake {name}" for name in FAKES)])
def backend(request, url_of, opened):
    fake, _, name = request.param.rpartition(" ")
    with fake_backend(name) if fake else opened(url_of(name)) as backend:
        yield backend


@settings(max_examples=60)
@given(steps=steps)
def test_a_store_answers_as_the_model_does(backend, steps):
    model = dict.fromkeys(IDS, ABSENT)
    for step in [*IDS, *steps]:
        if isinstance(step, str):
            backend.forget(step)
            model[step] = ABSENT
        else:
            assert backend.store_many(step) == [expect(model, write) for write in step]
            assert model == {
                task_id: {
                    **{field: meta[field] for field in ("status", "result", "name", "exists")},
                    "started": meta.started_at is not None,
                }
                for task_id, meta in backend.get_many(IDS).items()
            }
