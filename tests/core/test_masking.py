"""What a failure names like a credential is not stored, and harmless data is."""

import asyncio
import collections
import dataclasses
import json
import random
import sqlite3
import subprocess
import threading
import urllib.request
from base64 import b64encode
from contextlib import closing

import aiohttp
import httpx
import jsonschema
import marshmallow
import pydantic
import pytest
import requests
from click.testing import CliRunner

from result_backends import AsyncBackend, Backend, Tracker, Write, register_type
from result_backends._display.task import TaskView
from result_backends._display.values import download, summary
from result_backends.cli.app import main
from result_backends.codec import values
from result_backends.codec.credentials import is_credential
from result_backends.codec.error_data import outline
from result_backends.testing import inject_failures
from tests.core.test_hostile_values import raised, throw, with_attributes
from tests.core.test_redaction import payloads
from tests.support.http_server import serving

SECRET, OTHER = "hunter2-9f8a7b", "zq7/Yw+31 k"


@pytest.fixture(params=["msgpack", "json", "pickle"])
def backend(request):
    return Backend.from_url("memory://", serializer=request.param, final_states=())


def stored(backend, error):
    """Return what a reader gets, having checked its class and that no secret was stored."""
    backend.mark_as_failure("t", raised(throw, error))
    assert b"9f8a7b" not in payloads(backend)
    assert b"zq7" not in payloads(backend)
    result = backend.get_task_meta("t").result
    assert type(result) is type(error)
    return result


def masked(text):
    backend = Backend.from_url("memory://")
    backend.mark_as_failure("t", ValueError(text))
    return str(backend.get_task_meta("t").result)


CREDENTIALS = """password PGPASSWORD passwd pwd db_pass new_password1 password_hash passphrase
    api_key apiKey APIKey X-Api-Key apikey api_keys aws_secret_access_key SECRET_KEY_BASE secret
    client_secret private_key AccountKey Ocp-Apim-Subscription-Key token access_token csrftoken
    refresh_tokens X-Amz-Security-Token X-Amz-Signature Authorization Proxy-Authorization auth
    Cookie Set-Cookie sessionid JSESSIONID credentials DB_PASSWORD_PROD _token"""
HARMLESS = """key keys author authority token_count token_type max_tokens tokens tokenizer
    next_token
    NextPageToken eos_token primary_key foreign_key cache_key routing_key idempotency_key Key monkey
    public_key secretary secret_name SecretId password_length password_file api_key_id passed bypass
    first_pass compass session_count possession WWW-Authenticate auth_method signature code"""


def test_which_names_are_credentials():
    assert [name for name in CREDENTIALS.split() if not is_credential(name)] == []
    assert [name for name in CREDENTIALS.split() if masked(f"{name}=a1") != f"{name}=***"] == []
    assert [name for name in HARMLESS.split() if is_credential(name)] == []


class Denied(Exception):
    def __init__(self, user, *, api_key, password):
        self.user, self.api_key, self.password = user, api_key, password

    def __str__(self):
        return f"{self.user} was denied with {self.api_key} and {self.password!r}"


def denied():
    return Denied("ada", api_key=SECRET, password=OTHER)


def test_attributes_are_masked_and_so_is_a_message_that_quotes_them(backend):
    original = denied()
    error = stored(backend, original)
    assert vars(error) == {"user": "ada", "api_key": "***", "password": "***"}
    assert str(error) == "ada was denied with *** and '***'"
    assert backend.get_task_meta("t").traceback.endswith(f"Denied: {error}\n")
    assert original.api_key == SECRET


@pytest.mark.parametrize("password", [12345678, "a", b"\xff\x00", ("u", "p"), None, ""])
def test_an_error_keeps_its_class_whatever_was_masked(password):
    error = stored(Backend.from_url("memory://"), Denied("ada", api_key=SECRET, password=password))
    assert error.password in ("***", b"***", ("***", "***")) or error.password == password
    assert (error.password == password) == (not password)


def test_and_where_its_message_quotes_a_part(backend):
    assert str(stored(backend, with_attributes(Expired(), token=SECRET))) == "*** has expired"


class Expired(Exception):
    def __str__(self):
        return f"{self.token[:3]} has expired"


@dataclasses.dataclass
class Login:
    user: str
    password: str


class Model(pydantic.BaseModel):
    api_key: str


class Client:
    def __init__(self, token):
        self.host, self.token = "db", token

    def __repr__(self):
        return f"<Client of {self.token}>"


class Registered(Client):
    pass


register_type(Registered, "tests.Registered", vars, lambda data: Registered(data["token"]))
Pair = collections.namedtuple("Pair", "user secret")

