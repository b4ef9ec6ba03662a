"""The dashboard's answers, without a browser."""

import re

import pytest

from result_backends import Write
from result_backends.testing.contract.helpers import eventually, listed
from result_backends.web import create_app
from tests.support.commands import run
from tests.support.servers import PASSWORD, Redis
from tests.web.dashboards import client_for, hidden_fields, post

PAGES = "/", "/tasks", "/part/activity", "/part/lapsed", "/part/tabs", "/part/rows?id=t"
unpickled = []


class Loud:
    def __reduce__(self):
        return note_unpickling, ()


def note_unpickling():
    unpickled.append(True)
    return "unpickled text"


@pytest.mark.parametrize("kind", ["sqlite", "redis", "mongodb", "postgresql", "mariadb"])
def test_every_page_on_every_store_that_lists(url_of, opened, kind):
    backend = opened(url_of(kind), history=True)
    client = client_for(backend)
    assert "No tasks yet" in client.get("/tasks").text
    backend.claim("lapsed", lease=0.05, name="stuck")
    backend.mark_as_started("t", name="export")
    backend.mark_as_failure("t", KeyError("k"))
    for path in *PAGES, "/task?id=t":
        response = client.get(path)
        assert response.status_code == 200
        assert PASSWORD not in response.text
        assert all(
            link.startswith(("/ops/rb/", "#")) for link in re.findall('href="(.*?)"', response.text)
        )
    assert "error_type=KeyError" in client.get("/part/activity").text
    eventually(lambda: "stuck" in client.get("/part/lapsed").text)


def test_a_state_that_no_task_is_in_gets_a_suggestion(opened):
    backend = opened("memory://")
    backend.store_result("t", None, "RECEIVED", name="a")
    client = client_for(backend)
    for typed, meant in ("FAILED", "FAILURE"), ("cancelled", "REVOKED"), ("received", "RECEIVED"):
        link = f'Did you mean <a href="/ops/rb/tasks?state={meant}&amp;name=a">'
        assert link in client.get(f"/tasks?state={typed}&name=a").text
    for query in "state=failure", "state=RECEIVED&name=b", "state=xyz":
        assert "Did you mean" not in client.get(f"/tasks?{query}").text


def test_a_store_that_cannot_list_says_so_and_still_shows_a_task(url_of, opened):
    backend = opened(url_of("memcached"))
    backend.mark_as_done("t", "forty-two")
    client = client_for(backend)
    for path in "/", "/tasks":
        assert "open a task by its id" in client.get(path).text
    assert "forty-two" in client.get("/tasks?q=t").text


def test_an_outage_is_explained(own_server, opened):
    server = own_server(Redis())
    client = client_for(opened(server.url()))
    with server.paused():
        response = client.get("/tasks")
    assert (response.status_code, "no answer within 2 s" in response.text) == (503, True)
    assert PASSWORD not in response.text


def test_pages_open_on_a_full_disk(backend, monkeypatch):
    backend.mark_as_done("t", "forty-two")
    monkeypatch.setattr("shutil.disk_usage", lambda path: (10**9, 10**9, 0))
    text = client_for(backend).get("/tasks").text
    assert ("forty-two" in text, "unhealthy" in text) == (True, True)


@pytest.mark.parametrize("query", ["since=soon", "cursor=x", "tag=" + "x" * 101, "q=%ff"])
def test_a_bad_filter_is_explained(backend, query):
    assert client_for(backend).get(f"/tasks?{query}").status_code == 400


def test_authorize_guards_every_page(backend):
    async def nobody(request):
        return False

    backend.mark_as_done("t", "secret")
    for authorize in nobody, lambda request: None:
        client = client_for(backend, authorize)
        answers = [client.get(path) for path in (*PAGES, "/task?id=t", "/download?id=t")]
        answers += [client.post(path) for path in ("/confirm", "/act", "/task?id=t")]
        assert {(r.status_code, "sqlite" in r.text) for r in answers} == {(403, False)}
    with pytest.raises(TypeError, match="authorize"):
        create_app(backend, authorize=True)


