"""Redis over TLS and over a Unix socket."""

import ssl

import pytest

from result_backends import BackendStoreError, ConfigurationError
from tests.clusters.groups import namespaced
from tests.support.celery_tasks import make_app
from tests.support.load import Load
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD, Redis, eventually, free_port, program
from tests.support.timing import HASTY, on_time, timed

pytestmark = pytest.mark.slow


class SecureRedis(Redis):
    """Also on a Unix socket, and on a TLS port with a self-signed certificate for 127.0.0.1."""

    def initialise(self):
        self.tls_port = free_port()
        self.run(
            *(program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 2),
            *("-subj", "/CN=results", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", "key.pem", "-out", "cert.pem"),
        )

    def command(self):
        files = "--tls-cert-file", "cert.pem", "--tls-key-file", "key.pem"
        tls = "--tls-port", self.tls_port, *files, "--tls-auth-clients", "no"
        return [*super().command(), *tls, "--unixsocket", self.folder / "socket"]

    def tls_url(self, query=None, host="127.0.0.1", port=None):
        query = f"ssl_ca_certs={self.folder}/cert.pem" if query is None else query
        return f"rediss://:{PASSWORD}@{host}:{port or self.tls_port}/0?{query}"

    def socket_url(self):
        return f"redis+socket://:{PASSWORD}@{self.folder}/socket?virtual_host=2"


@pytest.fixture(scope="module")
def server(start):
    return start(SecureRedis("--appendonly", "yes", "--appendfsync", "always"))


@pytest.mark.parametrize("transport", ["tls_url", "socket_url"])
def test_restart_under_load_loses_nothing(server, transport, front, connect, retries):
    with Load(connect(namespaced(getattr(server, transport)()), front)) as load, server.killed():
        retries.felt(3)
    assert load.violations() == []


def test_socket_url_names_the_database(server, connect):
    connect(server.socket_url()).mark_as_done("through the socket", 1)
    assert connect(server.url()[:-1] + "2").get_task_meta("through the socket").result == 1
    with pytest.raises(ConfigurationError, match="no TLS"):
        connect(server.socket_url() + "&ssl=true")


def test_large_result_crosses_tls(server, connect):
    backend = connect(namespaced(server.tls_url()), attempt_timeout=30)
    backend.mark_as_done("t", "x" * 5_000_000)
    assert backend.wait("t", 60).result == "x" * 5_000_000


@pytest.mark.parametrize("wrong", [{"query": ""}, {"host": "localhost"}], ids=["issuer", "name"])
def test_certificate_is_verified_by_default(server, wrong, connect):
    with pytest.raises(BackendStoreError, match=r"CERTIFICATE_VERIFY_FAILED.*1 attempt"):
        connect(server.tls_url(**wrong), attempt_timeout=30).mark_as_done("t")


@pytest.mark.parametrize("spelling", ["none", "CERT_NONE"])
def test_verification_can_be_turned_off(server, spelling, connect):
    assert connect(namespaced(server.tls_url(f"ssl_cert_reqs={spelling}"))).mark_as_done("t")


@pytest.mark.parametrize("url", ["mongodb://{}/?tls=true", "memcached://{}", "cosmos://:a2V5@{}"])
def test_a_bad_certificate_is_permanent_on_other_stores_too(server, url, opened):
    """The handshake fails before the protocol matters, so Redis's port serves them all."""
    options = {"tls_context": ssl.create_default_context()} if "memcached" in url else {}
    # 127.1 is 127.0.0.1, which spelt in full makes the Cosmos SDK skip verification.
    backend = opened(url.format(f"127.1:{server.tls_port}"), driver_options=options)
    with pytest.raises(BackendStoreError, match="CERTIFICATE_VERIFY_FAILED") as raised:
        backend.mark_as_done("t")
    assert (raised.value.attempts, raised.value.transient) == (1, False)


def test_client_certificate_is_sent_and_its_lack_is_permanent(own_server, connect):
    strict = own_server(SecureRedis("--tls-auth-clients", "yes", "--tls-ca-cert-file", "cert.pem"))
    own = f"&ssl_certfile={strict.folder}/cert.pem&ssl_keyfile={strict.folder}/key.pem"
    assert connect(strict.tls_url() + own).mark_as_done("t")
    with pytest.raises(BackendStoreError, match="CERTIFICATE_REQUIRED") as raised:
        connect(strict.tls_url(), attempt_timeout=30).mark_as_done("t")
    assert (raised.value.attempts, raised.value.transient) == (1, False)


def test_tls_never_falls_back_to_plain_text(server, connect):
    backend = connect(server.tls_url(port=server.port), max_retries=0)
    with pytest.raises(BackendStoreError):
        backend.mark_as_done("in the clear")
    assert not connect(server.url()).get_task_meta("in the clear").exists


@pytest.mark.parametrize("connection", ["fresh", "pooled"])
def test_trickle_over_tls_ends_on_time(server, connection, connect):
    def run():
        with Proxy(server.tls_port) as proxy:
            backend = connect(server.tls_url(port=proxy.port), **HASTY)
            if connection == "pooled":
                eventually(lambda: backend.mark_as_started("t"))
            with proxy.trickling(0.2):
                error, seconds = timed(backend.mark_as_started, "t")
        assert error.transient
        return seconds

    on_time(run)


@pytest.mark.parametrize("transport", ["tls_url", "socket_url"])
def test_celerys_client_reaches_the_same_server(server, transport):
    with make_app(result_backend=f"rb+{getattr(server, transport)()}").backend.client as client:
        assert client.set("own", 1)
        assert client.get("own") == b"1"
