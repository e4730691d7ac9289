"""Ports for servers that start seconds later, while other tests open ports of their own."""

import socket


def reserved_port():
    """Left in TIME_WAIT, so that for a minute the system gives it only to a server that asks for it by number."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]
