"""Keeps web pages from driving a server through their visitors' browsers.

Any page can make a browser send requests to loopback or to the local network. It does so either
across sites, which the browser declares, or under the page's own host name once that name has been
pointed at the server (DNS rebinding). A page does not know the API key, so only a server without
one needs these checks.
"""

import fnmatch
import functools
import ipaddress
import socket
from collections.abc import Mapping

from aiohttp import hdrs, web

from redline.api.request_log import ID_HEADERS
from redline.spec.settings.table import Settings

# No public DNS server answers for these names, so no page can be served under them.
_OWN_MACHINE = ("*.localhost", "host.docker.internal", "host.containers.internal")
_LOCAL_NETWORK = (".local", ".lan", ".internal", ".home.arpa")
_ROUTES_THAT_ACT_ON_GET = ("/flush_cache", "/start_profile", "/stop_profile", "/health_generate")
_PREFLIGHT_SECONDS = "600"
_EXPOSED_HEADERS = ", ".join([hdrs.RETRY_AFTER, *ID_HEADERS])


class WebPagePolicy:
    """Holds `--allowed-origins` and `--allowed-hosts`. `Guard` asks it about every request."""

    def __init__(self, settings: Settings) -> None:
        self._origins = {each.lower().rstrip("/") for each in settings.allowed_origins or ()}
        machine = socket.gethostname()
        names = settings.host, machine, f"{machine}.local", *(settings.allowed_hosts or ())
        self._hosts = [*_OWN_MACHINE, *map(_name_in, names)]
        self._is_known = functools.lru_cache(256)(self._is_known_host)

    def refusal(self, request: web.Request) -> str | None:
        """Says why a request to a server without a key is refused, if it is."""
        headers = request.headers
        host, origin = headers.get(hdrs.HOST, "").lower(), headers.get(hdrs.ORIGIN)
        if self._allows(origin):
            return None
        if not self._is_known(host) and _may_be_rebound(request, _name_in(host)):
            return f"the host name {host[:255]!r} is not allowed; list it in --allowed-hosts"
        site = headers.get("Sec-Fetch-Site")
        if origin is not None:
            if site != "same-origin" and origin.lower().partition("://")[2] != host:
                return f"the origin {origin[:255]!r} is not allowed; list it in --allowed-origins"
        elif site not in (None, "none", "same-origin") or (
            # Over plain HTTP beyond loopback, a browser does not say which site a GET comes from.
            site is None and request.path in _ROUTES_THAT_ACT_ON_GET and _is_browser(headers)
        ):
            return "a web page may call this server only from an origin in --allowed-origins"
        return None

    def is_allowed_preflight(self, request: web.Request) -> bool:
        """Whether a browser asks if an allowed page may call. It sends no key with that."""
        asks = request.method == hdrs.METH_OPTIONS
        return asks and self._allows(request.headers.get(hdrs.ORIGIN))

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Lets an allowed page read the response."""
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if not self._allows(origin := request.headers.get(hdrs.ORIGIN)):
            return
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin or ""
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED_HEADERS
        if request.method == hdrs.METH_OPTIONS:
            asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = "GET, POST, PUT, DELETE"
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = asked
            response.headers[hdrs.ACCESS_CONTROL_MAX_AGE] = _PREFLIGHT_SECONDS
            response.headers["Access-Control-Allow-Private-Network"] = "true"

    def _allows(self, origin: str | None) -> bool:
        return origin is not None and not self._origins.isdisjoint(("*", origin.lower()))

    def _is_known_host(self, host: str) -> bool:
        name = _name_in(host)
        try:
            ipaddress.ip_address(name)
        except ValueError:
            # A name without a dot, such as localhost or a Compose service, is never a public one.
            return "." not in host or any(fnmatch.fnmatchcase(name, each) for each in self._hosts)
        return True


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _name_in(host: str) -> str:
    """The name or address in a Host header, without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _may_be_rebound(request: web.Request, name: str) -> bool:
    """Programs on other machines may use any name for this one, and browsers only a local one."""
    if is_loopback(request.get_extra_info("sockname", ("127.0.0.1",))[0]):
        return True
    headers = request.headers
    # A browser sends Origin with every request that is not a GET or a HEAD.
    reads = request.method in (hdrs.METH_GET, hdrs.METH_HEAD)
    from_browser = hdrs.ORIGIN in headers or (reads and _is_browser(headers))
    return from_browser and not name.endswith(_LOCAL_NETWORK)


def _is_browser(headers: Mapping[str, str]) -> bool:
    """A page can neither remove Accept-Language nor set a Sec-Fetch header.

    Node's fetch also sends Accept-Language, but with Sec-Fetch-Mode and no Sec-Fetch-Site, which no
    browser does.
    """
    if "Sec-Fetch-Mode" in headers:
        return "Sec-Fetch-Site" in headers
    return hdrs.ACCEPT_LANGUAGE in headers
