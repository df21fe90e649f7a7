"""The private Kafka broker of a home: on loopback, under a generated password, started when first needed."""

import json
import os
import secrets
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

from filelock import FileLock

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Log
from freshfeed.services.jars import ensure_broker_jars
from freshfeed.services.java import find_java
from freshfeed.services.pid_file import PidFile
from freshfeed.services.ports import listen_on

START_SECONDS, STOP_SECONDS = 300, 30
USER = "freshfeed"
_CLIENT = {"log_level": "0", "allow.auto.create.topics": "false", "reconnect.backoff.max.ms": "1000"}
_JVM_OPTIONS = ("-Xms64m", "-Xmx256m", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true")
_PROPERTIES = """\
process.roles=broker,controller
node.id=1
log.dirs=data
listeners=BROKER://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
advertised.listeners=BROKER://127.0.0.1:{port}
controller.quorum.voters=1@127.0.0.1:{controller_port}
controller.listener.names=CONTROLLER
inter.broker.listener.name=BROKER
listener.security.protocol.map=BROKER:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT
sasl.enabled.mechanisms=PLAIN
sasl.mechanism.inter.broker.protocol=PLAIN
sasl.mechanism.controller.protocol=PLAIN
listener.name.broker.plain.sasl.jaas.config={login}
listener.name.controller.plain.sasl.jaas.config={login}
auto.create.topics.enable=false
log.message.timestamp.type=LogAppendTime
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
group.initial.rebalance.delay.ms=0
# The disk space of deleted records comes back a segment at a time.
log.segment.bytes=134217728
# And soon, so that an erasure is not undone by a stop.
log.retention.check.interval.ms=2000
log.segment.delete.delay.ms=2000
log.initial.task.delay.ms=2000
log.cleaner.dedupe.buffer.size=2097152
# After a crash, the broker cannot register again until its old session is over.
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=4000
"""


def open_log(settings: Settings) -> Log:
    """The configured Kafka, which is not contacted, or else the private broker, which then answers."""
    config = settings.kafka
    if not config.servers:
        return PrivateKafka(settings).start()
    given = {name: value.get_secret_value() for name, value in config.client.items()}
    return Log(_CLIENT | given | {"bootstrap.servers": config.servers}, config.prefix, config.partitions)


def has_log(settings: Settings) -> bool:
    """Whether there is a Kafka that may hold records."""
    return bool(settings.kafka.servers) or PrivateKafka(settings).exists()


class _Address(NamedTuple):
    port: int
    controller_port: int
    password: str


class PrivateKafka:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = settings.home / "kafka"
        self._address = self._folder / "address.json"
        self._pid = PidFile(self._folder / "pid")

    def exists(self) -> bool:
        """Whether this home has ever had a broker."""
        return (self._folder / "data" / "meta.properties").exists()

    def pid(self) -> int | None:
        """Of the broker's process, if there is one."""
        return self._pid.pid()

    def running(self) -> Log | None:
        """The log, if the broker answers. Waits while it starts."""
        deadline = time.monotonic() + START_SECONDS
        while self.pid():
            with suppress(FreshfeedError):
                log = self.log()
                log.check(timeout=1)
                return log
            if time.monotonic() > deadline:
                raise FreshfeedError(
                    f"The private Kafka has not answered for {START_SECONDS} s; {self._folder / 'kafka.log'} may say "
                    "why. `freshfeed down` stops it."
                )
        return None

    def start(self) -> Log:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self._folder / "start.lock"):
            return self.running() or self._launch()

    def stop(self) -> bool:
        """Whether there was a broker to stop."""
        return self._pid.stop(STOP_SECONDS)

    def log(self) -> Log:
        """Where the broker was last started, whether or not it answers."""
        address, config = _Address(**json.loads(self._address.read_text())), self._settings.kafka
        client = {
            "bootstrap.servers": f"127.0.0.1:{address.port}",
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "PLAIN",
            "sasl.username": USER,
            "sasl.password": address.password,
        }
        return Log(_CLIENT | client, config.prefix, config.partitions, private=True)

    def _launch(self) -> Log:
        class_path = os.pathsep.join(map(str, ensure_broker_jars(self._settings.jars)))
        java = [find_java().program, *_JVM_OPTIONS, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", class_path]
        self._configure()
        log = self._folder / "kafka.log"
        with log.open("w") as output, self._pid.held() as pid:
            if not self.exists():
                # 16 bytes in base64; the last character holds only two bits.
                options = ["format", "--cluster-id", secrets.token_hex(11)[:21] + "A", "--config", "server.properties"]
                command = [*java, "kafka.tools.StorageTool", *options]
                subprocess.run(command, cwd=self._folder, stdout=output, stderr=output, check=False)
            broker = subprocess.Popen(
                [*java, "kafka.Kafka", "server.properties"],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[pid.fileno()],
                start_new_session=True,
            )
            print(broker.pid, file=pid)
        if started := self.running():
            return started
        raise FreshfeedError(f"The private Kafka did not start; {log} says why.")

    def _configure(self) -> None:
        """Keeps the password, and each port that is still free, so that running clients reconnect."""
        known = self._address.exists()
        old = _Address(**json.loads(self._address.read_text())) if known else _Address(0, 0, secrets.token_hex(24))
        with ExitStack() as held:
            port, controller_port = (held.enter_context(listen_on(port)).getsockname()[1] for port in old[:2])
        address = _Address(port, controller_port, old.password)
        login = (
            "org.apache.kafka.common.security.plain.PlainLoginModule required "
            f'username="{USER}" password="{address.password}" user_{USER}="{address.password}";'
        )
        (self._folder / "server.properties").write_text(_PROPERTIES.format(login=login, **address._asdict()))
        draft = self._address.with_suffix(".new")
        draft.write_text(json.dumps(address._asdict()))
        draft.replace(self._address)
