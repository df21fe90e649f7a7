"""What `redis.url` names: one server, the primary that Sentinels watch, or a cluster."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import redis
from redis.connection import parse_url

from freshfeed.certificates import read_pem
from freshfeed.errors import FreshfeedError

_SEVERAL = re.compile(r"(?i)redis(s?)\+(sentinel|cluster)://([^/?]*@)?([^/?@]+)([^?@]*)(\?.*)?")
_SENTINEL_SECONDS = 1  # after which the next one is asked
_FORMS = (
    "redis.url must look like redis://:password@host:6379/0, redis+sentinel://:password@host1:26379,host2:26379/NAME "
    "or redis+cluster://:password@host1:6379,host2:6379, with rediss for TLS and the password percent-encoded."
)


@dataclass(frozen=True, repr=False)
class RedisUrl:
    kind: str  # "standalone", "sentinel" or "cluster", as a server names its own mode
    nodes: list[tuple[str, int]] = field(default_factory=list)  # the Sentinels, or some nodes of the cluster
    options: dict[str, Any] = field(default_factory=dict)  # redis-py's, for the servers that hold the data
    service: str = ""  # what the Sentinels call the primary
    sentinel_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, url: str) -> "RedisUrl":
        try:
            if several := _SEVERAL.fullmatch(url):
                return cls._several(*several.groups(""))
            parse_url(url)
        except ValueError:  # its text may quote the password
            raise FreshfeedError(_FORMS) from None
        return cls("standalone")

    @classmethod
    def _several(cls, tls: str, kind: str, login: str, hosts: str, path: str, query: str) -> "RedisUrl":
        kind = kind.lower()
        nodes = [_node(host, 26379 if kind == "sentinel" else 6379) for host in hosts.split(",")]
        options = parse_url(f"redis://{login}{query}") | ({"ssl": True} if tls else {})
        if kind == "cluster":
            if path.strip("/") not in ("", "0") or options.pop("db", 0):
                raise FreshfeedError("A Redis Cluster has only database 0, so take the number out of redis.url.")
            return cls(kind, nodes, options)
        service, _, database = path.strip("/").partition("/")
        if not service:
            raise ValueError
        sentinel_options = {name: value for name, value in options.items() if name.startswith("ssl")} | {
            "username": options.pop("sentinel_username", None),
            "password": options.pop("sentinel_password", options.get("password")),
            "socket_timeout": _SENTINEL_SECONDS,
            "socket_connect_timeout": _SENTINEL_SECONDS,
        }
        return cls(kind, nodes, {"db": int(database or 0)} | options, unquote(service), sentinel_options)


def portable(url: str) -> str:
    """With the authorities' certificates in place of their file, so that it works on an executor too."""

    def inline(file: re.Match[str]) -> str:
        return "ssl_ca_data=" + quote(read_pem(unquote(file[1]), "ssl_ca_certs in redis.url"), safe="")

    return re.sub(r"(?<=[?&])ssl_ca_certs=([^&]+)", inline, url)


def check_is_standalone(connection: Any) -> None:
    """A server says in its handshake what it is. Else a node would fail only for some keys, and obscurely."""
    mode = dict(connection.handshake_metadata or {}).get(b"mode", b"").decode()
    if mode in ("cluster", "sentinel"):
        raise redis.RedisError(f"This server runs in {mode} mode, so start redis.url with redis+{mode}://.")


def _node(address: str, usual_port: int) -> tuple[str, int]:
    parts = urlsplit(f"//{address}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or usual_port
