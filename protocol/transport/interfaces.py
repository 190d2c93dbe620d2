"""This machine's addresses, as other machines would use them."""

import ipaddress
import re
import socket

import psutil

from paramserver.protocol.transport.addresses import Address

_VIRTUAL = re.compile(
    r"^(docker|br-|veth|virbr|cni|flannel|lxc|lxd|podman|bridge1\d\d|vnic|vmenet|u?tun|tap|wg|zt|ppp|ipsec)"
    r"|vmnet|vmware|vboxnet|virtualbox|vpn|tailscale|zerotier|wireguard",
    re.IGNORECASE,
)
"""The names of interfaces that other machines seldom reach: of containers, virtual machines and tunnels."""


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
                # Windows may call any adapter "Ethernet 2". A machine is its virtual networks' first address, and
                # seldom its LAN's.
                rank = (bool(_VIRTUAL.search(interface)), ip.is_link_local, ip.packed[-1] == 1, not ip.is_private)
                ranked.append((rank, Address(address.address, bind.port)))
    return [address for _, address in sorted(ranked, key=lambda pair: pair[0])]