HOLDERS = {
    "nested mappings": lambda: {"a": [{"b": ({"Password": SECRET},)}]},
    "an ordered dict": lambda: collections.OrderedDict(token=SECRET),
    "beside what cannot be stored": lambda: {"lock": threading.Lock(), "db": {"pwd": SECRET}},
    "under a credential's name": lambda: {"credentials": {"a": [SECRET]}, "auth": ("u", OTHER)},
    "a dataclass": lambda: Login("ada", SECRET),
    "a model": lambda: Model(api_key=SECRET),
    "a named tuple": lambda: [Pair("ada", SECRET)],
    "an object": lambda: Client(SECRET),
    "a registered type": lambda: Registered(SECRET),
    "pairs": lambda: [(b"accept", b"*"), (b"x-api-key", SECRET.encode())],
    "a name and a value": lambda: [{"name": "DB_PASSWORD", "value": SECRET}],
    "a command line": lambda: ["mysql", "--password", OTHER, f"--token={SECRET}"],
    "a key": lambda: {f"https://h/?key={SECRET}": 1},
    "bytes": lambda: b'\xff{"access_token": "%b"}' % SECRET.encode(),
    "another error": lambda: [denied()],
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_at_any_depth_of_arguments_and_attributes(backend, kind):
    stored(backend, ValueError(HOLDERS[kind]()))
    stored(backend, KeyError("bad", HOLDERS[kind]()))
    error = with_attributes(OSError(2, f"{SECRET} is bad"), held=HOLDERS[kind](), size=3)
    error = stored(backend, error)
    assert (error.errno, error.strerror, error.size) == (2, "*** is bad", 3)


def test_the_rest_of_a_value_stays(backend):
    urls = {f"https://h/?key={secret}": n for n, secret in enumerate([SECRET, "other"])}
    held = {"login": Login("ada", SECRET), "db": {"port": 1, "password": 2}, "urls": urls}
    error = stored(backend, with_attributes(ValueError(), **held))
    assert vars(error.login) == {"user": "ada", "password": "***"}
    assert (error.db, list(error.urls.values())) == ({"port": 1, "password": "***"}, [0, 1])


def test_chained_and_grouped_errors(backend):
    for link in "__cause__", "__context__":
        error = RuntimeError(f"gave up on {SECRET}")
        setattr(error, link, denied())
        assert str(stored(backend, error)) == "gave up on ***"
    group = stored(backend, ExceptionGroup("all", [ExceptionGroup("inner", [denied()])]))
    assert group.exceptions[0].exceptions[0].api_key == "***"


def test_a_failure_that_is_too_large_to_keep_whole(backend):
    error = with_attributes(ValueError(f"{SECRET} " * 50_000), token=SECRET)
    assert str(stored(backend, error)).startswith("*** *** ")


TEXTS = [
    "postgresql://<ada:p@ss>@db/app and redis://<:pa/ss>@cache:6379/0",
    "GET https://h/a?q=1&key=<AIza9>&sig=<a%2Fb>#top failed",
    "https://h/?next=https%3A%2F%2Fh%3Ftoken%3D<abc>%26a%3D1",
    "password=<p%40ss>&user[token]=<abc>&grant_type=password",
    '{"access_token": "<a\\"b>", "expires_in": 3600, "password":<12345>}',
    '{"ok": false, "refresh_token": "<cut sho>',
    '{"body": "{\\"api_key\\": \\"<abc>\\", \\"n\\": 1}"}',
    '{"credentials": {"user": "<ada>", "keys": ["<k1>"]}, "n": "kept"}',
    '[{"name": "DB_PASSWORD", "value": "<abc>"}]',
    "Login(user='ada', password='<it is long>', auth=Basic('<u>', '<p>'))",
    "[('Accept', '*'), ('X-Api-Key', '<abc>')]",
    "Authorization: <Basic dTpw>\r\nCookie: <a=1; b=2>\r\nAccept: */*",
    "sent Bearer <eyJ0.eyJ1.c2ln> in vain",
    "Invalid API key: <sk-123>. Ask for another.",
    "Incorrect API key provided: <sk-123>, and password: <hunter>",
    '{"password":\n  "<abc>", "token" : "<def>"}',
    "Server=db;Uid=ada;Pwd=<a1>;Port=1",
    "host=db password=<a;b,c> port=1",
    "Key (api_key)=(<abc>) already exists.",
    "CREATE ROLE ada PASSWORD '<abc>'",
    "mysql --password <abc> --host db",
]


@pytest.mark.parametrize("marked", TEXTS)
def test_text_that_names_a_credential(marked):
    parts = marked.replace(">", "<").split("<")
    assert masked("".join(parts)) == "***".join(parts[::2])


def test_xml():
    assert masked("<a><SessionToken>x y</SessionToken></a>") == (
        "<a><SessionToken>***</SessionToken></a>"
    )


@pytest.mark.parametrize(
    "text",
    [
        "Invalid token: it has expired",
        "InvalidToken: expired",
        "cannot get a token: 503 Service Unavailable, or refresh the token: OSError(111)",
        "secret 'prod/db' not found",
        "Unexpected token '<' in JSON",
        "password: This field is required.",
        '{"password": ["This field is required."], "token": null, "max_tokens": 5, "key": "a"}',
        "missing ('password', 'username')",
        "UPDATE users SET password=%(password)s, token = ? WHERE primary_key=7",
        "https://h:8080/@ada?author=ada&page_token=abc&mail=a@b",
        "Basic authentication failed for Bearer tokens",
        "Access denied for user 'root'@'localhost' (using password: YES)",
        "cannot refresh the token: HTTPSConnectionPool(host='example.com', port=443): timed out",
        "cannot fetch credentials: [Errno 111] Connection refused",
        "cannot open a session: ConnectionRefusedError",
        "docker login --password-stdin example.com && psql --no-password orders",
    ],
)
def test_harmless_text_stays(text):
    assert masked(text) == text


class InvalidToken(Exception):
    pass


@pytest.mark.parametrize("grouped", [False, True])
def test_an_errors_class_names_no_credential_in_a_sentence(backend, grouped):
    error = raised(throw, InvalidToken("ada@example.com has none"))
    stored(backend, ExceptionGroup("all", [error]) if grouped else error)
    assert "InvalidToken: ada@example.com has none" in backend.get_task_meta("t").traceback
    assert str(stored(backend, InvalidToken(SECRET))) == "***"
    assert str(stored(backend, InvalidToken(f"token={SECRET} is old"))) == "token=*** is old"


def unmasked(kind, result, traceback):
    """Return a failure's payload as a version without masking stored it."""
    head = values.dumps(result)
    body = head + values.dumps([traceback, None])
    return b"rb1 msgpack - %b %d\n%b" % (kind, len(head), body)


@pytest.mark.parametrize("kind", [b"error", b"value"])
def test_a_failure_that_was_stored_unmasked_is_not_shown_so(tmp_path, kind):
    url, text = f"sqlite:///{tmp_path}/r.db", f"401 for https://h/a?token={SECRET}"
    result = outline(ValueError(text)) if kind == b"error" else text
    with Backend.from_url(url) as backend:
        backend.mark_as_failure("t", ValueError())
        with closing(sqlite3.connect(tmp_path / "r.db")) as database, database:
            payload = unmasked(kind, result, f"ValueError: {text}")
            database.execute("UPDATE rb_tasks SET payload = ?", [payload])
        meta = backend.get_task_meta("t")
        view = TaskView(backend.rb_engine, meta, needs_trust=False)
    assert str(meta.result) == text
    outputs = [meta.to_json(), summary(meta), download(meta)[0], view.result]
    outputs.append(view.traceback and vars(view.traceback))
    for command in ["get", "t"], ["get", "t", "--json"], ["list", "--json"], ["watch", "t"]:
        outputs.append(CliRunner().invoke(main, [*command, "--url", url]).output)
    for output in map(str, outputs):
        assert ("token=***" in output, SECRET in output) == (True, False), output


def test_harmless_data_stays(backend):
    held = dict.fromkeys(HARMLESS.split(), "some-value-1") | {"has_password": True, "token": None}
    held["env"] = {"PWD": "/srv/app"}
    error = stored(backend, with_attributes(KeyError("password"), **held))
    assert (error.args, vars(error)) == (("password",), held)


def test_source_lines_lose_only_literals(backend):
    def log_in(password):
        return dict(password=password, note="token: " + password, api_key="hunter2-9f8a7b")[0]  # noqa: C408

    stored(backend, raised(log_in, "x"))
    line = 'dict(password=password, note="token: " + password, api_key="***")[0]'
    assert line in backend.get_task_meta("t").traceback


@pytest.fixture(scope="module")
def host():
    def refuse(headers):
        body = {"access_token": SECRET, "error": f"{headers['X-Api-Key']} is revoked"}
        return 401, {"Set-Cookie": f"id={SECRET}; Domain=127.0.0.1"}, json.dumps(body).encode()

    with serving(refuse) as address:
        yield address


QUERY, HEADERS = "/a?page=2&key=zq7-query", {"X-Api-Key": "zq7-header"}


@pytest.mark.parametrize("client", [requests, httpx])
def test_requests_and_httpx(backend, host, client):
    response = client.get(f"http://ada:zq7-login@{host}{QUERY}", headers=HEADERS)
    error = stored(backend, raised(response.raise_for_status))
    assert b64encode(b"ada:zq7-login") not in payloads(backend)
    assert error.response.json() == {"access_token": "***", "error": "*** is revoked"}
    assert error.request.url == f"http://***@{host}/a?page=2&key=***"
    assert error.request.url in str(error)


def test_aiohttp(backend, host):
    async def fetch():
        async with aiohttp.ClientSession(headers=HEADERS, raise_for_status=True) as session:
            await session.get(f"http://{host}{QUERY}")

    error = stored(backend, raised(asyncio.run, fetch()))
    assert (error.status, error.headers["set-cookie"]) == (401, "***")
    assert f"http://{host}/a?page=2&key=***" in str(error)


def test_urllib(backend, host):
    with raised(urllib.request.urlopen, f"http://{host}{QUERY}") as original:
        error = stored(backend, original)
    assert (error.code, error.url) == (401, f"http://{host}/a?page=2&key=***")


def test_a_command_that_failed(backend):
    error = stored(backend, subprocess.CalledProcessError(1, ["tool", "--api-key", SECRET, "-v"]))
    assert error.cmd == ["tool", "--api-key", "***", "-v"]


class Account(pydantic.BaseModel):
    password: str = pydantic.Field(max_length=3)
    age: int


def test_validators_keep_their_messages_and_lose_their_input():
    backend = Backend.from_url("memory://", final_states=())
    given = {"note": "n" * 50, "password": "x" * 40 + SECRET}  # so long that Pydantic cuts it
    backend.mark_as_failure("pydantic", raised(Account.model_validate, given))
    assert backend.get_task_meta("pydantic").result.errors()[0]["input"] == "***"

    schema = {"properties": {"password": {"type": "string", "maxLength": 3}}}
    error = stored(
        backend, raised(jsonschema.Draft7Validator(schema).validate, {"password": OTHER})
    )
    assert error.message == "'***' is too long"

    messages = {"password": ["too short", "Needs a digit."]}
    error = stored(backend, marshmallow.ValidationError(messages, data={"password": SECRET}))
    assert (error.messages, str(error)) == (messages, str(messages))


def test_every_path_masks_a_failure_and_none_a_result(tmp_path):
    backend = Backend.from_url("memory://", history=True, spool=tmp_path)
    with backend:
        backend.store_many([Write("bulk", denied(), "FAILURE", f"saw {SECRET}")])
        asyncio.run(AsyncBackend(backend).mark_as_retry("awaited", denied()))
        backend.emit("awaited", denied())
        Tracker(backend).run("tracked", throw, denied())
        backend.mark_as_failure("data", {"token": SECRET, "why": f"{SECRET} is old"}, SECRET)
        assert b"9f8a7b" not in payloads(backend)
        assert backend.get_task_meta("data").result == {"token": "***", "why": "*** is old"}
        assert [entry.value.api_key for entry in backend.history("awaited")] == ["***"] * 2
        backend.mark_as_done("done", {"access_token": SECRET})
        assert backend.get_task_meta("done").result == {"access_token": SECRET}
        with inject_failures(backend, times=None):
            backend.mark_as_failure("spooled", denied())
            (entry,) = tmp_path.glob("*/*.entry")
            assert b"denied with *** and" in entry.read_bytes()
            assert b"9f8a7b" not in entry.read_bytes()


PIECES = ["password", "=", ":", '"', "'", "\\", "://", "a", " ", "[", "(", ",", "-", "?key=", ">"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", ["a", "\\", "://a:", "token=[", "token: a ", "<token>", "token=', ", "token=a;b"]
)
def test_hostile_text_is_recorded(piece):
    """At this length, work that grew with its square would outlast the test's timeout."""
    assert masked(piece * (400_000 // len(piece)))


def test_many_secrets_that_start_alike():
    tokens = [{"token": f"aaaa{'a' * (n % 40)}{n}"} for n in range(3000)]
    error = with_attributes(ValueError("a" * 30_000 + f" {tokens[-1]['token']}"), all=tokens)
    assert str(stored(Backend.from_url("memory://"), error)).endswith(" ***")


def test_no_text_before_a_credential_shields_it():
    chance = random.Random(20)
    for _ in range(1000):
        text = "".join(chance.choices(PIECES, k=chance.randrange(12))) + f"\n\n?token={SECRET}"
        assert "9f8a7b" not in masked(text), text
