"""Serve OpenAI-compatible completions and chat from a run, or from load_parameters_path.

maxloom serve run_name=demo serve_port=8000
curl localhost:8000/v1/completions -d '{"prompt": "def ", "max_tokens": 32}'
"""

import contextlib
import importlib.util
import ipaddress
import socket

import jax

from MaxText import console
from MaxText.errors import Refusal
from MaxText.inference.model import LoadedModel
from MaxText.parallel import heap
from MaxText.pyconfig import Request
from MaxText.pyconfig.sections.inference import ServeKeys
from MaxText.serving.choices import ServedModel
from MaxText.serving.scheduler import Scheduler
from MaxText.store.implied_keys import config_for_trained
from MaxText.tokenizer.chat.template import ChatTemplate

# After SIGTERM, requests get this long to end. Without a limit, a client that stalls would keep the server alive.
_GRACE_SECONDS = 5


@heap.left_alone()  # A server lives long, and should hand back what a burst of requests took.
def run(request: Request) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise Refusal("serve needs a web server: pip install 'maxloom[serve]'")
    import uvicorn

    from MaxText.serving.app import Server

    config = config_for_trained(request)
    keys = config.serve
    for key in sorted(
        key
        for key in config.changed()
        if key.startswith(("decode_", "prompt", "max_prefill", "max_new", "system_", "use_chat"))
    ):
        console.warn(f"{key} has no effect on serve, where each request brings its own settings.")
    with _bound_socket(keys) as listener:
        model = LoadedModel(config)
        if jax.process_count() > 1:
            raise Refusal("serve runs in one process. Start one server on each host.")
        served = _describe(model)
        if keys.enable_model_warmup:
            model.engine(config, keys.serve_slots).warm_up(served.max_length)
            console.say(f"warmed up for prompts of up to {served.max_length} tokens")
        if keys.enable_jax_profiler:
            jax.profiler.start_server(keys.jax_profiler_port)
        scheduler = Scheduler(lambda: model.engine(config, keys.serve_slots), keys.serve_max_queue)
        with contextlib.closing(scheduler):
            listener.listen(1024)
            console.say(f"serving {served.name} at http://{keys.serve_host}:{listener.getsockname()[1]}/v1")
            app = Server(keys, served, scheduler).app()
            settings = uvicorn.Config(
                app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_GRACE_SECONDS
            )
            uvicorn.Server(settings).run([listener])


MAIN_KEYS = (
    "run_name",
    "load_parameters_path",
    "serve_host",
    "serve_port",
    "serve_api_key",
    "serve_slots",
    "quantization",
)


def _describe(model: LoadedModel) -> ServedModel:
    config = model.config
    name = config.run.run_name or config.checkpoint.load_parameters_path.removeprefix("hf://")
    vocab_size = model.runner.model.spec.vocab_size
    chat = None
    try:
        chat = model.chat if ChatTemplate.of(model.tokenizer) else None
    except Refusal as refusal:
        console.warn(f"{refusal} Only /v1/completions is served.")
    return ServedModel(name, model.tokenizer, model.encode, vocab_size, model.context_length, model.stop_tokens, chat)


def _bound_socket(keys: ServeKeys) -> socket.socket:
    """Returns the server's socket. It is bound before the weights load, so that a port in use is found at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in keys.serve_host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((keys.serve_host, keys.serve_port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise Refusal(f"serve_host={keys.serve_host} serve_port={keys.serve_port}: {error}. Choose another.") from None
    if not (keys.serve_api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        console.warn(f"anyone who can reach {keys.serve_host} can use this server. Set serve_api_key.")
    return listener
