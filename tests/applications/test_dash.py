from result_backends.testing.contract.helpers import eventually
from tests.applications import dash_app
from tests.support.celery_workers import broker_config, worker


def test_a_background_callback_reports_progress_and_ends(url, shared_server, tmp_path):
    config = {**broker_config(shared_server("redis")), "result_backend": f"rb+{url}"}
    with worker(config, module=dash_app.__name__) as app:
        browser = dash_app.build(app).server.test_client()
        call = {
            "output": "done.children",
            "outputs": {"id": "done", "property": "children"},
            "inputs": [{"id": "gate", "property": "children", "value": str(tmp_path / "gate")}],
            "changedPropIds": ["gate.children"],
        }

        def ask(**query):
            response = browser.post("/_dash-update-component", json=call, query_string=query)
            assert response.status_code in (200, 204), response.text
            return response.get_json(silent=True) or {}

        started = ask()
        job = {name: started[name] for name in ("cacheKey", "job")}
        assert eventually(lambda: ask(**job).get("progress")) == {"progress.children": "half way"}
        (tmp_path / "gate").touch()
        assert eventually(lambda: ask(**job).get("response")) == {"done": {"children": "finished"}}
