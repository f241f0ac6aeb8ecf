"""The address at which other hosts reach this one."""

import ipaddress
import socket

import psutil

from pdctl.errors import BadInputError


def read_address(text: str) -> str:
    """In its usual spelling. An engine hands it to its peers, so it must stand for one host."""
    try:
        address = ipaddress.ip_address(text.strip("[]"))
    except ValueError:
        address = None
    if address is None or address.is_unspecified or address.is_multicast or "%" in text:
        raise BadInputError(f"{text!r} is not one host's IP address", "Give one that `ip address` lists.")
    return str(address)


def interface_of(address: str) -> str:
    interfaces = {
        entry.address: name.partition(":")[0]  # `eth0:1` is a label on eth0
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    }
    if address not in interfaces:
        raise BadInputError(
            f"{address} is not an address of this host",
            f"Plan each role on its own host. This one has {', '.join(interfaces) or 'no address'}.",
        )
    return interfaces[address]
