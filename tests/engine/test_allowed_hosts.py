"""Which hosts a decode server may connect to. DNS is a table here, and nothing is sent."""

import socket

import pytest

from redline.engine.allowed_hosts import AllowedHosts
from redline.engine.launch import prepare
from redline.spec.errors import SettingError

DNS = {
    "localhost": ["::1", "127.0.0.1"],
    "prefill.test": ["192.0.2.7"],
    "mixed.test": ["198.51.100.1", "192.0.2.8"],
    "elsewhere.test": ["198.51.100.1"],
    "3325256705": ["198.51.100.1"],  # as the C library reads a number
}


@pytest.fixture(autouse=True)
def queries(monkeypatch):
    def getaddrinfo(host, port, type):
        asked.append(host)
        if (name := host.lower().removesuffix(".")) not in DNS:
            raise socket.gaierror("unknown name")
        return [(None, type, 0, "", (address, 0)) for address in DNS[name]]

    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return asked


@pytest.mark.parametrize(
    ("entries", "host", "addresses"),
    [
        (None, "127.0.0.9", ["127.0.0.9"]),
        (None, "LocalHost.", ["127.0.0.1", "::1"]),
        (None, "0.0.0.0", ["127.0.0.1"]),
        (None, "::ffff:127.0.0.1", ["127.0.0.1"]),
        (["192.0.2.0/24"], "192.0.2.7", ["192.0.2.7"]),
        (["192.0.2.0/24"], "mixed.test", ["192.0.2.8"]),
        (["[2001:db8::1]"], "2001:db8:0::1", ["2001:db8::1"]),
        (["Prefill.test"], "prefill.test", ["192.0.2.7"]),
        (["down.test", "prefill.test"], "192.0.2.7", ["192.0.2.7"]),
    ],
)
def test_an_allowed_host_gives_only_its_allowed_addresses(entries, host, addresses):
    allowed = AllowedHosts(entries)
    assert allowed.may_allow(host) and allowed.addresses_of(host) == addresses


@pytest.mark.parametrize(
    ("entries", "host"),
    [
        *((None, host) for host in ("198.51.100.1", "::ffff:198.51.100.1", "elsewhere.test")),
        (None, "3325256705"),
        (None, "localhost.elsewhere.test"),
        (["192.0.2.0/24"], "127.0.0.1"),
        (["192.0.2.0/24"], "0.0.0.0"),
        (["prefill.test"], "elsewhere.test"),
    ],
)
def test_a_refused_host_is_not_even_looked_up(queries, entries, host):
    allowed = AllowedHosts(entries)
    with pytest.raises(PermissionError, match="--disaggregation-allowed-hosts"):
        allowed.addresses_of(host)
    assert not allowed.may_allow(host) and not queries


@pytest.mark.parametrize(
    ("entry", "host"),
    [
        ("192.0.2.0/24", "elsewhere.test"),
        ("192.0.2.0/24", "3325256705"),
        ("prefill.test", "198.51.100.1"),
    ],
)
def test_a_host_that_leads_to_no_allowed_address_is_refused(entry, host):
    with pytest.raises(PermissionError):
        AllowedHosts([entry]).addresses_of(host)


@pytest.mark.parametrize("entry", ["*", "10.0.0.0/33", "10.0.0.256", "a:8998", "http://a"])
def test_a_bad_entry_stops_the_launch(tmp_path, entry):
    with pytest.raises(SettingError, match=r"^--disaggregation-allowed-hosts takes"):
        prepare({"model": tmp_path, "disaggregation_allowed_hosts": entry})
