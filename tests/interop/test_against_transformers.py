"""`transformers` is the reference: its logits for the same weights, whichever side made them."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import cli, pyconfig, pytrees
from MaxText.data.batch import Batch
from MaxText.interop import hf_config, hf_files, hf_weights
from MaxText.model.build import build_model
from MaxText.model.execution import Context
from MaxText.run.config import config_for_training
from MaxText.store.implied_keys import config_for_trained, with_vocabulary
from MaxText.store.weights import initial_params
from MaxText.training.job import build_job
from tests import kit
from tests.interop import saved_by_transformers

pytestmark = pytest.mark.peer

SIZES = {
    "vocab_size": 101,
    "hidden_size": 36,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
LATENT = SIZES | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "moe_intermediate_size": 20,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 300.0, "original_max_position_embeddings": 512}
MODELS = {
    "llama": GROUPED | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 48}},
    "llama biased": GROUPED
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    "mistral": GROUPED | {"sliding_window": 9},
    "mixtral": GROUPED | {"num_local_experts": 5},
    "gemma": GROUPED | {"num_key_value_heads": 1},
    "gemma2": GROUPED
    | {"num_hidden_layers": 4, "sliding_window": 9, "query_pre_attn_scalar": 7}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gpt2": {"vocab_size": 101, "n_embd": 36, "n_layer": 2, "n_head": 3, "n_positions": 80, "n_inner": 52},
    "gpt_neox": SIZES | {"num_attention_heads": 3, "rotary_pct": 0.5},
    "qwen3": GROUPED | {"rope_parameters": YARN, "max_position_embeddings": 2048},
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v2 yarn": LATENT
    | {"q_lora_rank": 22, "rope_parameters": YARN, "n_shared_experts": 0, "attention_bias": True},
    "deepseek_v3": LATENT
    | {
        "q_lora_rank": 22,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
        "max_position_embeddings": 2048,
    },
}
TOKENS = np.random.default_rng(0).integers(101, size=(2, 70))


def random_model(name, folder):
    """Norms and biases are random too, so that none can be misplaced unseen."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.split()[0], **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for tensor in model.state_dict().values():
        tensor += 0.15 * torch.randn_like(tensor)
    model.save_pretrained(folder, max_shard_size="60KB")
    return model


def their_model(source, **options):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not (report["missing_keys"] or report["unexpected_keys"] or report["mismatched_keys"])
    return model.eval()


def their_logits(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def our_model(source, devices=1, **keys):
    keys |= {"load_parameters_path": str(source), "dtype": "float32", "scan_layers": True}
    config = config_for_trained(pyconfig.Request(overrides=keys))
    model = build_model(config, jax.devices()[:devices])
    return model, initial_params(config, model)


def positions(tokens):
    return np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)


def our_logits(model, params, tokens=TOKENS):
    return jax.jit(model.logits)(params, tokens, Context(positions(tokens)))


def cached_logits(model, params, tokens=TOKENS, prompt=50):
    return np.concatenate([kit.cached_logits(model, params, row[None], prompt) for row in tokens])


