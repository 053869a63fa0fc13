"""The PyTorch peer: a `transformers` model under `torch.compile`, bfloat16 autocast and fused AdamW."""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig, Qwen3NextConfig
from workloads import HYBRID_FIELDS, RECIPE, SHAPES, Shape

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # Inputs, targets, and positions if it is packed.


def build_model(shape: Shape) -> torch.nn.Module:
    sizes = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.mlp,
        "vocab_size": shape.vocabulary,
        "use_cache": False,
    }
    config = LlamaConfig(**sizes)
    if shape.experts > 1:
        config = MixtralConfig(**sizes, num_local_experts=shape.experts, num_experts_per_tok=2)
    if shape is SHAPES["hybrid"]:
        config = Qwen3NextConfig(**sizes, **HYBRID_FIELDS, head_dim=shape.width // shape.heads, num_experts=0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config)


def read_ids(path: Path) -> torch.Tensor:
    """Reads a NumPy file of ids, or else a text's bytes."""
    ids = np.load(path) if path.suffix == ".npy" else np.fromfile(path, np.uint8)
    return torch.tensor(ids.astype(np.int64), device=DEVICE)


def shuffled_windows(tokens: torch.Tensor, shape: Shape) -> Iterator[Batch]:
    """Yields one epoch, in which no token is a target twice."""
    windows = tokens.unfold(0, shape.length + 1, shape.length)
    for rows in windows[torch.randperm(len(windows), device=DEVICE)].split(shape.rows):
        yield rows[:, :-1], rows[:, 1:], None


def random_windows(tokens: torch.Tensor, shape: Shape) -> Iterator[Batch]:
    windows = tokens.unfold(0, shape.length + 1, 1)
    while True:
        rows = windows[torch.randint(len(windows), (shape.rows,), device=DEVICE)]
        yield rows[:, :-1], rows[:, 1:], None


def packed_batches(path: Path, shape: Shape) -> Iterator[Batch]:
    """Reads what `maxloom inspect_data` wrote. `transformers` keeps documents apart where positions start again."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    inputs, targets, segments = (
        torch.tensor([record[name] for record in records], device=DEVICE)
        for name in ("inputs", "targets", "segment_ids")
    )
    index = torch.arange(shape.length, device=DEVICE)
    starts = torch.where(segments != segments.roll(1, dims=1), index, 0).cummax(dim=1).values
    return zip(*(array.split(shape.rows) for array in (inputs, targets, index - starts)), strict=True)


def train(shape: Shape, batches: Iterator[Batch], options: argparse.Namespace) -> None:
    steps = options.steps
    model = build_model(shape)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, RECIPE["adam_b2"]), weight_decay=0.1, fused=True)

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            logits = model(inputs, position_ids=positions).logits
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    compiled = loss_of if options.eager else torch.compile(loss_of)
    earlier = None
    for step in range(steps + 1):
        if step < steps:
            optimizer.param_groups[0]["lr"] = learning_rate(step, steps, options.rate)
            loss = compiled(*next(batches))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if earlier is not None:  # Read one step late, so that a GPU's queue stays full.
            print(f"completed step: {step - 1}, loss: {earlier.item():.3f}", flush=True)
        earlier = loss.detach()
    for held_out in options.texts[1:]:
        with torch.no_grad():
            rows = read_ids(held_out).unfold(0, shape.length + 1, shape.length)
            total = sum(loss_of(part[:, :-1], part[:, 1:], None).item() * len(part) for part in rows.split(64))
        print(f"eval after step {steps - 1}: loss: {total / len(rows):.3f}")


def learning_rate(step: int, steps: int, peak: float) -> float:
    warmup = RECIPE["warmup_steps"]
    if step < warmup:
        return peak * step / warmup
    return peak * (0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("steps", type=int)
    parser.add_argument("texts", type=Path, nargs="*", help="a text or .npy file to train on, and one to evaluate")
    parser.add_argument("--batches", type=Path, help="a batches_file to train on instead")
    parser.add_argument("--eager", action="store_true", help="without torch.compile")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--rate", type=float, default=RECIPE["learning_rate"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    shape = SHAPES[options.shape]
    if options.batches:
        batches = packed_batches(options.batches, shape)
    elif options.texts:
        windows = shuffled_windows if options.texts[0].suffix == ".npy" else random_windows
        batches = windows(read_ids(options.texts[0]), shape)
    else:
        batches = random_windows(torch.randint(shape.vocabulary, (10 * shape.tokens,), device=DEVICE), shape)
    train(shape, batches, options)


if __name__ == "__main__":
    main()
