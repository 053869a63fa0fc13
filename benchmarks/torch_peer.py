"""The PyTorch peer: `transformers` Llama under `torch.compile`, bfloat16 autocast and fused AdamW.

python torch_peer.py SHAPE STEPS [TRAIN_TEXT EVAL_TEXT]
"""

import math
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from workloads import RECIPE, SHAPES


def main(name: str, steps: int, texts: list[str]) -> None:
    shape, device = SHAPES[name], "cuda" if torch.cuda.is_available() else "cpu"
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.mlp,
        vocab_size=shape.vocabulary,
        use_cache=False,
    )
    with torch.device(device):
        model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, RECIPE["adam_b2"]), weight_decay=0.1, fused=True)
    corpora = [torch.tensor(list(Path(path).read_bytes())) for path in texts]
    train = corpora[0] if corpora else torch.randint(shape.vocabulary, (10 * shape.tokens,))
    windows = train.to(device).unfold(0, shape.length + 1, 1)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            logits = model(rows[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())

    compiled, earlier = torch.compile(loss_of), None
    for step in range(steps + 1):
        if step < steps:
            optimizer.param_groups[0]["lr"] = _rate(step, steps)
            loss = compiled(windows[torch.randint(len(windows), (shape.rows,), device=device)])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if earlier is not None:  # Read one step late, so that a GPU's queue stays full.
            print(f"completed step: {step - 1}, loss: {earlier.item():.3f}", flush=True)
        earlier = loss.detach()
    if corpora:
        with torch.no_grad():
            rows = corpora[1].to(device).unfold(0, shape.length + 1, shape.length)
            total = sum(loss_of(batch).item() * len(batch) for batch in rows.split(64))
        print(f"eval after step {steps - 1}: loss: {total / len(rows):.3f}")


def _rate(step: int, steps: int) -> float:
    peak, warmup = RECIPE["learning_rate"], RECIPE["warmup_steps"]
    if step < warmup:
        return peak * step / warmup
    return peak * (0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
