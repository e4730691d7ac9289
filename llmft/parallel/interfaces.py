"""Picks the network interface for gloo, which would go by the host's name. That often stands for a loopback address."""

import contextlib
import ipaddress
import os
import socket

import psutil


def address_towards(host: str) -> str | None:
    """This host's own, on the way to `host`. None if that way is the loopback."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            # Connecting a datagram socket only looks the route up.
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                own = probe.getsockname()[0]
                return None if ipaddress.ip_address(own).is_loopback else own
    return None


def use_for_gloo(address: str | None) -> None:
    """Unless the user has named an interface."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
