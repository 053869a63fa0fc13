"""The bodies of requests, by OpenAI's specification. An option that is not built is accepted only when neutral."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from MaxText.inference.runner import MOST_ALTERNATIVES

Stop = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0)]
Choices = Annotated[int, Field(ge=1, le=128)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
# Without fail_fast, a long list of the wrong type gets an error for each entry, which takes seconds.
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
_MOST_FIELDS = 64
_MOST_BIASES = 1024
# Options that are not built, with the values that ask for nothing.
_ONLY = {
    "response_format": '{"type": "text"}',
    "tool_choice": '"auto" and "none"',
    "suffix": "empty",
    "modalities": '["text"]',
    "store": "false",
    "service_tier": '"auto" and "default"',
    "min_p": "0",
    "repetition_penalty": "1",
}


class HttpError(Exception):
    """A request that is answered with this status and message. `param` is the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def _explain(fault: Mapping[str, Any]) -> tuple[str, str | None]:
    """Returns the text and OpenAI's code for one of pydantic's errors. An option that is not built is no bad value."""
    name = fault["loc"][0] if fault["loc"] else ""
    if name in _ONLY:
        return f"it is not supported, other than {_ONLY[name]}", "unsupported_value"
    if fault["type"] == "extra_forbidden" or fault["loc"][-1:] == ("include_obfuscation",):
        return f"{str(fault['loc'][-1]):.80} is not supported. Leave it out", "unsupported_parameter"
    return fault["msg"], None


class StreamOptions(BaseModel):
    """The `stream_options` of a request."""

    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationRequest(BaseModel):
    """What the requests of both routes have."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str = ""
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0
    n: Choices = 1
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = {}
    min_p: Annotated[float, Field(ge=0, le=0)] = 0
    repetition_penalty: Annotated[float, Field(ge=1, le=1)] = 1

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Self:
        """Returns the request in a JSON body, where null stands for a default. Raises `HttpError` if it is wrong."""
        try:
            body = json.loads(content)
            json.dumps(body, ensure_ascii=False).encode()  # Half of a surrogate pair is no text.
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"The body is not valid JSON text: {ascii(str(error))}.") from None
        if not isinstance(body, dict) or len(body) > _MOST_FIELDS:
            raise HttpError(400, f"The body should be a JSON object, with at most {_MOST_FIELDS} fields.")
        for name in ("logit_bias", "stream_options", "response_format"):
            if isinstance(body.get(name), dict) and len(body[name]) > _MOST_BIASES:
                raise HttpError(400, f"{name}: it may have at most {_MOST_BIASES} entries.", name)
        try:
            return cls.model_validate({name: value for name, value in body.items() if value is not None})
        except ValidationError as error:
            found = error.errors(include_input=False)[:8]
            faults = {str(fault["loc"][0] if fault["loc"] else "body")[:80]: _explain(fault) for fault in found}
            message = "; ".join(f"{name}: {text}" for name, (text, _) in faults.items())
            param = next(iter(faults))
            raise HttpError(400, message, param, code=faults[param][1]) from None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: str | Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Ids], Field(fail_fast=True)]
    max_tokens: Count = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Choices = 1
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        """The prompts, each a text or a list of ids."""
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)


class TextFormat(BaseModel):
    """The only `response_format`."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["text"] = "text"


class ChatRequest(GenerationRequest):
    """The body of /v1/chat/completions."""

    messages: Objects
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Objects = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str = ""
    response_format: TextFormat = TextFormat()
    modalities: tuple[Literal["text"]] = ("text",)
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    # These label a request, as `user` does, and ask for nothing.
    metadata: dict[str, Any] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
