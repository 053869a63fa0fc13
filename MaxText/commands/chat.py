"""Talk to a model in the terminal. Each line is a turn; /new starts afresh, and /exit or Ctrl-D ends.

maxloom chat run_name=tuned system_prompt='Answer briefly.'
maxloom chat load_parameters_path=hf://HuggingFaceTB/SmolLM2-135M-Instruct prompt='What is a loom?'
"""

import sys
from collections.abc import Iterator

import jax

from MaxText import console
from MaxText.errors import Refusal
from MaxText.inference.model import LoadedModel
from MaxText.pyconfig import Request
from MaxText.store.implied_keys import config_for_trained
from MaxText.store.quiet import mute_echoes_of_failed_writes
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message

MAIN_KEYS = (
    "run_name",
    "load_parameters_path",
    "system_prompt",
    "prompt",
    "max_new_tokens",
    "chat_template_path",
    "decode_sampling_strategy",
    "decode_sampling_temperature",
)


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    config = config_for_trained(request)
    if config.decode.prompts_file:
        raise Refusal("chat reads its turns from the terminal. For a file, use decode with use_chat_template=true.")
    model = LoadedModel(config)
    if jax.process_count() > 1:
        raise Refusal("chat runs in one process. On several hosts, use decode with use_chat_template=true.")
    _ = model.chat  # A model without a template is refused before anything is typed.
    if "prompt" in config.changed():
        _reply(model, [], config.decode.prompt)
        return
    messages: list[Message] = []
    unanswered = 0
    for line in _lines():
        if line == "/new":
            messages = []
            continue
        try:
            messages = _reply(model, messages, line)
        except Refusal as refusal:
            unanswered += 1
            console.warn(f"{refusal} This turn is left out, and the conversation is kept; /new starts afresh.")
    if unanswered and not sys.stdin.isatty():
        raise Refusal(f"{unanswered} turn(s) got no answer, for the reasons above.")


def _reply(model: LoadedModel, earlier: list[Message], question: str) -> list[Message]:
    """Prints the answer as it is made. Returns the conversation with both new turns."""
    messages = [*earlier, {"role": "user", "content": question}]
    limits: list[str] = []
    answer = model.answer(
        model.config,
        [Conversation(messages)],
        max_new_tokens=None,
        on_text=lambda text: print(text, end="", flush=True),
        on_cut=limits.append,
    )[0]
    print(flush=True)
    for limit in limits:
        console.warn(f"the answer was cut at {limit}.")
    return [*messages, {"role": ASSISTANT, "content": answer}]


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        except UnicodeDecodeError:
            raise Refusal(f"The input is not {sys.stdin.encoding} text. Convert it.") from None
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line
