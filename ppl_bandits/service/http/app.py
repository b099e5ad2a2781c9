"""The web application: its paths, the token, and the form of every answer."""

import hmac
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import pydantic_core
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Lifespan

from ppl_bandits.service.http import metrics
from ppl_bandits.service.http.desk import Desk
from ppl_bandits.service.http.refusals import Refusal, refusal_of
from ppl_bandits.service.http.routes import Routes

_Handler = Callable[[Request], Awaitable[Any]]
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def application(desks: Mapping[str, Desk], token: str, lifespan: Lifespan[Starlette]) -> Starlette:
    """Return the application that serves these experiments to whoever has the token."""
    routes = Routes(desks)
    secret = token.encode()

    def route(method: str, path: str, handler: _Handler, *, is_open: bool = False) -> Route:
        return Route(path, _endpoint(handler, None if is_open else secret), methods=[method])

    async def no_such_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if not _has_token(request, secret):
            return _refused(request, _without_token())
        message = f"There is no route {request.method} {request.scope['path']}. See /openapi.json."
        response = _refused(request, Refusal(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    # A name may hold a slash, which a server has unquoted by now.
    paths = [
        route("POST", "/experiments/{name:path}/choose", routes.choose),
        route("POST", "/experiments/{name:path}/observe", routes.observe),
        route("POST", "/ofrep/v1/evaluate/flags/{name:path}", routes.evaluate),
        route("GET", "/healthz", routes.healthz, is_open=True),
        route("GET", "/experiments/{name:path}/summary", routes.summary),
        route("POST", "/ofrep/v1/evaluate/flags", routes.evaluate_all),
        route("GET", "/metrics", routes.metrics),
        route("GET", "/openapi.json", routes.openapi),
    ]
    app = Starlette(
        routes=paths, exception_handlers={HTTPException: no_such_route}, lifespan=lifespan
    )
    app.router.redirect_slashes = False
    return app


def _endpoint(handler: _Handler, secret: bytes | None) -> _Handler:
    async def endpoint(request: Request) -> Response:
        began = time.perf_counter()
        try:
            if secret is not None and not _has_token(request, secret):
                raise _without_token()
            content = await handler(request)
            response = content if isinstance(content, Response) else _json(content)
        except Exception as error:
            response = _refused(request, refusal_of(error))
        metrics.latency(handler.__name__, response.status_code).observe(time.perf_counter() - began)
        return response

    return endpoint


def _has_token(request: Request, secret: bytes) -> bool:
    headers = request.headers
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and _matches(bearer, secret):
        return True
    return _matches(headers.get("x-api-key", ""), secret)


def _matches(given: str, secret: bytes) -> bool:
    """Compare in a time that does not show how much of the token is right."""
    return hmac.compare_digest(given.strip().encode("latin-1"), secret)  # as Starlette decoded it


def _without_token() -> Refusal:
    return Refusal(401, "The token is missing or wrong. Send it as 'Authorization: Bearer ...'.")


def _json(content: object, status: int = 200) -> Response:
    body = pydantic_core.to_json(content, inf_nan_mode="null") + b"\n"  # for a terminal
    return Response(body, status, _HEADERS.get(status), "application/json")


def _refused(request: Request, refusal: Refusal) -> Response:
    if not request.scope["path"].startswith("/ofrep/"):
        return _json({"error": str(refusal)}, refusal.status)
    key = request.path_params.get("name", "")
    content = {"key": key, "errorCode": refusal.code, "errorDetails": str(refusal)}
    return _json(content, refusal.status)
