"""The HTTP routes."""

import asyncio
import functools
import hmac
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from MaxText.pyconfig.sections.inference import ServeKeys
from MaxText.serving.completions import Choice, CompletionRequest, HttpError, ServedModel
from MaxText.serving.scheduler import Scheduler

_FAILED = "Generation failed; the server's log has the cause."


class Server:
    def __init__(self, keys: ServeKeys, model: ServedModel, scheduler: Scheduler) -> None:
        self._keys, self._model, self._scheduler, self._started = keys, model, scheduler, int(time.time())
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._requests = prometheus_client.Counter("maxloom_requests", "Answered", ["status"], registry=registry)
        self._tokens = prometheus_client.Counter("maxloom_tokens", "Read and made", ["kind"], registry=registry)
        self._seconds = prometheus_client.Histogram("maxloom_request_seconds", "To the last token", registry=registry)
        for name in ("running", "waiting"):
            gauge = prometheus_client.Gauge(f"maxloom_sequences_{name}", f"Sequences {name}", registry=registry)
            gauge.set_function(functools.partial(getattr, scheduler, name))

    def app(self) -> Starlette:
        routes = [
            Route("/health", lambda request: JSONResponse({"status": "ok"})),
            Route("/metrics", self._guarded(self._metrics)),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/completions", self._guarded(self._complete), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})

    def _guarded(self, handle: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
        async def guarded(request: Request) -> Response:
            given, key = request.headers.get("authorization", "").encode("latin-1"), self._keys.serve_api_key
            try:
                if key and not hmac.compare_digest(given, f"Bearer {key}".encode()):
                    raise HttpError(401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.")
                response = await handle(request)
            except HttpError as error:
                response = JSONResponse(_error(error.status, str(error)), error.status)
            except ClientDisconnect:
                response = Response(status_code=499)
            self._requests.labels(response.status_code).inc()
            return response

        return guarded

    async def _metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        model = {"id": self._model.name, "object": "model", "created": self._started, "owned_by": "maxloom"}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": self._model.max_length}]})

    async def _complete(self, request: Request) -> Response:
        """Any `model` is taken for the one that is served, whose name the answer gives."""
        asked, most = CompletionRequest.parse(await self._json(request)), self._keys.serve_max_queue
        if (count := len(asked.prompts) * asked.n) > most:
            raise HttpError(400, f"The request asks for {count} completions, but serve_max_queue={most}.")
        parts: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        choices = await run_in_threadpool(
            self._choices, asked, lambda part: loop.call_soon_threadsafe(parts.put_nowait, part)
        )
        if not self._scheduler.submit([(choice.generation, choice.finish) for choice in choices]):
            raise HttpError(429, f"The queue is full, at serve_max_queue={most}. Try again later.")
        watcher = asyncio.create_task(_cancel_on_leaving(request, choices))
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        head, answer = head | {"model": self._model.name}, self._parts(parts, choices, watcher)
        if asked.stream:
            return StreamingResponse(_events(head, answer, asked, choices), media_type="text/event-stream")
        whole = sorted([part async for part in answer], key=lambda part: part["index"])
        for reason, error in (("cancelled", ClientDisconnect()), ("error", HttpError(500, _FAILED))):
            if any(part["finish_reason"] == reason for part in whole):
                raise error
        return JSONResponse(head | {"choices": whole, "usage": _usage(choices, asked.n)})

    def _choices(self, asked: CompletionRequest, emit: Callable[[Any], Any]) -> list[Choice]:
        prompts = [ids for prompt in asked.prompts for ids in [self._model.ids(prompt, asked.max_tokens)] * asked.n]
        return [Choice(index, ids, asked, self._model, emit) for index, ids in enumerate(prompts)]

    async def _parts(self, parts: asyncio.Queue[Any], choices: list[Choice], watcher: Any) -> AsyncIterator[Any]:
        started, left = time.perf_counter(), len(choices)
        try:
            while left:
                part = await parts.get()
                left -= part["finish_reason"] is not None
                yield part
            self._seconds.observe(time.perf_counter() - started)
        finally:
            watcher.cancel()
            _cancel(choices)
            for kind in ("prompt", "completion"):
                self._tokens.labels(kind).inc(_usage(choices, 1)[f"{kind}_tokens"])

    async def _json(self, request: Request) -> Any:
        body, limit = bytearray(), self._keys.serve_max_body_bytes
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise HttpError(413, f"The body is over serve_max_body_bytes={limit}.")
        try:
            parsed = json.loads(body)
            json.dumps(parsed, ensure_ascii=False).encode()  # Half of a surrogate pair is no text.
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"The body is not valid JSON text: {ascii(str(error))}.") from None
        return parsed


async def _events(
    head: dict[str, Any], parts: AsyncIterator[Any], asked: CompletionRequest, choices: list[Choice]
) -> AsyncIterator[str]:
    async for part in parts:
        event = _error(500, _FAILED) if part["finish_reason"] == "error" else head | {"choices": [part]}
        yield f"data: {json.dumps(event)}\n\n"
    if asked.stream_options.include_usage:
        yield f"data: {json.dumps(head | {'choices': [], 'usage': _usage(choices, asked.n)})}\n\n"
    yield "data: [DONE]\n\n"


async def _cancel_on_leaving(request: Request, choices: list[Choice]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    _cancel(choices)


def _cancel(choices: list[Choice]) -> None:
    for choice in choices:
        choice.generation.finish = choice.generation.finish or "cancelled"


def _usage(choices: list[Choice], per_prompt: int) -> dict[str, int]:
    read = sum(len(choice.generation.prompt) for choice in choices[::per_prompt])
    made = sum(len(choice.generation.tokens) for choice in choices)
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _error(status: int, message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error" if status < 500 else "server_error"}}


def _no_route(request: Request, error: Any) -> Response:
    routes = "POST /v1/completions, and GET /v1/models, /health and /metrics"
    return JSONResponse(_error(error.status_code, f"{error.detail}. The routes are {routes}."), error.status_code)
