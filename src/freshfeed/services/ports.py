"""Ports for the private servers."""

import socket


def listen_on(port: int) -> socket.socket:
    """On this port of loopback if it is free, else on any."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))
