"""Seeded cases that together hold every pair of features, for each compiler.

A new feature adds itself to `FEATURES`, and what it cannot be combined with to `EXCLUSIONS`.
`python -m tests.planning.matrix` prints the cases.
"""

import itertools
import random
from pathlib import Path

SHAPE = {
    "base_emb_dim": 256,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "base_mlp_dim": 512,
    "base_num_decoder_layers": 2,
    "vocab_size": 512,
    "max_target_length": 256,
    "per_device_batch_size": 2,
    "ici_data_parallelism": -1,
    "ici_fsdp_parallelism": 1,
    "allow_split_physical_axes": True,
    "sharding_tolerance": 10,
}
AXES = [
    "fsdp",
    "fsdp_transpose",
    "sequence",
    "tensor",
    "tensor_transpose",
    "tensor_sequence",
    "expert",
    "autoregressive",
    "pipeline",
]
MOST_AXES = 3  # Each takes two of a slice's eight devices. `data` takes the rest.
TARGETS = {"tpu": ["v5e-8", "v5p-16", "v6e-8", "tpu7x-8"], "gpu": ["h100-8", "b200-8"]}
_MOE = {"decoder_block": "mixtral", "num_experts": 4, "num_experts_per_tok": 2}
_EXPERT_PARTS = {"routed_mlp_bias": True, "base_shared_mlp_dim": 256, "shared_expert_gate": True}
_TEACHER = {"distill_teacher_path": str(Path(__file__).with_name("teacher"))}  # Compiling needs no weights.
_SETS = [{"name": "set", "files": "unread"}]
_MLA = {"attention_type": "mla", "q_lora_rank": 128, "kv_lora_rank": 128}


def switch(**keys):
    return {"off": {}, "on": keys}


# For each feature, the keys of each of its values. The first value is the plain one.
FEATURES = {
    "slices": {"one": {}, "two": {"compile_topology_num_slices": 2}},
    "accumulation": switch(gradient_accumulation_steps=2),
    **{axis: switch(**{f"ici_{axis}_parallelism": 2}) for axis in AXES},
    "experts": {
        "dense": {},
        "grouped": _MOE,
        "loop": _MOE | {"grouped_matmul": "loop"},
        "batched": _MOE | {"grouped_matmul": "batched"},
        "tokamax": _MOE | {"grouped_matmul": "tokamax"},
        "capacity": _MOE | {"sparse_matmul": False, "capacity_factor": 1.25},
        "reference": _MOE | {"sparse_matmul": False},
    },
    "experts_on_fsdp": switch(shard_exp_on_fsdp=True),
    "expert_parts": switch(**_EXPERT_PARTS),
    "mixer": {
        "global": {},
        "window": {"attention_type": "local_sliding", "sliding_window_size": 64},
        "mla": _MLA,
        "sparse": _MLA | {"use_indexer": True, "indexer_n_heads": 4, "indexer_topk": 64},
        "chunk": {
            "attention_type": "chunk",
            "chunk_attn_window_size": 64,
            "use_qk_norm": True,
            "qk_norm_type": "all_heads",
        },
        "delta_net": {"token_mixers": ["gated_delta_net"], "gdn_num_key_heads": 4, "gdn_num_value_heads": 8},
        "kda": {"token_mixers": ["kda"], "kda_num_heads": 4},
        "mamba": {"token_mixers": ["mamba2"], "mamba_num_heads": 8, "mamba_num_groups": 2},
    },
    "sinks": switch(attention_sink=True, attention_output_gate=True),
    "kernel": {"flash": {}, "blockwise": {"attention": "blockwise"}, "tokamax": {"attention": "tokamax"}},
    # On a GPU, the other rows take `auto`: the Pallas grouped matmul, the ragged exchange, and split heads.
    "ring": switch(context_parallel_strategy="ring"),
    "padded_exchange": switch(expert_exchange="padded"),
    "tied": switch(logits_via_embedding=True),
    "iota": switch(use_iota_embed=True),
    "mtp": switch(mtp_num_layers=1),
    "optimizer": {name: {"opt_type": name} for name in ("adamw", "adam_pax", "sgd", "muon")},
    "groups": switch(param_groups=[{"match": "vector", "learning_rate_scale": 2}]),
    "dpo": switch(use_dpo=True),
    "sft": switch(use_sft=True),
    "teacher": {"off": {}, "live": _TEACHER, "stored": _TEACHER | {"distill_top_k": 8}},
    "lora": switch(enable_lora=True, frozen_weight_dtype="bfloat16"),
    "quantization": {"none": {}, **{kind: {"quantization": kind} for kind in ("int8", "fp8", "fp8_full")}},
    "bfloat16_grads": switch(grad_dtype="bfloat16"),
    "remat": {"auto": {}, "full": {"remat_policy": "full"}, "offload": {"remat_policy": "minimal_offloaded"}},
    "optimizer_offload": switch(optimizer_memory_host_offload=True),
    "packing": {"off": {"dataset_type": "synthetic"}, "on": {}},
    "averaging": switch(ema_decay=0.99, rewarmup_steps=2),
    "evaluation": {"off": {}, "on": {"eval_interval": 1}, "sets": {"eval_interval": 1, "eval_sets": _SETS}},
    "decoding": switch(),  # The test compiles the programs of `decode` as well.
    "growth": switch(),  # The test compiles the growth of a narrower model into this one as well.
}
# Pairs that are refused, or that mean nothing.
EXCLUSIONS = [
    {("dpo", "on"), ("mtp", "on")},
    {("dpo", "on"), ("packing", "off")},
    {("dpo", "on"), ("sft", "on")},
    {("sft", "on"), ("packing", "off")},
    *({("dpo", "on"), ("teacher", kind)} for kind in ("live", "stored")),
    {("experts_on_fsdp", "on"), ("expert", "on")},
    {("experts_on_fsdp", "on"), ("experts", "dense")},
    {("expert_parts", "on"), ("experts", "dense")},
    *({("sinks", "on"), ("mixer", name)} for name in ("delta_net", "kda", "mamba")),
    {("ring", "on"), ("mixer", "sparse")},
    # Without a GPU, Mosaic compiles for Hopper alone.
    {("target", "b200-8"), ("kernel", "tokamax")},
    {("target", "b200-8"), ("experts", "tokamax")},
]
_ELSEWHERE = {
    "tpu": {("experts", "tokamax"), ("kernel", "tokamax"), ("ring", "on"), ("padded_exchange", "on")},
    "gpu": {("experts", "batched")},
}
# These get cases after the others, so that the cases that CI compiles stay the same.
_LATER = {("expert_parts", "on"), ("mixer", "chunk"), ("mixer", "delta_net"), ("sinks", "on")}
_LATER |= {("sft", "on"), ("lora", "on"), ("groups", "on"), ("ring", "on"), ("padded_exchange", "on")}
_LATER |= {("mixer", "kda"), ("mixer", "mamba"), ("mixer", "sparse")}
_LAST = {("teacher", "live"), ("teacher", "stored"), ("growth", "on")}
_TRIES = 12


