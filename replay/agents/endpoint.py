"""An OpenAI-compatible HTTP endpoint in front of a sampler. Each episode has an API key of its own."""

import asyncio
import hashlib
import json
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import wait
from typing import Any

from replay.agents import wire
from replay.agents.sessions import Session
from replay.agents.wire import Refusal
from replay.errors import ReplayError

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import Response
    from starlette.routing import Route
except ModuleNotFoundError as error:
    raise ReplayError(f"{error}. The endpoint for agents needs: pip install 'replay-rl[record]'") from error

MAX_BODY_BYTES = 2**23
# Longer than any client keeps an idle connection, so that none is closed under a request.
_KEEP_ALIVE_SECONDS = 120
_SHUTDOWN_SECONDS = 2

Handler = Callable[[Request], Awaitable[Response]]


class Endpoint:
    """Serves on `loop` until it is closed. Only that loop may use `open`, `session` and `end`.

    `posts` are further paths, with their handlers. Port 0 takes a free one.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        host: str = "127.0.0.1",
        port: int = 0,
        posts: Mapping[str, Handler] | None = None,
    ) -> None:
        self._sessions: dict[str, Session] = {}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise ReplayError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an ACK
        listener.listen(4096)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        posts = {"/v1/chat/completions": self._complete, **(posts or {})}
        routes = [Route(path, handler, methods=["POST"]) for path, handler in posts.items()]
        errors: Any = {Refusal: _refuse, ClientDisconnect: _nobody_listens, 404: _no_route, 405: _no_route}
        app = Starlette(routes=[Route("/v1/models", self._models), *routes], exception_handlers=errors)
        timeouts: Any = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": _SHUTDOWN_SECONDS}
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", backlog=4096, **timeouts)
        self._server, self._loop = uvicorn.Server(config), loop
        self._serving = asyncio.run_coroutine_threadsafe(self._server.serve([listener]), loop)

    def open(self, session: Session) -> str:
        """The key that leads to `session`."""
        self._sessions[key := f"sk-{secrets.token_urlsafe(24)}"] = session
        return key

    def session(self, request: Request) -> Session:
        if (session := self._sessions.get(bearer(request))) is None:
            raise Refusal(401, "The API key is not that of an open episode.", code="invalid_api_key")
        return session

    def end(self, key: str) -> None:
        if (session := self._sessions.pop(key, None)) is not None:
            session.close()

    def close(self) -> None:
        def end_all() -> None:
            for key in list(self._sessions):
                self.end(key)

        self._loop.call_soon_threadsafe(end_all)
        self._server.should_exit = True
        wait([self._serving], 2 * _SHUTDOWN_SECONDS)

    async def _models(self, request: Request) -> Response:
        model = {"id": self.session(request).terms.model, "object": "model", "created": 0, "owned_by": "replay"}
        return as_json({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        self.session(request)  # A stranger's body is not read.
        body = await read_body(request)
        asked, mark = wire.read_request(body), request.headers.get("idempotency-key", "")
        is_retry = bool(mark) or request.headers.get("x-stainless-retry-count", "0") != "0"
        fingerprint = hashlib.blake2b(mark.encode() + body).digest()
        answering = asyncio.create_task(self.session(request).answer(asked, fingerprint, is_retry))
        leaving = asyncio.ensure_future(request.receive())  # After the body, only a disconnection can come.
        try:
            done, _ = await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering not in done:
            raise ClientDisconnect
        if not asked.stream:
            return as_json(answering.result())
        events = wire.as_events(answering.result(), bool(asked.stream_options.get("include_usage")))
        return Response(events, media_type="text/event-stream")


def bearer(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


async def read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"The body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        if len(body) + len(chunk) > MAX_BODY_BYTES:
            raise too_large
        body += chunk
    return bytes(body)


def as_json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _refuse(_: Request, refusal: Refusal) -> Response:
    return as_json(refusal.body, refusal.status)


async def _no_route(request: Request, error: Any) -> Response:
    message = f"{request.method} {request.url.path:.80} is not served. Use POST /v1/chat/completions."
    return await _refuse(request, Refusal(error.status_code, message))


async def _nobody_listens(*_: object) -> Response:
    return Response(status_code=499)
