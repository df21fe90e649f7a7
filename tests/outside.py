"""A team's own S3, Kafka and Redis, on loopback. Each takes only TLS, under an authority of its own, and a login."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, suppress
from urllib.parse import quote

import redis
from obstore.exceptions import BaseError
from obstore.store import S3Store
from redis_servers import free_port
from serving import eventually

from freshfeed.config import Jars
from freshfeed.services.jars import ensure_broker_jars
from freshfeed.services.java import find_java, find_program
from freshfeed.services.redis_server import find_redis_server

SECRETS = {"s3": "s3Secret7c1e", "kafka": "kafkaSecret52d0", "key": "keySecret9b4f", "redis": "redisSecret03aa"}
BUCKET = "team"
_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256"
_KAFKA = """\
process.roles=broker,controller
node.id=1
log.dirs=data
listeners=OUTSIDE://127.0.0.1:{0},INSIDE://127.0.0.1:{1},CONTROLLER://127.0.0.1:{2}
advertised.listeners=OUTSIDE://127.0.0.1:{0},INSIDE://127.0.0.1:{1}
controller.quorum.voters=1@127.0.0.1:{2}
controller.listener.names=CONTROLLER
inter.broker.listener.name=INSIDE
listener.security.protocol.map=OUTSIDE:SASL_SSL,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
sasl.enabled.mechanisms=SCRAM-SHA-512
listener.name.outside.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.outside.ssl.client.auth=required
ssl.keystore.type=PEM
ssl.keystore.location=both.pem
ssl.truststore.type=PEM
ssl.truststore.location=ca.pem
auto.create.topics.enable=false
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
group.initial.rebalance.delay.ms=0
log.cleaner.dedupe.buffer.size=2097152
"""


def openssl(folder, command):
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


def certify(folder):
    """Writes an authority's `ca.pem`, and `cert.pem` and `key.pem` for 127.0.0.1."""
    folder.mkdir(parents=True)
    openssl(folder, f"req -x509 {_KEY} -nodes -subj /CN={folder.name}-ca -keyout ca.key -out ca.pem")
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key"
    openssl(folder, f"req -x509 {_KEY} -nodes -subj /CN=127.0.0.1 {leaf} -keyout key.pem -out cert.pem")
    return folder


class Outside(ExitStack):
    """Each method starts a server, and returns its section of the settings.

    These name certificates by relative paths, so a client finds them only in a folder that `equip` has filled.
    """

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.secrets = list(SECRETS.values())

    def equip(self, folder):
        for server in self.folder.iterdir():
            for name in ("ca.pem", "client.pem", "client.key"):
                if (server / name).exists():
                    shutil.copy(server / name, folder / f"{server.name}-{name}")

    def s3(self):
        weed = find_program("weed")
        assert weed, "`make test-long` installs seaweedfs"
        folder = certify(self.folder / "s3")
        login = {"accessKey": "freshfeed-test", "secretKey": SECRETS["s3"]}
        identity = {"name": "team", "credentials": [login], "actions": ["Admin", "Read", "Write", "List", "Tagging"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "master.telemetry": "false"}
        options |= {"s3": "true", "s3.config": "s3.json", "s3.cert.file": "cert.pem", "s3.key.file": "key.pem"}
        options |= {"s3.port.iceberg": 0, "s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
        options |= {"volume.max": 100, "master.volumeSizeLimitMB": 256, "volume.minFreeSpace": "100MiB"}
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        self._start(folder, command, WEED_MASTER_VOLUME_GROWTH_COPY_1="1")  # else writes stall while it adds volumes
        storage = {"access_key_id": login["accessKey"], "secret_access_key": SECRETS["s3"]}
        storage["endpoint"] = f"https://127.0.0.1:{ports['s3.port']}"
        client = {"root_certificate": (folder / "ca.pem").read_bytes()}
        self.bucket = S3Store(BUCKET, config=storage, client_options=client, retry_config={"max_retries": 0})

        def takes_a_write():  # which also makes the bucket
            with suppress(BaseError, OSError):
                return self.bucket.put("ready", b"ready")

        eventually(takes_a_write, 180)
        keytool = [
            f"{find_java().home}/bin/keytool",
            "-importcert",
            "-noprompt",
            "-file",
            "ca.pem",
            "-storetype",
            "JKS",
        ]
        subprocess.run([*keytool, "-keystore", "trust", "-storepass", "public"], cwd=folder, check=True)
        self.java_trust = f"-Djavax.net.ssl.trustStore={folder / 'trust'}"
        return {"url": f"s3://{BUCKET}/lake", "storage": storage | {"certificate_path": "s3-ca.pem"}}

    def kafka(self):
        """It wants a client's certificate beside the password. It may take some seconds more to answer."""
        folder, ports = certify(self.folder / "kafka"), [free_port() for _ in range(3)]
        (folder / "both.pem").write_text((folder / "key.pem").read_text() + (folder / "cert.pem").read_text())
        shutil.copy(folder / "cert.pem", folder / "client.pem")
        openssl(folder, f"pkcs8 -topk8 -in key.pem -out client.key -v1 PBE-SHA1-3DES -passout pass:{SECRETS['key']}")
        self.secrets.append((folder / "client.key").read_text().splitlines()[2])
        (folder / "server.properties").write_text(_KAFKA.format(*ports))
        jars = os.pathsep.join(map(str, ensure_broker_jars(Jars())))
        java = [find_java().program, "-Xmx256m", "-XX:TieredStopAtLevel=1", "-cp", jars]
        user = f"SCRAM-SHA-512=[name=freshfeed,password={SECRETS['kafka']}]"
        options = ["format", "--cluster-id", "a" * 21 + "A", "--config", "server.properties", "--add-scram", user]
        subprocess.run([*java, "kafka.tools.StorageTool", *options], cwd=folder, check=True, capture_output=True)
        self._start(folder, [*java, "kafka.Kafka", "server.properties"])
        eventually(lambda: "Kafka Server started" in (folder / "log").read_text(), 180)
        client = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512", "sasl.username": "freshfeed"}
        client |= {"sasl.password": SECRETS["kafka"], "ssl.ca.location": "kafka-ca.pem"}
        client |= {"ssl.certificate.location": "kafka-client.pem", "ssl.key.location": "kafka-client.key"}
        return {"servers": f"127.0.0.1:{ports[0]}", "client": client | {"ssl.key.password": SECRETS["key"]}}

    def redis(self):
        folder, port = certify(self.folder / "redis"), free_port()
        lines = ["bind 127.0.0.1", "port 0", f"tls-port {port}", "tls-cert-file cert.pem", "tls-key-file key.pem"]
        lines += ["tls-auth-clients no", 'save ""', f"requirepass {SECRETS['redis']}"]
        (folder / "redis.conf").write_text("\n".join(lines))
        self._start(folder, [find_redis_server(), "redis.conf"])
        url = f"rediss://:{SECRETS['redis']}@127.0.0.1:{port}/0?ssl_ca_certs="
        self.cache = self.enter_context(redis.Redis.from_url(url + quote(str(folder / "ca.pem"))))

        def answers():
            with suppress(redis.ConnectionError):
                return self.cache.ping()

        eventually(answers, 60)
        return {"url": url + "redis-ca.pem"}

    def _start(self, folder, command, **more):
        with (folder / "log").open("w") as log:
            process = self.enter_context(
                subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | more)
            )
        self.callback(process.kill)
