"""Saves tiny models and tokenizers in the ways that `transformers` allows, and says what it reads in a folder.

This runs under version 5 in the tests' process, and as a script under 4.57. It imports nothing of maxloom.
"""

import io
import json
import random
import sys
from pathlib import Path

CORPUS = ["The weaver passed the shuttle through the warp.", "def weave(reed):\n    return 1234  # naïve", "a <b> s>"]
TEXTS = [
    "The weaver passed the reed",
    "<|im_start|>The warp<|im_end|>\n<|im_start|> naïve 織",
    "a<s>b </s> <|endoftext|><eos> <pad>",
    " the  loom <tool> reeds shuttle<x1>, 12  345 [PAD] ",
    "Weft and weft, wefts <sep>",
]
PROMPTS = ["The weaver passed", "def weave"]
TOKENS = [[5, 17, 250, 3, 99, 41, 8, 120]]
NEW_TOKENS = 6
VOCAB_SIZE = 384
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"

# For each kind of tokenizer: its class, and the types of model that it is saved with.
KINDS = {
    "llama": ("LlamaTokenizer", ["llama", "mistral"]),
    "gemma": ("GemmaTokenizer", ["gemma"]),
    "gpt2": ("GPT2Tokenizer", ["gpt2", "llama"]),
    "qwen": ("Qwen2Tokenizer", ["qwen3"]),
    "generic": ("PreTrainedTokenizerFast", ["llama", "gpt_neox"]),
}


def edit(path, *removed, **changed):
    content = json.loads(path.read_text()) | changed
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in removed}))


def save(seed, folder, with_weights):
    """Writes the folder of this seed."""
    import transformers

    rng = random.Random(seed)
    folder = Path(folder)
    kind = list(KINDS)[seed % len(KINDS)]
    model_type = rng.choice(KINDS[kind][1])
    tokenizer = _tokenizer(rng, kind, folder.with_name(folder.name + "-vocabulary"))
    tokenizer.save_pretrained(folder)
    _rearrange_tokenizer(rng, folder)

    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": rng.choice([96, 8192]) if model_type != "gpt2" else 96}
    if model_type != "gpt2":
        sizes["intermediate_size"] = 32
    if model_type not in ("gpt2", "gpt_neox"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8, "rope_theta": rng.choice([50.0, 10000.0])}
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=rng.random() < 0.6, **sizes, **ids)
    config.save_pretrained(folder)
    if with_weights:
        _save_weights(rng, seed, config, tokenizer, folder)