def values(compiler, without=frozenset()):
    """Each feature's values on this compiler, if it has several. On a GPU, `grouped` is the likely winner."""
    named = {"target": TARGETS[compiler]} | FEATURES
    left_out = _ELSEWHERE[compiler] | without
    kept = {name: [one for one in own if (name, one) not in left_out] for name, own in named.items()}
    return {name: own for name, own in kept.items() if len(own) > 1}


def is_allowed(choices):
    axes = sum((axis, "on") in choices for axis in AXES)
    return axes <= MOST_AXES and not any(pair <= choices for pair in EXCLUSIONS)


def pairs_in(choices):
    return {frozenset(pair) for pair in itertools.combinations(choices, 2) if pair[0][0] != pair[1][0]}


def all_pairs(compiler, without=frozenset()):
    choices = [(name, one) for name, own in values(compiler, without).items() for one in own]
    return {pair for pair in pairs_in(choices) if is_allowed(pair)}


def cases(compiler, seed=1):
    """Greedy: each case is the best of a few tries at covering what the earlier ones have not."""
    rng = random.Random(seed)
    plain = {name: own[0] for name, own in values(compiler).items()}
    covered = set()
    found = []
    for without in (_LATER | _LAST, _LAST, frozenset()):
        features = values(compiler, without)
        missing = all_pairs(compiler, without) - covered
        while missing:
            ordered = sorted(sorted(pair) for pair in missing)
            tries = [_completed(set(rng.choice(ordered)), features, missing, rng) for _ in range(_TRIES)]
            best = max(filter(None, tries), key=lambda choices: len(pairs_in(choices) & missing))
            found.append(plain | dict(best))
            covered |= pairs_in(found[-1].items())
            missing -= covered
    return found


def _completed(choices, own_values, missing, rng):
    """Gives each other feature the value that covers most, and in a tie the plain one, which compiles fastest.

    Returns None if a feature is left without any value.
    """
    features = list(own_values.items())
    rng.shuffle(features)
    for name, own in features:
        if name in dict(choices):
            continue
        options = [(name, one) for one in own if is_allowed(choices | {(name, one)})]
        if not options:
            return None
        choices.add(max(options, key=lambda new: sum(frozenset((new, old)) in missing for old in choices)))
    return choices


def keys_of(case):
    keys = SHAPE | {"compile_topology": case["target"]}
    for name, own in FEATURES.items():
        keys |= own[case[name]] if name in case else {}
    if case["pipeline"] == "on" and case["slices"] == "two":  # That is what stages are for.
        keys["dcn_pipeline_parallelism"] = keys.pop("ici_pipeline_parallelism")
    return keys


def name_of(case):
    """The target, and the features that are not plain."""
    unusual = {name: value for name, value in case.items() if name in FEATURES and value != next(iter(FEATURES[name]))}
    return "-".join(
        [case["target"], *(name if value == "on" else f"{name}:{value}" for name, value in unusual.items())]
    )


if __name__ == "__main__":
    for compiler in TARGETS:
        for number, case in enumerate(cases(compiler)):
            print(compiler, number, name_of(case))
