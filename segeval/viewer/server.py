"""The viewer's web server. Requests identify rows of the results, never file paths."""

from __future__ import annotations

import io
import logging
import secrets
import socket
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import numpy as np
import PIL.Image
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from segeval.analysis.error_types import ErrorType
from segeval.errors import SegevalError, UsageError
from segeval.kernels import Floats
from segeval.masks.segmentation import Side
from segeval.report.page import render_template
from segeval.report.row_data import (
    build_lesion_columns,
    build_row_columns,
    concatenate_model_columns,
    encode_columns,
)
from segeval.viewer.cases import Viewer

HOST = "127.0.0.1"
# The Host header's port is not checked, since an SSH tunnel may use another.
_HOST_NAMES = (HOST, "localhost", "[::1]")
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_MAX_QUERY_MAGNITUDE = 1e7
# The scripts are concatenated in this order; page.js starts the page.
_SCRIPTS = ["table.js"] + [
    f"viewer/{name}.js"
    for name in ("painting", "pane", "input", "layout", "captions", "url", "export", "page")
]


def _parse_numbers(query: QueryParams, key: str, count: int) -> Floats:
    """Parse `query[key]` as `count` comma-separated bounded numbers, or raise ValueError."""
    numbers = np.array(query[key].split(","), float).reshape(count)
    if not (np.abs(numbers) < _MAX_QUERY_MAGNITUDE).all():
        raise ValueError(key)
    return numbers


def _parse_row(query: QueryParams) -> tuple[str, str, str]:
    """Return the `model`, `case` and `structure` parameters of `query`, in that order."""
    return query["model"], query["case"], query["structure"]


def _parse_error_type(query: QueryParams) -> ErrorType | None:
    return ErrorType(query["type"]) if query.get("type") else None


def _parse_view(query: QueryParams) -> tuple[Floats, Floats, float]:
    """Return the cursor and the centre in voxel coordinates, and the width in the length unit."""
    return (
        _parse_numbers(query, "at", 3),
        _parse_numbers(query, "centre", 3),
        max(_parse_numbers(query, "width", 1)[0], 1e-6),
    )


def create_application(viewer: Viewer, token: str) -> ASGIApp:
    """Return the ASGI application for `viewer`. Every request must carry `token`."""

    def serve_page(query: QueryParams) -> Response:
        return HTMLResponse(
            render_template(
                "viewer.html",
                _SCRIPTS,
                models=list(viewer.models),
                has_scans=viewer.scans is not None,
            )
        )

    @cache
    def encode_table(kind: str) -> bytes:
        """Return the JSON of table `kind`, "rows" or "lesions", over all models."""
        if viewer.review and kind == "rows":
            return bytes(JSONResponse(encode_columns(viewer.review.build_columns())).body)
        columns = {
            name: build_row_columns(results, viewer.grades[name])
            if kind == "rows"
            else build_lesion_columns(results)
            for name, results in viewer.models.items()
        }
        return bytes(JSONResponse(encode_columns(concatenate_model_columns(columns))).body)

    def serve_row(query: QueryParams) -> Response:
        selection: dict[str, Any] = {"piece": int(query["piece"])} if "piece" in query else {}
        selection["type"] = _parse_error_type(query)
        if "lesion" in query:
            side, lesion_id = query["lesion"].split(",")
            selection["lesion"] = Side(side), int(lesion_id)
        return JSONResponse(viewer.describe_row(*_parse_row(query), selection))

    def serve_slice(query: QueryParams) -> Response:
        window = None
        if "window" in query:
            level, width = _parse_numbers(query, "window", 2).tolist()
            window = level, max(width, 1e-9)
        indices = int(query["panel"]), int(query["plane"])
        layer, error_type = query.get("layer", "errors"), _parse_error_type(query)
        pixels = viewer.render_slice(
            _parse_row(query), *indices, _parse_view(query), window, layer, error_type
        )
        PIL.Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG", compress_level=1)
        return Response(stream.getvalue(), media_type="image/png")

    handlers: dict[str, Callable[[QueryParams], Response]] = {
        "/": serve_page,
        "/rows": lambda query: Response(encode_table("rows"), media_type="application/json"),
        "/lesions": lambda query: Response(encode_table("lesions"), media_type="application/json"),
        "/row": serve_row,
        "/window": lambda query: JSONResponse(
            viewer.choose_window(*_parse_row(query), *_parse_view(query))
        ),
        "/picture": serve_slice,
    }
    lock = Lock()  # the viewer holds one case at a time

    def handle_request(request: Request) -> Response:
        try:
            with lock:
                response = handlers[request.url.path](request.query_params)
        except SegevalError as error:
            response = PlainTextResponse(str(error), 409)
        except (LookupError, ValueError, StopIteration) as error:
            logging.getLogger("segeval").debug("a request failed", exc_info=error)
            response = PlainTextResponse("These results have no such row or view.", 404)
        response.headers.update(_HEADERS)
        return response

    return _add_access_control(
        Starlette(routes=[Route(path, handle_request) for path in handlers]), token
    )


def _add_access_control(app: ASGIApp, token: str) -> ASGIApp:
    """Wrap `app` to require `token` (against other local users) and a local Host (against other sites)."""

    async def authorize_request(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        host = request.headers.get("host", "").lower()
        request_token = request.query_params.get("token", "")
        name, _, port = host.rpartition(":")
        is_local = host in _HOST_NAMES or (name in _HOST_NAMES and port.isdecimal())
        is_allowed = is_local and secrets.compare_digest(request_token.encode(), token.encode())
        forbidden_response = PlainTextResponse(
            "Open the whole address that segeval view printed.", 403, _HEADERS
        )
        await (app if is_allowed else forbidden_response)(scope, receive, send)

    return authorize_request


def serve(viewer: Viewer, port: int, announce: Callable[[str], None]) -> None:
    """Serve on the loopback `port` until interrupted. `announce` is called with the full URL.

    Raises `UsageError` if `port` cannot be bound.
    """
    token = secrets.token_urlsafe(24)
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise UsageError(
            f"Port {port} cannot be used: {error.strerror}. Choose another --port."
        ) from None
    options: dict[str, Any] = {
        "log_level": "error",
        "lifespan": "off",
        "ws": "none",
        "server_header": False,
    }
    with listener:
        # Disable Nagle's algorithm, which delays each small response by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        announce(f"http://{HOST}:{listener.getsockname()[1]}/?token={token}")
        uvicorn.Server(uvicorn.Config(create_application(viewer, token), **options)).run([listener])
