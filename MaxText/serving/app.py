"""The HTTP routes."""

import asyncio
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
from MaxText.serving.completions import Choice, Chunk, CompletionRequest, HttpError, ServedModel
from MaxText.serving.scheduler import Scheduler

_FAILED = "Generation failed; the server's log has the cause."

Handler = Callable[[Request], Awaitable[Response]]


class Server:
    """The routes of one served model, and their Prometheus metrics."""

    def __init__(self, keys: ServeKeys, model: ServedModel, scheduler: Scheduler) -> None:
        self._keys = keys
        self._model = model
        self._scheduler = scheduler
        self._started = int(time.time())
        registry = prometheus_client.CollectorRegistry()
        self._registry = registry
        self._requests = prometheus_client.Counter("maxloom_requests", "Answered", ["status"], registry=registry)
        self._tokens = prometheus_client.Counter("maxloom_tokens", "Read and made", ["kind"], registry=registry)
        self._seconds = prometheus_client.Histogram("maxloom_request_seconds", "To the last token", registry=registry)
        running = prometheus_client.Gauge("maxloom_sequences_running", "Sequences running", registry=registry)
        running.set_function(lambda: scheduler.running)
        waiting = prometheus_client.Gauge("maxloom_sequences_waiting", "Sequences waiting", registry=registry)
        waiting.set_function(lambda: scheduler.waiting)

    def app(self) -> Starlette:
        routes = [
            Route("/health", lambda request: JSONResponse({"status": "ok"})),
            Route("/metrics", self._guarded(self._metrics)),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/completions", self._guarded(self._complete), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})

    def _guarded(self, handle: Handler) -> Handler:
        """Returns the handler with the API key checked, errors turned into answers, and the request counted."""

        async def guarded(request: Request) -> Response:
            try:
                self._check_api_key(request)
                response = await handle(request)
            except HttpError as error:
                response = JSONResponse(_error(error.status, str(error)), error.status)
            except ClientDisconnect:
                response = Response(status_code=499)
            self._requests.labels(response.status_code).inc()
            return response

        return guarded

    def _check_api_key(self, request: Request) -> None:
        key = self._keys.serve_api_key
        given = request.headers.get("authorization", "").encode("latin-1")
        if key and not hmac.compare_digest(given, f"Bearer {key}".encode()):
            raise HttpError(401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.")

    async def _metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        model = {"id": self._model.name, "object": "model", "created": self._started, "owned_by": "maxloom"}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": self._model.max_length}]})

    async def _complete(self, request: Request) -> Response:
        """Answers /v1/completions. Any `model` is taken for the one that is served, whose name the answer gives."""
        asked = CompletionRequest.parse(await self._json_body(request))
        queue_size = self._keys.serve_max_queue
        count = len(asked.prompts) * asked.n
        if count > queue_size:
            raise HttpError(400, f"The request asks for {count} completions, but serve_max_queue={queue_size}.")

        queue: asyncio.Queue[Chunk] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def emit(chunk: Chunk) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, chunk)

        choices = await run_in_threadpool(self._choices, asked, emit)  # Tokenizing would block other requests.
        if not self._scheduler.submit([(choice.generation, choice.finish) for choice in choices]):
            raise HttpError(429, f"The queue is full, at serve_max_queue={queue_size}. Try again later.")
        watcher = asyncio.create_task(_cancel_on_disconnect(request, choices))
        chunks = self._chunks(queue, choices, watcher)
        head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self._model.name,
        }
        if asked.stream:
            return StreamingResponse(_server_sent_events(head, chunks, asked, choices), media_type="text/event-stream")

        completions = sorted([chunk async for chunk in chunks], key=lambda chunk: chunk["index"])
        finish_reasons = {completion["finish_reason"] for completion in completions}
        if "cancelled" in finish_reasons:
            raise ClientDisconnect()
        if "error" in finish_reasons:
            raise HttpError(500, _FAILED)
        return JSONResponse(head | {"choices": completions, "usage": _usage(choices, asked.n)})

    def _choices(self, asked: CompletionRequest, emit: Callable[[Chunk], None]) -> list[Choice]:
        """Returns `n` choices for each prompt, in the prompts' order."""
        choices: list[Choice] = []
        for prompt in asked.prompts:
            ids = self._model.ids(prompt, asked.max_tokens)
            for _ in range(asked.n):
                choices.append(Choice(len(choices), ids, asked, self._model, emit))
        return choices

    async def _chunks(
        self, queue: asyncio.Queue[Chunk], choices: list[Choice], watcher: asyncio.Task[None]
    ) -> AsyncIterator[Chunk]:
        """Yields chunks until every choice has finished. If the reader gives up first, the choices are cancelled."""
        started = time.perf_counter()
        unfinished = len(choices)
        try:
            while unfinished:
                chunk = await queue.get()
                if chunk["finish_reason"] is not None:
                    unfinished -= 1
                yield chunk
            self._seconds.observe(time.perf_counter() - started)
        finally:
            watcher.cancel()
            _cancel(choices)
            usage = _usage(choices, per_prompt=1)  # The engine reads a prompt once for each of its choices.
            self._tokens.labels("prompt").inc(usage["prompt_tokens"])
            self._tokens.labels("completion").inc(usage["completion_tokens"])

    async def _json_body(self, request: Request) -> Any:
        limit = self._keys.serve_max_body_bytes
        body = bytearray()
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


async def _server_sent_events(
    head: dict[str, Any], chunks: AsyncIterator[Chunk], asked: CompletionRequest, choices: list[Choice]
) -> AsyncIterator[str]:
    async for chunk in chunks:
        event = _error(500, _FAILED) if chunk["finish_reason"] == "error" else head | {"choices": [chunk]}
        yield f"data: {json.dumps(event)}\n\n"
    if asked.stream_options.include_usage:
        yield f"data: {json.dumps(head | {'choices': [], 'usage': _usage(choices, asked.n)})}\n\n"
    yield "data: [DONE]\n\n"


async def _cancel_on_disconnect(request: Request, choices: list[Choice]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    _cancel(choices)


def _cancel(choices: list[Choice]) -> None:
    for choice in choices:
        if not choice.generation.finish_reason:
            choice.generation.finish_reason = "cancelled"


def _usage(choices: list[Choice], per_prompt: int) -> dict[str, int]:
    """Returns the token counts. Each prompt counts once for its `per_prompt` choices."""
    read = sum(len(choice.generation.prompt) for choice in choices[::per_prompt])
    made = sum(len(choice.generation.tokens) for choice in choices)
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _error(status: int, message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error" if status < 500 else "server_error"}}


def _no_route(request: Request, error: Any) -> Response:
    routes = "POST /v1/completions, and GET /v1/models, /health and /metrics"
    return JSONResponse(_error(error.status_code, f"{error.detail}. The routes are {routes}."), error.status_code)
