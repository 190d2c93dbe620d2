"""This machine's addresses, as other machines would use them."""

import ipaddress
import socket

import psutil

from paramserver.protocol.transport.addresses import Address

_VIRTUAL = ("docker", "br-", "veth", "virbr", "vmnet", "vboxnet", "cni", "flannel", "lxc", "lxd", "podman", "tun")
"""How the names of interfaces begin that other machines seldom reach."""


def reachable_at(bind: Address) -> list[Address]:
    """The likeliest first. They come from the interfaces, since a host's own name often resolves to loopback."""
    if not bind.wildcard:
        return [bind]
    states = psutil.net_if_stats()
    ranked = []
    for interface, addresses in psutil.net_if_addrs().items():
        if interface in states and not states[interface].isup:
            continue
        for address in addresses:
            if address.family == socket.AF_INET and not (ip := ipaddress.ip_address(address.address)).is_loopback:
                rank = (interface.lower().startswith(_VIRTUAL), ip.is_link_local, not ip.is_private)
                ranked.append((rank, Address(address.address, bind.port)))
    return [address for _, address in sorted(ranked, key=lambda pair: pair[0])]
