"""A real RabbitMQ, as Celery's other usual broker."""

import os
import signal
from contextlib import suppress

from tests.support.servers import PASSWORD, Server, free_port, program


class _PortMapper(Server):
    """Erlang's epmd, which RabbitMQ would otherwise start as a daemon, on every address."""

    name = "epmd"

    def command(self):
        return [program("epmd"), "-address", "127.0.0.1", "-port", self.port]


class RabbitMQ(Server):
    name = "rabbitmq"

    def __init__(self):
        super().__init__()
        self._mapper, self._distribution = _PortMapper(), free_port()

    def initialise(self):
        self._mapper.start()
        self.write("plugins", "[].")
        lines = [
            f"listeners.tcp.1 = 127.0.0.1:{self.port}",
            "distribution.listener.interface = 127.0.0.1",
            f"default_pass = {PASSWORD}",
            "default_user = tests",
        ]
        self.write("rabbitmq.conf", "\n".join(lines))

    def command(self):
        settings = {
            "HOME": self.folder,
            "ERL_EPMD_PORT": self._mapper.port,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": self._distribution,
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "logs",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        # Debian's script on the PATH would switch to the user of its own service.
        server = "/usr/lib/rabbitmq/bin/rabbitmq-server"
        return ["env", *(f"{name}={value}" for name, value in settings.items()), program(server)]

    def answers(self):
        import kombu

        with kombu.Connection(self.url(), connect_timeout=1) as connection:
            return connection.ensure_connection(max_retries=0)

    def url(self, port=None):
        return f"amqp://tests:{PASSWORD}@127.0.0.1:{port or self.port}//"

    def stop(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # its script has started the server
        super().stop()
        self._mapper.stop()
