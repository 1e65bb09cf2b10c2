"""The routes, and the sending of a backend's reply."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Collection, Iterable
from dataclasses import replace
from types import ModuleType

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ninefold.rl.inference.server.access import FindBackend, read_body
from ninefold.rl.inference.server.apis import chat_completions, messages, responses
from ninefold.rl.inference.server.apis.bodies import parse_object
from ninefold.rl.inference.server.apis.exchange import Exchange, Json
from ninefold.rl.inference.server.types import Backend, Reply, RequestError

_log = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 8 << 20
_KEEP_ALIVE_SECONDS = 15
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def create_app(
    find_backend: FindBackend,
    max_request_bytes: int = MAX_REQUEST_BYTES,
    *,
    ignored_fields: Collection[str] = (),
    on_too_large: Callable[[], None] = lambda: None,
) -> FastAPI:
    """Build the app. `find_backend` sees each request before its body is read, and decides who answers it.

    `ignored_fields` are dropped from a request, where they might have been refused.
    """
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    async def read(request: Request) -> Json:
        try:
            body = await read_body(request, max_request_bytes)
        except RequestError as error:
            if error.status == 413:
                on_too_large()
            raise
        fields = parse_object(body, "the request's body")
        return {name: value for name, value in fields.items() if name not in ignored_fields}

    async def answer(request: Request, api: type[Exchange]) -> Response:
        backend = find_backend(request)
        return _Answer(request, backend, api(await read(request), backend.model_name))

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await answer(request, chat_completions.ChatCompletions)

    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        return await answer(request, responses.Responses)

    @app.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        return await answer(request, messages.Messages)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        backend = find_backend(request)
        counted = messages.read_request(await read(request) | {"max_tokens": 1})
        return JSONResponse({"input_tokens": await backend.count_tokens(counted)})

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        return JSONResponse(_vendor(request).model_list(find_backend(request).model_name))

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        if name != find_backend(request).model_name:
            raise RequestError(f"there is no model {name!r}", 404, "model_not_found")
        return JSONResponse(_vendor(request).model_entry(name))

    return app


class _Answer(Response):
    """Sends a backend's reply, and cancels it if the client hangs up, be it streamed or not.

    The status waits for the backend's first reply, so that a refusal is an HTTP error even in a stream.
    """

    def __init__(self, request: Request, backend: Backend, exchange: Exchange) -> None:
        super().__init__()
        self._request = request
        self._backend = backend
        self._exchange = exchange
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._send(scope, receive, send)), group.create_task(_hang_up(receive))]
            while not any(task.done() for task in tasks):
                # A long tool call gives no event until it ends, and clients give up on a silent stream.
                if self._streaming:
                    await _send_events(send, [": keep-alive\n\n"])
                await asyncio.wait(tasks, timeout=_KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        try:
            async with contextlib.aclosing(self._replies()) as replies:
                async for reply in replies:
                    if exchange.request.stream:
                        await self._begin_stream(send)
                        await _send_events(send, exchange.events(reply))
            if not exchange.request.stream:
                await JSONResponse(exchange.whole(reply))(scope, receive, send)
        except Exception as error:  # Whatever went wrong, the client gets an error in its API's form.
            if not isinstance(error, RequestError):
                _log.exception("A request failed.")
            if self._streaming:
                await _send_events(send, exchange.error_events(_as_request_error(error)))
            else:
                response = await _error_response(self._request, error)
                await response(scope, receive, send)
        if self._streaming:
            self._streaming = False
            await send({"type": "http.response.body", "body": b""})

    async def _replies(self) -> AsyncGenerator[Reply, None]:
        request = self._exchange.request
        async with contextlib.aclosing(self._backend.generate(request)) as replies:
            async for reply in replies:
                calls = reply.message.calls if request.parallel_calls else reply.message.calls[:1]
                yield replace(reply, message=replace(reply.message, calls=calls))
                if reply.finish:
                    return
        raise RuntimeError("the backend ended before its last reply")

    async def _begin_stream(self, send: Send) -> None:
        if not self._streaming:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._streaming = True


async def _hang_up(receive: Receive) -> None:
    """Wait for the client to disconnect, which is the only message that can follow the body."""
    await receive()


async def _send_events(send: Send, events: Iterable[str]) -> None:
    body = "".join(events).encode()
    if body:
        await send({"type": "http.response.body", "body": body, "more_body": True})


def _vendor(request: Request) -> ModuleType:
    """Return the module that writes errors and lists of models as this request's client expects them."""
    path = request.scope["path"]
    if "/v1/chat/completions" in path or "/v1/responses" in path:
        return chat_completions
    return messages if "/v1/messages" in path or "anthropic-version" in request.headers else chat_completions


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/responses, POST /v1/messages and GET /v1/models"
        return RequestError(f"{error.detail}. This server has {routes}", error.status_code)
    return RequestError("the server failed on this request; its log says why", 500)


async def _error_response(request: Request, error: Exception) -> Response:
    refusal = _as_request_error(error)
    return JSONResponse(_vendor(request).error_body(refusal), refusal.status)