def export(source, target, **keys):
    with kit.on_devices(1):
        keys |= {"load_parameters_path": source, "export_path": target, "jax_cache_dir": kit.JAX_CACHE}
        assert cli.main(["export", *kit.arguments(keys)]) == 0
    return target


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    """A function that returns a random model of `MODELS`, its folder, and that of its export."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("round-trip")
        theirs = random_model(name, folder / "theirs")
        return theirs, folder / "theirs", export(folder / "theirs", folder / "ours")

    return make


@pytest.mark.parametrize("name", MODELS)
def test_import_cached_decoding_and_export(name, round_trip):
    theirs, source, target = round_trip(name)
    expected = their_logits(theirs)
    model, params = our_model(source)
    kit.assert_close(our_logits(model, params), expected, 1e-4)
    kit.assert_close(cached_logits(model, params), expected, 1e-4)
    exported = their_model(target)
    assert type(exported) is type(theirs)
    kit.assert_close(their_logits(exported), expected, 1e-4)
    fields = exported.config.to_dict()
    changed = {field for field, value in theirs.config.to_dict().items() if fields.get(field) != value}
    assert changed <= {"_name_or_path", "num_nextn_predict_layers"}


def test_every_architecture_is_exported_for_transformers_4_57_too(round_trip, in_4_57):
    expected = {name: their_logits(round_trip(name)[0]) for name in MODELS}
    results = in_4_57([("logits", round_trip(name)[2], TOKENS.tolist()) for name in MODELS])
    kit.assert_close(dict(zip(MODELS, map(np.array, results), strict=True)), expected, 1e-4)


def test_fp8_blocks_are_read_as_transformers_reads_them(tmp_path):
    import safetensors.torch
    import torch

    random_model("deepseek_v3", tmp_path).save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        tensors[name + "_scale_inv"] = 0.5 + torch.rand(rows // 2, columns // 2)
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [2, 2]}
    saved_by_transformers.edit(tmp_path / "config.json", quantization_config=settings)
    kit.assert_close(our_logits(*our_model(tmp_path)), their_logits(their_model(tmp_path, dtype=torch.float32)), 1e-4)


def test_import_onto_a_mesh_with_other_conventions(tmp_path):
    expected = their_logits(random_model("mixtral", tmp_path))
    keys = {"param_scan_axis": 0, "make_vocab_size_divisible_by": 64, "zero_centered_gamma": True}
    model, params = our_model(tmp_path, 8, ici_tensor_parallelism=2, fold_query_scale=False, **keys)
    kit.assert_close(our_logits(model, params), expected, 1e-4)


MLA = {"attention_type": "mla", "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10}


@pytest.mark.parametrize(
    ("keys", "architecture"),
    [
        ({"logits_via_embedding": True, "fused_mlp": True, "rope_min_timescale": 2, "mtp_num_layers": 1}, "Llama"),
        ({"base_emb_dim": 30, "rope_type": "llama3.1", "make_vocab_size_divisible_by": 128}, "Mistral"),
        ({"decoder_block": "gemma", "logits_via_embedding": True, "normalize_embedding_logits": False}, "Gemma"),
        ({"use_qk_norm": True, "rope_type": "yarn", "mscale": 0.5, "zero_centered_gamma": True}, "Qwen3"),
        (
            {"decoder_block": "gpt3", "fused_qkv": True, "base_num_kv_heads": 4, "mlp_activations": ["gelu"]}
            | {"trainable_position_size": 70, "logits_via_embedding": True},
            "GPT2",
        ),
        (MLA | {"num_experts": 4, "num_experts_per_tok": 2, "routed_score_func": "sigmoid"}, "DeepseekV3"),
        (MLA | {"rope_type": "yarn", "mscale": 0}, "DeepseekV2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_export_of_our_own_models(keys, architecture, tmp_path):
    config = kit.config(**keys)
    model = build_model(config, jax.devices()[:1])
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: jnp.asarray(rng.normal(0.05, 0.2, leaf.shape)), model.abstract_params())
    fields = hf_config.write(config.flat(), model.spec)
    hf_files.write_tensors(tmp_path, hf_weights.tensors(params, model, hf_config.read(fields)))
    (tmp_path / "config.json").write_text(json.dumps(fields))
    theirs = their_model(tmp_path)
    assert type(theirs).__name__.startswith(architecture)
    kit.assert_close(their_logits(theirs), our_logits(model, params), 1e-4)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_twenty_adamw_steps_follow_pytorch(name, tmp_path):
    import torch

    theirs = random_model(name, tmp_path).train()
    rate = 2e-3
    decay = 0.1
    epsilon = 1e-8
    # Our query weights are theirs over sqrt(head_dim) = 4, so the same Adam step is 4 times as large in their units.
    queries = [weight for path, weight in theirs.named_parameters() if "q_proj" in path]
    others = [weight for path, weight in theirs.named_parameters() if "q_proj" not in path]
    groups = [{"params": others}, {"params": queries, "lr": 4 * rate, "weight_decay": decay / 4, "eps": epsilon / 4}]
    optimizer = torch.optim.AdamW(groups, rate, (0.9, 0.95), epsilon, decay)
    keys = {"learning_rate": rate, "warmup_steps_fraction": 0, "cosine_learning_rate_final_fraction": 1, "steps": 20}
    keys |= {
        "load_parameters_path": str(tmp_path),
        "dtype": "float32",
        "max_target_length": 32,
        "hf_weight_units": False,
    }
    keys |= {"per_device_batch_size": 4, "gradient_clipping_threshold": 0.5, "load_balance_loss_weight": 0}
    config = config_for_training(pyconfig.Request(overrides=keys | {"dataset_type": "synthetic"}))
    job = build_job(config, jax.devices()[:1])
    state = job.train_step.initial_state(initial_params(config, job.model))
    step = job.train_step.jitted()
    losses = []
    for rows in np.random.default_rng(0).zipf(1.5, (20, 4, 33)).astype(np.int32) % 101:
        inputs = rows[:, :-1]
        ones = np.ones((4, 32), np.int32)
        state, metrics = step(state, Batch(inputs, rows[:, 1:], positions(inputs), ones, ones.astype(np.float32)))
        logits = theirs(torch.tensor(inputs)).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(rows[:, 1:]).flatten().long())
        optimizer.zero_grad()
        loss.backward()
        grads = [weight.grad for weight in others] + [4 * weight.grad for weight in queries]
        torch.nn.utils.clip_grads_with_norm_(theirs.parameters(), 0.5, torch.nn.utils.get_total_norm(grads))
        optimizer.step()
        losses.append((float(metrics["learning/loss"]), loss.item()))
    ours, expected = np.transpose(losses)
    assert expected[-1] < expected[0] - 0.5
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)
    kit.assert_close(our_logits(job.model, state.params["params"]), their_logits(theirs.eval()), 1e-3)


@pytest.mark.parametrize("name", sorted(path.stem for path in (kit.ROOT / "configs" / "models").glob("*.yml")))
def test_a_preset_has_as_many_parameters_as_in_transformers(name, tmp_path):
    import torch
    import transformers

    keys = {"model_name": name, "make_vocab_size_divisible_by": 1, "tokenizer_type": "bytes"}
    config = with_vocabulary(pyconfig.load(pyconfig.Request(overrides=keys)))
    model = build_model(config, jax.devices()[:1])
    (tmp_path / "config.json").write_text(json.dumps(hf_config.for_file(hf_config.write(config.flat(), model.spec))))
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    # They keep the routing bias and a layer's fixed output scale as buffers.
    weights = pytrees.flat(model.abstract_params())
    buffers = sum(leaf.size for path, leaf in weights.items() if path.endswith(("gate/bias", "/factor")))
    assert model.parameter_count - buffers == theirs.num_parameters()


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("openai-community/gpt2", "EleutherAI/pythia-160m")
        ),
    ],
)
def test_published_models(name, tmp_path):
    import torch
    import transformers

    text = "The weaver passed the shuttle through the warp, and beat the weft into place with the reed. " * 4
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = np.array([tokenizer.encode(text)[:72]])
    theirs = their_model(name, dtype=torch.float32)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    completion = tokenizer.decode(
        theirs.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt.input_ids.shape[1] :]
    )
    expected = their_logits(theirs.double(), tokens)

    ours = kit.load(name, dtype="float32", scan_layers=True)
    logits = ours.logits(tokens)
    exported = export(f"hf://{name}", tmp_path / "out")
    again = their_logits(their_model(exported), tokens)
    kit.assert_close([logits, again], [expected, expected], 1e-4)
    assert ours.generate(["The capital of France is"], max_new_tokens=8) == [completion]
    assert transformers.AutoTokenizer.from_pretrained(exported).encode(text) == tokenizer.encode(text)
