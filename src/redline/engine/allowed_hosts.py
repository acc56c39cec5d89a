"""The hosts that a decode server may connect to: `--disaggregation-allowed-hosts`."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address

import psutil

from redline.spec.errors import SettingError

FLAG = "--disaggregation-allowed-hosts"

_LOOPBACK = "127.0.0.0/8", "::1"
_NAME = r"([\w-]{1,63}\.)*[a-z][\w-]{0,62}"  # its last label is no number, unlike a bad address's


class AllowedHosts:
    """Decides on the `bootstrap_host` of a request, which any client can choose.

    The front end calls `may_allow`, which looks nothing up. The core calls `addresses_of`, and
    connects only to the numeric addresses that it returns. So a name cannot change its address
    between the check and the connection.
    """

    def __init__(self, entries: Sequence[str] | None) -> None:
        """Without `entries`, only this machine is allowed."""
        self._is_default = entries is None
        self._names, self._networks = set[str](), []
        for entry in entries or _own_addresses():
            try:
                self._networks.append(ipaddress.ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                if not re.fullmatch(_NAME, _canonical(entry), re.ASCII):
                    raise SettingError(
                        f"{FLAG} takes names, addresses and networks such as 10.0.0.0/24, without "
                        f"ports or wildcards, and not {entry!r}"
                    ) from None
                self._names.add(_canonical(entry))

    def may_allow(self, host: str) -> bool:
        """False if the host is refused whatever DNS says."""
        with suppress(ValueError):
            return self._lists(_address(host)) or bool(self._names)
        if self._is_default:
            return _canonical(host) in ("localhost", _canonical(socket.gethostname()))
        return _canonical(host) in self._names or bool(self._networks)

    def addresses_of(self, host: str) -> list[str]:
        """The host's allowed addresses, IPv4 first. It may wait for DNS, and raises OSError."""
        found = _look_up(host) if self.may_allow(host) else []
        if _canonical(host) not in self._names:
            found = [each for each in found if self._lists(each) or self._names_it(each)]
        if not found:
            raise PermissionError(f"{FLAG} does not allow it")
        return [str(each) for each in sorted(found, key=lambda each: each.version)]

    def _lists(self, address: IPv4Address | IPv6Address) -> bool:
        return any(address in network for network in self._networks)

    def _names_it(self, address: IPv4Address | IPv6Address) -> bool:
        for name in self._names:
            with suppress(OSError):  # one prefill server that is down must not bar the others
                if address in _look_up(name):
                    return True
        return False


@cache
def _own_addresses() -> tuple[str, ...]:
    """Leaves out link-local addresses, which can mean another machine on another interface."""
    entries = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
    own = [each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)]
    return *_LOOPBACK, *(each for each in own if not ipaddress.ip_address(each).is_link_local)


def _look_up(host: str) -> list[IPv4Address | IPv6Address]:
    with suppress(ValueError):
        return [_address(host)]
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(str(error)) from None
    return [_address(str(entry[4][0])) for entry in found]


def _address(text: str) -> IPv4Address | IPv6Address:
    """The address that a connection to `text` really reaches. Raises ValueError for a name."""
    address = ipaddress.ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_unspecified:  # a router sends 0.0.0.0 if that is how it was given the server
        return ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
    return address


def _canonical(name: str) -> str:
    return name.lower().removesuffix(".")
