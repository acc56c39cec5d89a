"""The middleware around every route: it checks access and readiness, and words errors."""

import hmac
import logging
from collections import Counter
from collections.abc import Callable

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from redline.api.bodies import MAX_BODY_BYTES, json_response
from redline.api.limits.admission import Admission, BusyError
from redline.api.request_log import HEALTH_ROUTES, RECORD
from redline.api.web_pages import WebPagePolicy
from redline.api.wire_format import WireFormat
from redline.engine.errors import log_fault
from redline.engine.frontend.client import CoreClient
from redline.spec.errors import EngineError, RequestError
from redline.spec.settings.table import Settings

logger = logging.getLogger(__name__)

_RETRY_WHEN_BUSY, _RETRY_WHEN_DOWN = "1", "5"  # seconds


class Guard:
    """Refuses a request before its handler runs, and turns a handler's exception into a reply.

    No exception gets past it, and no reply tells a client more than what was wrong with its own
    request.
    """

    def __init__(
        self,
        settings: Settings,
        core: CoreClient,
        admission: Admission,
        wire_for: Callable[[str], WireFormat],
    ) -> None:
        # Counted by status. Those to alert on are there from the start, so that they have a rate.
        self.refusals = Counter(dict.fromkeys((400, 401, 403, 500, 503), 0))
        self.web_pages = WebPagePolicy(settings)
        self._wire_for = wire_for  # takes a path
        self._core = core
        self._admission = admission
        self._keys = settings.api_key or ()
        self._keyless = (*HEALTH_ROUTES, "/metrics") if settings.public_metrics else HEALTH_ROUTES

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self.web_pages.is_allowed_preflight(request):
            return web.Response(status=204)
        if not self._keys:
            if problem := self.web_pages.refusal(request):
                return self.refuse(request, 403, problem)
        elif not self.key_in(request) and request.path not in self._keyless:
            problem = "the API key is missing or wrong; send it as a Bearer token"
            if request.method == hdrs.METH_OPTIONS:
                problem = "a web page may call this server only from an origin in --allowed-origins"
            response = self.refuse(request, 401, problem)
            response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
            return response
        if self._core.failure or not self._core.ready:
            problem = str(self._core.failure or "the model is still loading")
            return self.refuse(request, 503, problem)
        try:
            return await handler(request)
        except Exception as error:
            response = self._explain(request, error)
            # The error's frames hold the parsed body, in a cycle that is rarely collected.
            error.__traceback__ = error.__context__ = None
            return response

    def _explain(self, request: web.Request, error: Exception) -> web.Response:
        match error:
            case RequestError():
                request[RECORD].blame(error)
                return self.refuse(request, 400, str(error), error.field, error.code)
            case BusyError():
                return self.refuse(request, 503, str(error))
            case EngineError():
                return self.refuse(request, 503 if self._core.failure else 500, str(error))
            case web.HTTPRequestEntityTooLarge():
                problem = f"body: the limit is {MAX_BODY_BYTES} bytes"
                return self.refuse(request, 413, problem, "body")
            case web.RequestPayloadError() | HttpProcessingError() | ConnectionError():
                return self.refuse(request, 400, "body: does not match its headers", "body")
            case web.HTTPClientError():
                problem = f"{request.method} {request.path}: {error.reason}"
                response = self.refuse(request, error.status, problem)
                if hdrs.ALLOW in error.headers:
                    response.headers[hdrs.ALLOW] = error.headers[hdrs.ALLOW]
                return response
        log_fault(logger, "A request could not be answered", error)
        return self.refuse(request, 500, "the server failed on this request; its log says where")

    def refuse(
        self,
        request: web.Request,
        status: int,
        message: str,
        field: str | None = None,
        code: str | None = None,
    ) -> web.Response:
        if request.path not in HEALTH_ROUTES:
            self.refusals[status] += 1
        record = request[RECORD]
        record.problem = record.problem or message
        body = self._wire_for(request.path).error(status, message, field, code)
        response = json_response(body, status)
        if status == 503:
            leaving = self._core.failure or self._admission.draining
            serving = self._core.ready and not leaving
            response.headers[hdrs.RETRY_AFTER] = _RETRY_WHEN_BUSY if serving else _RETRY_WHEN_DOWN
            if leaving:
                response.force_close()  # so that the next try may reach another server
        return response

    def key_in(self, request: web.Request) -> str:
        """Returns the valid key that the request carries, or an empty string."""
        if not self._keys:
            return ""
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        offered = bearer, request.headers.get("x-api-key", "")
        pairs = ((each, key) for each in offered if each.isascii() for key in self._keys)
        return next((key for each, key in pairs if hmac.compare_digest(each, key)), "")
