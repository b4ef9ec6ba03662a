import uuid

import pytest

from tests.support.celery_tasks import make_app
from tests.support.celery_workers import broker_config, worker
from tests.support.servers import STORES


@pytest.fixture(scope="module", params=[*STORES, "redis;mongodb"])
def running(request, shared_server, tmp_path_factory):
    file = f"sqlite:///{tmp_path_factory.mktemp('celery')}/r.db"
    urls = [file if s == "sqlite" else shared_server(s).url() for s in request.param.split(";")]
    config = {
        **broker_config(shared_server("redis")),
        "result_backend": "rb+" + ";".join(urls),
        "result_backend_transport_options": {
            "global_keyprefix": f"c{uuid.uuid4().hex[:8]}",
            "max_result_bytes": 500_000,
        },
        "result_extended": True,
        "result_chord_retry_interval": 0.1,
    }
    with worker(config) as app:
        yield app


@pytest.fixture
def app(running):
    """A client of a real prefork worker, on each store."""
    running.set_current()
    return running


@pytest.fixture
def configured():
    """``configured(url, **settings)``: the backend of an app without a worker."""
    backends = []

    def backend(url="memory://", options=None, **settings):
        if options is not None:
            settings["result_backend_transport_options"] = options
        app = make_app(result_backend=f"rb+{url}", **settings)
        app.set_current()
        backends.append(app.backend)
        return app.backend

    yield backend
    for each in backends:
        each.store.close()