def test_an_action_needs_the_token_the_origin_and_the_right(backend):
    backend.mark_as_done("t")
    client = client_for(backend)
    order = hidden_fields(post(client, "/confirm", action="forget", id="t"))
    del order["csrf"]
    assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
    signed = {**order, "csrf": client.cookies["rb_csrf"]}
    refused = [
        client.post("/act", data=order),
        client.post("/act", data=signed, headers={"Origin": "http://testserver:81"}),
        client.post("/act", data=signed, headers={"Sec-Fetch-Site": "same-site"}),
        post(client_for(backend, read_only=True), "/act", **order),
    ]
    assert [response.status_code for response in refused] == [403] * 4
    assert backend.get_task_meta("t").exists
    assert "Deleted 1 task" in client.post("/act", data=signed).text
    assert not backend.get_task_meta("t").exists


def test_an_action_on_a_filter_takes_no_more_than_was_confirmed(backend):
    backend.store_many(Write(str(n), 1, "SUCCESS", name=f"n{n % 2}") for n in range(120))
    client = client_for(backend)
    asked = post(client, "/confirm", action="forget", scope="filter", name="n0")
    assert "Delete 60 tasks?" in asked.text
    backend.mark_as_done("later", name="n0")
    assert client.post("/act", data=hidden_fields(asked) | {"seen": ""}).status_code == 400
    assert "Deleted 60 tasks" in client.post("/act", data=hidden_fields(asked)).text
    assert (listed(backend, name="n0"), backend.count_tasks()) == (["later"], 61)


def test_without_the_app_retry_says_what_is_missing(backend):
    backend.mark_as_failure("failed", KeyError())
    backend.mark_as_started("running")
    client = client_for(backend)
    assert "needs its app" in post(client, "/confirm", action="retry", id="failed").text
    assert "Cancel 1 task?" in post(client, "/confirm", action="cancel", id="running").text


def test_a_record_is_unpickled_only_when_asked(url, opened):
    backend = opened(url, serializer="pickle", history=True)
    backend.mark_as_started("t", Loud())
    backend.emit("t", Loud())
    backend.mark_as_failure("t", Loud())
    client, unpickled[:] = client_for(backend), []
    for path in *PAGES, "/download?id=t", "/task?id=t":
        text = client.get(path).text
    assert (unpickled, "I trust its writer" in text) == ([], True)
    assert "unpickled text" not in post(client_for(opened(url)), "/task?id=t").text
    assert unpickled == []
    assert "unpickled text" in post(client, "/task?id=t").text


@pytest.mark.parametrize(
    "value", ["é" * 10**6, bytes(10**6), list(range(10**5))], ids=["text", "bytes", "list"]
)
def test_a_huge_result_is_abridged_and_downloads_whole(backend, value):
    backend.mark_as_done("t", value)
    client = client_for(backend)
    text, whole = client.get("/task?id=t").text, client.get("/download?id=t")
    assert (len(text) < 50_000, "abridged" in text) == (True, True)
    assert value in (whole.content, whole.text) or value == whole.json()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--host", "0.0.0.0"], "RESULT_BACKEND_WEB_TOKEN"), (["--token", "short"], "at least 12")],
)
def test_the_command_refuses_an_open_door(url, arguments, message):
    assert message in run("web", *arguments, "--url", url, code=2).stderr


def test_a_tasks_page_says_when_it_leaves_entries_out(opened):
    backend = opened("memory://", history=True, journal_limit=600)
    client = client_for(backend)
    backend.mark_as_started("t")
    backend.emit("t", "early output")
    for done in range(510):
        backend.mark_as_started("t", {"done": float(done), "total": 10**400})
    text = client.get("/task?id=t").text
    assert ("early output" in text, "may be missing" in text) == (True, False)
    for line in range(600):
        backend.emit("t", line)
    text = client.get("/task?id=t").text
    assert ("the first 100 lines" in text, "may be missing" in text) == (True, True)
