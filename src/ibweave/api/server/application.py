"""The ASGI application for the endpoints and the page. It runs in the API thread's own event loop."""

import asyncio
import inspect
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from ibweave.api import models
from ibweave.api.context import ApiContext, ApiError
from ibweave.api.credentials import Permission
from ibweave.api.encoding import encode_json
from ibweave.api.endpoints import ENDPOINTS, Endpoint
from ibweave.api.routes.export import JSON_MEDIA_TYPE, StreamedBody, encode_json_array
from ibweave.api.server.authorization import ListenerKind, authorize_request
from ibweave.api.server.listeners import MAX_CONNECTIONS, ListeningSocket, TcpListener
from ibweave.api.server.throttle import ResponseThrottle
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import escape_control_characters

MAX_BODY_BYTES = 2 << 20  # 49,151 GUIDs take half of this
MAX_SMALL_BODY_BYTES = 4096  # for endpoints that do not require Permission.CHANGE
PAGE_DIRECTORY = Path(__file__).parents[1] / "page"
SECURITY_HEADERS = [
    (
        "Content-Security-Policy",
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    ("X-Content-Type-Options", "nosniff"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Cross-Origin-Opener-Policy", "same-origin"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
]


async def serve_api(api_context: ApiContext, unix_socket: ListeningSocket | None, tcp: TcpListener | None) -> None:
    """Serve until the process ends."""
    async with asyncio.TaskGroup() as tasks:
        if unix_socket:
            tasks.create_task(
                _create_server(create_application(api_context, ListenerKind.UNIX_SOCKET), None).serve([unix_socket])
            )
        if tcp:
            app = create_application(api_context, ListenerKind.LOOPBACK if tcp.is_loopback else ListenerKind.NETWORK)
            tasks.create_task(_create_server(app, tcp).serve([tcp.listener]))


def _create_server(app: ASGIApp, tcp: TcpListener | None) -> uvicorn.Server:
    tls_context = tcp.tls_context if tcp else None
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        headers=SECURITY_HEADERS,
        backlog=MAX_CONNECTIONS,
        ssl_context_factory=(lambda _config, _default_factory: tls_context) if tls_context else None,
    )
    return uvicorn.Server(config)


def create_application(api_context: ApiContext, listener_kind: ListenerKind) -> ASGIApp:
    open_streams: list[ResponseThrottle] = []

    def create_route(endpoint: Endpoint) -> Route:
        async def handle_request(request: Request) -> Response:
            try:
                authorize_request(listener_kind, request.headers, api_context.credentials, endpoint.required_permission)
                return await _call_handler(api_context, endpoint, request, ResponseThrottle(api_context, open_streams))
            except OperatorError as error:
                return _create_error_response(
                    error.status if isinstance(error, ApiError) else HTTPStatus.BAD_REQUEST, str(error)
                )
            except Exception as error:
                api_context.event_log.log_internal_error(f"handling a request to {endpoint.path}", error)
                return _create_error_response(HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error. See the SM's log.")

        return Route(endpoint.path, handle_request, methods=[endpoint.method])

    def handle_http_exception(_request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return _create_error_response(error.status_code, f"{error.detail}. /openapi.json lists the endpoints.")

    page = Mount("/", StaticFiles(directory=PAGE_DIRECTORY, html=True, check_dir=False))  # has no fabric data
    app = Starlette(
        routes=[*map(create_route, ENDPOINTS), page], exception_handlers={HTTPException: handle_http_exception}
    )
    return GZipMiddleware(app, compresslevel=1) if listener_kind is ListenerKind.NETWORK else app


async def _call_handler(
    api_context: ApiContext, endpoint: Endpoint, request: Request, throttle: ResponseThrottle
) -> Response:
    arguments = [await _decode_request(endpoint, request)] if endpoint.request_type else []
    if inspect.iscoroutinefunction(endpoint.handler):
        result = await endpoint.handler(api_context, *arguments)
    else:
        await throttle.wait_for_sm_idle()
        result = endpoint.handler(api_context, *arguments)
    if isinstance(result, Iterator):
        result = StreamedBody(JSON_MEDIA_TYPE, encode_json_array(result))
    if isinstance(result, StreamedBody):
        return StreamingResponse(throttle.stream_chunks(result.chunks), media_type=result.media_type)
    return Response(encode_json(result) + b"\n", media_type=JSON_MEDIA_TYPE)


async def _decode_request(endpoint: Endpoint, request: Request) -> Any:
    is_post = endpoint.method == "POST"
    max_bytes = MAX_BODY_BYTES if endpoint.required_permission is Permission.CHANGE else MAX_SMALL_BODY_BYTES
    try:
        fields: Mapping[str, Any] = request.query_params
        if is_post:
            fields = msgspec.json.decode(await _read_body(request, max_bytes) or b"{}", type=dict[str, Any])
        return msgspec.convert({**fields, **request.path_params}, endpoint.request_type, strict=is_post)
    except (msgspec.DecodeError, UnicodeError, RecursionError, ClientDisconnect) as error:
        raise OperatorError(f"Invalid request: {str(error)[:200]}", "See /openapi.json") from None


async def _read_body(request: Request, max_bytes: int) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise ApiError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"Request body exceeds {max_bytes:,} bytes", "Split the request"
            )
    return body


def _create_error_response(status: int, text: str) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
    return Response(
        encode_json(models.ErrorResponse(escape_control_characters(text))) + b"\n", status, headers, JSON_MEDIA_TYPE
    )
