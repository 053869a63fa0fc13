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
from MaxText.serving import chat_completions, completions
from MaxText.serving.choices import Choice, Chunk, Emit, ServedModel, Work
from MaxText.serving.requests import ChatRequest, CompletionRequest, GenerationRequest, HttpError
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
            Route("/health", _health),
            Route("/metrics", self._guarded(self._metrics)),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{name:path}", self._guarded(self._one_model)),
            Route("/v1/completions", self._guarded(self._complete), methods=["POST"]),
            Route("/v1/chat/completions", self._guarded(self._chat), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})

    def _guarded(self, handle: Handler) -> Handler:
        """Returns the handler with the API key checked, errors turned into answers, and the request counted."""

        async def guarded(request: Request) -> Response:
            try:
                self._check_api_key(request)
                response = await handle(request)
            except HttpError as error:
                response = JSONResponse(error.body(), error.status)
            except ClientDisconnect:
                response = Response(status_code=499)
            self._requests.labels(response.status_code).inc()
            return response

        return guarded

    def _check_api_key(self, request: Request) -> None:
        key = self._keys.serve_api_key
        given = request.headers.get("authorization", "").encode("latin-1")
        if key and not hmac.compare_digest(given, f"Bearer {key}".encode()):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise HttpError(401, message, code="invalid_api_key")

    async def _metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._description()]})

    async def _one_model(self, request: Request) -> Response:
        if request.path_params["name"] != self._model.name:
            raise HttpError(404, f"The only model here is {self._model.name}.", "model", "model_not_found")
        return JSONResponse(self._description())

    def _description(self) -> dict[str, Any]:
        model = {"id": self._model.name, "object": "model", "created": self._started, "owned_by": "maxloom"}
        return model | {"max_model_len": self._model.max_length}

    async def _complete(self, request: Request) -> Response:
        asked = await run_in_threadpool(CompletionRequest.parse, await self._body(request))
        count = len(asked.prompts) * completions.candidates_per_prompt(asked)
        make_work = functools.partial(completions.work_for, asked, self._model)
        return await self._answer(request, asked, count, make_work, self._head("cmpl", "text_completion"))

    async def _chat(self, request: Request) -> Response:
        asked = await run_in_threadpool(ChatRequest.parse, await self._body(request))
        make_work = functools.partial(chat_completions.work_for, asked, self._model)
        head = self._head("chatcmpl", "chat.completion.chunk" if asked.stream else "chat.completion")
        return await self._answer(request, asked, asked.n, make_work, head)

    def _head(self, prefix: str, kind: str) -> dict[str, Any]:
        """Any `model` in a request is taken for the one that is served, whose name the answer gives."""
        name = self._model.name
        return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": name}

    async def _answer(
        self,
        request: Request,
        asked: GenerationRequest,
        count: int,
        make_work: Callable[[Emit], Work],
        head: dict[str, Any],
    ) -> Response:
        """Runs a request's `count` completions. What may take long is done in other threads."""
        queue_size = self._keys.serve_max_queue
        if count > queue_size:
            raise HttpError(400, f"The request asks for {count} completions, but serve_max_queue={queue_size}.", "n")

        queue: asyncio.Queue[Chunk] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def emit(chunk: Chunk) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, chunk)

        work = await run_in_threadpool(make_work, emit)
        if not self._scheduler.submit([(choice.generation, choice.finish) for choice in work.choices]):
            message = f"The queue is full, at serve_max_queue={queue_size}. Try again later."
            raise HttpError(429, message, code="rate_limit_exceeded")
        watcher = asyncio.create_task(_cancel_on_disconnect(request, work.choices))
        chunks = self._chunks(queue, work.choices, watcher)
        if asked.stream:
            return StreamingResponse(_server_sent_events(head, chunks, asked, work), media_type="text/event-stream")

        finished = sorted([chunk async for chunk in chunks], key=lambda chunk: chunk["index"])
        finish_reasons = {chunk["finish_reason"] for chunk in finished}
        if "cancelled" in finish_reasons:
            raise ClientDisconnect()
        if "error" in finish_reasons:
            raise HttpError(500, _FAILED)
        return Response(await run_in_threadpool(_whole_answer, head, finished, work), media_type="application/json")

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

    async def _body(self, request: Request) -> bytearray:
        limit = self._keys.serve_max_body_bytes
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise HttpError(413, f"The body is over serve_max_body_bytes={limit}.")
        return body


async def _health(request: Request) -> Response:
    """This needs no thread, so it answers even when all are busy."""
    return JSONResponse({"status": "ok"})


def _whole_answer(head: dict[str, Any], finished: list[Chunk], work: Work) -> str:
    """Each choice is written by itself, since no other thread runs during a call of `json.dumps`."""
    others = json.dumps(head | {"usage": _usage(work.choices, work.per_prompt)})
    return f'{others[:-1]}, "choices": [{", ".join(json.dumps(chunk) for chunk in work.select(finished))}]}}'


async def _server_sent_events(
    head: dict[str, Any], chunks: AsyncIterator[Chunk], asked: GenerationRequest, work: Work
) -> AsyncIterator[str]:
    if asked.stream_options.include_usage:
        head = head | {"usage": None}
    async for chunk in chunks:
        event = HttpError(500, _FAILED).body() if chunk["finish_reason"] == "error" else head | {"choices": [chunk]}
        yield f"data: {json.dumps(event)}\n\n"
        await asyncio.sleep(0)  # Other requests get their turn, however many chunks are ready.
    if asked.stream_options.include_usage:
        yield f"data: {json.dumps(head | {'choices': [], 'usage': _usage(work.choices, work.per_prompt)})}\n\n"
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


def _no_route(request: Request, error: Any) -> Response:
    routes = "POST /v1/completions and /v1/chat/completions, and GET /v1/models, /health and /metrics"
    body = HttpError(error.status_code, f"{error.detail}. The routes are {routes}.").body()
    return JSONResponse(body, error.status_code)
