"""Sample from a run's newest checkpoint, or from load_parameters_path.

maxloom decode run_name=demo prompt='def ' decode_sampling_strategy=nucleus decode_sampling_nucleus_p=0.9
maxloom decode load_parameters_path=hf://HuggingFaceTB/SmolLM2-135M prompts_file=prompts.txt max_target_length=128
"""

import json

import numpy as np

from MaxText import console, storage
from MaxText.data.formats.decoding import open_text
from MaxText.data.formats.files import File
from MaxText.errors import Refusal, RunFailure
from MaxText.inference.model import LoadedModel
from MaxText.parallel import hosts
from MaxText.pyconfig import Request, load
from MaxText.store.implied_keys import config_for_trained
from MaxText.store.quiet import mute_echoes_of_failed_writes

MAIN_KEYS = (
    "run_name",
    "load_parameters_path",
    "use_ema",
    "prompt",
    "prompts_file",
    "max_new_tokens",
    "decode_sampling_strategy",
    "decode_sampling_temperature",
    "decode_stream",
)


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    if load(request).checkpoint.load_full_state_path:
        raise Refusal("decode needs only the weights. Give that path as load_parameters_path.")
    config = config_for_trained(request)
    keys = config.decode
    if keys.prompts_file and "prompt" in config.changed():
        raise Refusal("prompt and prompts_file are both set. Keep one.")
    names_template = request.overrides.keys() & config.changed().keys() & {"chat_template", "chat_template_path"}
    if names_template and not config.chat.use_chat_template:
        raise Refusal("A chat template has no effect on plain prompts. Add use_chat_template=true, or leave it out.")
    prompts = _read_prompts(keys.prompts_file) if keys.prompts_file else [keys.prompt]
    model = LoadedModel(config)
    if keys.hf_model_path:
        _compare_with_transformers(model, keys.hf_model_path, prompts[0])
    if keys.decode_stream:
        completions = [_streamed(model, prompt) for prompt in prompts]
    else:
        completions = model.complete(model.config, prompts, max_new_tokens=None)
        for prompt, completion in zip(prompts, completions, strict=True):
            console.say(f"Input `{prompt}` -> `{completion}`")
    if not all(completion.startswith(keys.autoregressive_decode_assert) for completion in completions):
        raise RunFailure(f"A completion does not start with `{keys.autoregressive_decode_assert}`.")


def _streamed(model: LoadedModel, prompt: str) -> str:
    """Returns the prompt's completion, and prints it as it is made."""

    def show(text: str) -> None:
        if hosts.is_first():
            print(text, end="", flush=True)

    show(f"Input `{prompt}` -> `")
    completion = model.complete(model.config, [prompt], max_new_tokens=None, on_text=show)[0]
    show("`\n")
    return completion


def _read_prompts(path: str) -> list[str]:
    """Returns the file's prompts, one to a line. In a .jsonl file, a line is a string or has the field `prompt`."""
    if not storage.as_named(path).exists() or storage.as_named(path).is_dir():
        raise Refusal(f"There is no prompts_file {path}. Check the path.")
    with open_text(File.at(path)) as text:
        every_line = [text.decode(line).rstrip("\r\n") for line in text.lines()]
    lines = [(number, line) for number, line in enumerate(every_line, 1) if line.strip()]
    if not lines:
        raise Refusal(f"{path} has no prompt.")
    if path.lower().endswith(".jsonl"):
        return [_from_json(line, f"{path}, line {number}") for number, line in lines]
    return [line for _, line in lines]


def _from_json(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise Refusal(f"{place} is not JSON: {error}.") from None
    prompt = record.get("prompt") if isinstance(record, dict) else record
    if not isinstance(prompt, str):
        raise Refusal(f"{place} is neither a string nor an object with text in the field prompt.")
    return prompt


def _compare_with_transformers(model: LoadedModel, path: str, prompt: str) -> None:
    """Prints how far the prompt's logits are from those of the Hugging Face model at `path`."""
    try:
        import torch
        from transformers import AutoModelForCausalLM
    except ImportError:
        raise Refusal("hf_model_path runs the model in transformers: pip install torch transformers") from None
    ids = np.array([model.encode(prompt)])
    token = model.config.data.hf_access_token or None
    try:
        other = AutoModelForCausalLM.from_pretrained(path.removeprefix("hf://"), dtype=torch.float32, token=token)
    except (OSError, ValueError) as error:
        raise Refusal(f"hf_model_path={path} cannot be loaded: {str(error).splitlines()[0]}") from None
    with torch.no_grad():
        ours = torch.tensor(model.runner.logits(ids))[0]
        theirs = other(torch.tensor(ids)).logits[0]
    if ours.shape != theirs.shape:
        raise Refusal(f"hf_model_path={path} has {theirs.shape[-1]} tokens, but this model has {ours.shape[-1]}.")
    divergence = (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1).max()
    console.say(
        f"against {path}: largest logit difference {(ours - theirs).abs().max():.3g}, largest KL divergence "
        f"{divergence:.3g}, same top token at {(ours.argmax(-1) == theirs.argmax(-1)).sum()} of {len(ours)} positions"
    )
