import json
import socket

import pytest
import redis

from freshfeed.errors import FreshfeedError
from freshfeed.services.redis_server import PrivateRedis
from freshfeed.store import Manifest, Shelf, Store


@pytest.fixture
def server(tmp_path):
    server = PrivateRedis(tmp_path)
    yield server
    server.stop()


def write(store, version):
    store.begin(version)
    store.put(version, Shelf.ITEMS, [(b"a", version.encode())])
    return Manifest(version, "2024-03-01", [], 1)


def held(store, *versions):
    return [version for version in versions if store.get(version, Shelf.ITEMS, ["a"]) != [None]]


def test_dead_and_old_versions_go_but_never_the_live_one(server):
    store, neighbour = Store(server.start(), "a:"), Store(server.start(), "b:")
    neighbour.go_live(write(neighbour, "1"), keep=2)
    store.go_live(write(store, "1"), keep=2)
    overtaken = write(store, "2")
    write(store, "3")
    with pytest.raises(FreshfeedError, match="Another publish"):
        store.go_live(overtaken, keep=2)
    store.discard("1")
    assert (store.live().version, held(store, *"123")) == ("1", ["1", "3"])
    for version in "54":
        store.go_live(write(store, version), keep=2)
    assert (store.live().version, held(store, *"12345"), held(neighbour, "1")) == ("4", ["4", "5"], ["1"])


def test_a_dead_version_that_filled_redis_can_be_cleared_away(server):
    store = Store(server.start(), "")
    write(store, "1")
    store.put("1", Shelf.LISTS, [(b"big", bytes(20_000_000))])
    store.client.config_set("maxmemory", 10_000_000)
    store.go_live(write(store, "2"), keep=2)
    assert held(store, *"12") == ["2"]


def test_a_newer_format_is_refused(server):
    store = Store(server.start(), "")
    store.client.set("live", json.dumps({"format": 2}))
    with pytest.raises(FreshfeedError, match="format 2"):
        store.live()


def test_the_private_server_needs_its_password(server, tmp_path):
    url = server.start()
    assert server.start() == url
    assert (tmp_path / "redis").stat().st_mode & 0o077 == 0
    assert redis.Redis.from_url(url).config_get("bind") == {"bind": "127.0.0.1"}
    with socket.create_connection(("127.0.0.1", redis.connection.parse_url(url)["port"])) as stranger:
        stranger.sendall(b"GET live\r\n")
        assert stranger.recv(100).startswith(b"-NOAUTH")