def _tokenizer(rng, kind, folder):
    """Returns a tokenizer that `transformers` made of bare files, with added tokens of every sort."""
    import transformers

    folder.mkdir(parents=True)
    settings = {"tokenizer_class": KINDS[kind][0]}
    if kind in ("llama", "gemma"):
        (folder / "tokenizer.model").write_bytes(_sentencepiece(kind))
        settings |= {"add_bos_token": rng.random() < 0.6, "legacy": rng.random() < 0.5}
    else:
        settings |= _byte_level(rng, kind, folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, use_fast=kind == "generic" or rng.random() < 0.3)

    if rng.random() < 0.7:
        flags = {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized")}
        tokenizer.add_tokens(["<tool>", transformers.AddedToken("weft", **flags)])
    if rng.random() < 0.7:
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"], "eos_token": "<|im_end|>"})
    if rng.random() < 0.5:
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.chat_template = rng.choice([None, TEMPLATE, {"default": TEMPLATE, "tools": "[tools]" + TEMPLATE}])
    return tokenizer


def _sentencepiece(kind):
    import sentencepiece

    options = {"user_defined_symbols": ["<x1>"]}
    if kind == "gemma":
        options |= {"add_dummy_prefix": False, "bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def _byte_level(rng, kind, folder):
    """Writes a byte-level BPE's files, and returns its settings."""
    import tokenizers

    bpe = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "</s>"] if kind == "generic" else ["<|endoftext|>"] * (rng.random() < 0.8)
    bpe.train_from_iterator(CORPUS * 5, vocab_size=300, special_tokens=specials, show_progress=False)
    if kind != "generic":
        bpe.save_model(str(folder))
        return {"add_prefix_space": kind == "gpt2" and rng.random() < 0.3}
    has_bos = rng.random() < 0.7
    if has_bos and rng.random() < 0.7:
        bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    bpe.save(str(folder / "tokenizer.json"))
    return {"bos_token": "<s>" if has_bos else None, "eos_token": "</s>", "split_special_tokens": rng.random() < 0.2}


def _rearrange_tokenizer(rng, folder):
    """Leaves the added tokens in fewer of the files, as older versions and people do."""
    config = folder / "tokenizer_config.json"
    spec = folder / "tokenizer.json"
    is_listed = "added_tokens_decoder" in json.loads(config.read_text())
    has_older_files = (folder / "tokenizer.model").exists() or (folder / "vocab.json").exists()
    choice = rng.random()
    if choice < 0.3 and is_listed:
        edit(config, "added_tokens_decoder")
    elif choice < 0.6 and is_listed:
        for name in ("added_tokens.json", "special_tokens_map.json"):
            (folder / name).unlink(missing_ok=True)
        if spec.exists():
            edit(spec, added_tokens=json.loads(spec.read_text())["added_tokens"][:1])
    elif choice < 0.3:
        edit(config, sep_token="<sep>")  # A token that no other file knows.
    if has_older_files and rng.random() < 0.5:
        spec.unlink(missing_ok=True)


def _save_weights(rng, seed, config, tokenizer, folder):
    import safetensors.torch
    import torch
    import transformers

    # Greedy text can be compared only in tokens that are whole text, so the others get a logit of 0.
    texts = [tokenizer.decode([i], skip_special_tokens=True) if i < len(tokenizer) else "" for i in range(VOCAB_SIZE)]
    specials = tokenizer.added_tokens_decoder
    muted = [i for i, text in enumerate(texts) if not text.strip() or "\ufffd" in text or i in specials]

    def random_model():
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.4 * torch.randn_like(weight)
            model.get_output_embeddings().weight[muted] = 0
        return model.to(rng.choice([torch.float32, torch.bfloat16, torch.float16]))

    torch.manual_seed(seed)
    layout = ["stale index", "shards", "own head", "head alone"][seed % 4]
    if layout == "stale index":
        random_model().save_pretrained(folder, max_shard_size="10KB")
    model = random_model()
    single = folder.with_name(folder.name + "-single")
    model.save_pretrained(
        folder if layout == "shards" else single, max_shard_size="10KB" if layout == "shards" else "1GB"
    )
    if layout != "shards":
        tensors = safetensors.torch.load_file(single / "model.safetensors")
        names = {id(weight): name for name, weight in model.named_parameters()}
        embedding = names[id(model.get_input_embeddings().weight)]
        head = "embed_out.weight" if config.model_type == "gpt_neox" else "lm_head.weight"
        if config.tie_word_embeddings and layout == "own head":
            tensors[head] = torch.randn_like(tensors[embedding])
            tensors[head][muted] = 0
        elif config.tie_word_embeddings and layout == "head alone":
            tensors[head] = tensors.pop(embedding)
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    generation = folder / "generation_config.json"
    generation.write_text(json.dumps({"temperature": 0.6, "do_sample": True, "pad_token_id": 7}))


def add_stop_token(folder, in_config):
    """Makes the model's own third token one that stops it, in one of the two files that can say so."""
    stop_ids = [json.loads((folder / "config.json").read_text())["eos_token_id"], observe(folder)["greedy"][0][2]]
    if in_config:
        (folder / "generation_config.json").unlink()
    edit(folder / ("config.json" if in_config else "generation_config.json"), eos_token_id=stop_ids)


def observe(folder):
    """Returns what `transformers` makes of a folder, as JSON values."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    roles = ("bos", "eos", "pad", "unk", "sep")
    seen = {
        "ids": [tokenizer.encode(text) for text in TEXTS],
        "size": len(tokenizer),
        "roles": {role: getattr(tokenizer, f"{role}_token_id") for role in roles},
        "chat_template": tokenizer.chat_template,
        "padding_side": tokenizer.padding_side,
    }
    if any(Path(folder).glob("*.safetensors")):
        seen |= _observe_model(folder, tokenizer)
    return seen


def _observe_model(folder, tokenizer):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    greedy = []
    texts = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
        greedy.append(ids[inputs.input_ids.shape[1] :])
        texts.append(tokenizer.decode(ids, skip_special_tokens=True))
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS)).logits.tolist()
    generation = model.generation_config
    return {
        "logits": logits,
        "greedy": greedy,
        "texts": texts,
        "context": model.config.max_position_embeddings,
        "pad_token_id": model.config.pad_token_id,
        "generation": [generation.eos_token_id, generation.pad_token_id, bool(generation.do_sample)],
    }


def tokenize(folder, texts):
    """Returns the ids of the texts, the first three of them decoded again, and what a call gives to a model."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer.encode(text) for text in texts]
    decoded = [tokenizer.decode(row, skip_special_tokens=True) for row in ids[:3]]
    return {"ids": ids, "texts": decoded, "eos": tokenizer.eos_token_id, "inputs": sorted(tokenizer("a"))}


def logits(folder, tokens, **options):
    """Returns a model's logits. It must use every tensor in the files, and lack none."""
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not (report["missing_keys"] or report["unexpected_keys"]), report
    with torch.no_grad():
        return model.eval()(torch.tensor(tokens)).logits.tolist()


def main():
    """Carries out the calls on standard input, and writes their results to the file that the argument names."""
    import transformers

    results = [globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]
    Path(sys.argv[1]).write_text(json.dumps({"version": transformers.__version__, "results": results}))


if __name__ == "__main__":
    main()
