"""The ways in which a Hugging Face folder stores its weights, and says where a completion ends."""

import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.errors import Refusal
from MaxText.interop import hf_files
from tests import kit
from tests.interop import folders
from tests.interop.folders import EMBEDDING, HEAD, TOKENS

INDEX = "model.safetensors.index.json"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def greedy(plain):
    """The first words that the plain model adds to `w6 w7`, and their ids."""
    words = folders.load(plain).generate("w6 w7", max_new_tokens=4)[0].split()
    assert len(set(words)) == 4
    return words, [int(word[1:]) for word in words]


def stored(folder):
    tensors = hf_files.find(str(folder)).tensors()
    return {name: tensors.read(name) for name in tensors.names}


def in_shards(tensors):
    names = {name: f"model-{int(name == HEAD)}.safetensors" for name in tensors}
    files = {file: {name: tensors[name] for name in names if names[name] == file} for file in names.values()}
    return files | {INDEX: {"weight_map": names}, "model.safetensors": None}


def test_the_files_that_transformers_would_read_are_read(tmp_path):
    old = folders.tensors(seed=1)
    new = folders.tensors()
    cases = {
        "stale index": (in_shards(old) | {"model.safetensors": new}, {}),
        "index without its shards": ({INDEX: in_shards(old)[INDEX]}, {}),
        "stale shard": (in_shards(new) | {"model-9.safetensors": old}, {}),
        "named": ({"model.safetensors": old, "new.safetensors": new}, {"transformers_weights": "new.safetensors"}),
    }
    for name, (files, fields) in cases.items():
        kit.assert_close(stored(folders.write(tmp_path / name, files, **fields)), new, 0)
    with pytest.raises(Refusal, match=f"no {INDEX} with a weight_map"):
        stored(folders.write(tmp_path / "empty", {INDEX: {}, "model.safetensors": None}))


@pytest.mark.parametrize("layout", ["own head", "own head in shards", "copy", "embedding alone", "head alone"])
def test_a_tied_head_is_what_the_files_hold(layout, tmp_path):
    untied = folders.tensors()
    if not layout.startswith("own"):
        untied[HEAD] = untied[EMBEDDING]
    absent = {"embedding alone": HEAD, "head alone": EMBEDDING}.get(layout)
    tensors = {name: tensor for name, tensor in untied.items() if name != absent}
    files = in_shards(tensors) if "shards" in layout else {"model.safetensors": tensors}
    source = folders.write(tmp_path / "tied", files, tie_word_embeddings=True)
    expected = folders.load(folders.write(tmp_path / "untied", {"model.safetensors": untied})).logits(TOKENS)
    kit.assert_close(folders.load(source).logits(TOKENS), expected)
    assert hf_files.find(str(source)).config["tie_word_embeddings"] != layout.startswith("own")


@pytest.mark.parametrize(
    ("block", "scale_type"), [((12, 6), np.float32), ((8, 8), jnp.float8_e8m0fnu), (None, jnp.bfloat16)]
)
def test_fp8_blocks_are_multiplied_by_their_scales(block, scale_type, tmp_path):
    rng = np.random.default_rng(0)
    plain = folders.tensors()
    quantized = dict(plain)
    for name in [name for name in plain if "_proj" in name]:
        rows, columns = plain[name].shape
        height, width = block or (rows, columns)
        scales = (2.0 ** rng.uniform(-3, 0, (-(-rows // height), -(-columns // width)))).astype(scale_type)
        quantized[name] = plain[name].astype(jnp.float8_e4m3fn)
        quantized[name + "_scale_inv"] = scales if block else scales.reshape(())
        for row, column in np.ndindex(rows, columns):
            plain[name][row, column] = float(quantized[name][row, column]) * float(
                scales[row // height, column // width]
            )
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    source = folders.write(tmp_path / "fp8", {"model.safetensors": quantized}, quantization_config=settings)
    target = folders.export(source, tmp_path / "out")
    kit.assert_close(folders.read(target / "model.safetensors"), plain, 1e-6)
    assert "quantization_config" not in folders.read(target / "config.json")


@pytest.mark.parametrize(("scales", "fault"), [(None, "without a weight_scale_inv"), ((3, 3), "scales do not fit")])
def test_fp8_without_fitting_scales_is_refused(scales, fault, tmp_path):
    tensors = folders.tensors()
    tensors[UP] = tensors[UP].astype(jnp.float8_e4m3fn)
    if scales:
        tensors[UP + "_scale_inv"] = np.ones(scales, np.float32)
    with pytest.raises(Refusal, match=f"{UP}: .*{fault}"):
        folders.load(folders.write(tmp_path, {"model.safetensors": tensors}))


def test_a_vocabulary_grows_by_the_mean_of_its_tokens(plain, tmp_path, capsys):
    target = folders.export(plain, tmp_path / "out", vocab_size=387, make_vocab_size_divisible_by=128, devices=2)
    assert "the vocabulary grows from 384 to 387" in capsys.readouterr().out
    expected = folders.tensors()
    for name in (EMBEDDING, HEAD):
        expected[name] = np.concatenate([expected[name], [expected[name].mean(0)] * 3])
    kit.assert_close(folders.read(target / "model.safetensors"), expected, 1e-6)
    assert folders.read(target / "config.json")["vocab_size"] == 387
    with pytest.raises(Refusal, match=r"\(384, 16\) stored, \(380, 16\) expected"):
        folders.load(plain, vocab_size=380)


def test_a_tokenizer_that_is_larger_than_its_model_serves_the_prompts_that_fit(tmp_path, greedy):
    model = folders.load(folders.write(tmp_path, {"tokenizer_config.json": {"pad_token": "[PAD]"}}))
    assert model.generate("w6 w7", max_new_tokens=4)[0].split() == greedy[0]
    with pytest.raises(Refusal, match="token 384, which the tokenizer knows but a model of vocab_size=384"):
        model.generate("w5 [PAD]")


@pytest.mark.parametrize(
    ("in_config", "in_generation", "as_eos", "length"),
    [([1], None, None, 2), ([0], [3, 2], None, 3), ([0], [], None, 4), ([0], [2], 2, 2), ([3], None, 0, 3)],
    ids=["config alone", "generation config first", "nothing listed", "special", "unlisted EOS"],
)
def test_a_completion_ends_at_the_listed_ids(in_config, in_generation, as_eos, length, greedy, tmp_path):
    """The numbers are places in the greedy text. A token that is the tokenizer's EOS is left out of the text."""
    words, ids = greedy
    files = {}
    if in_generation is not None:
        files["generation_config.json"] = {"eos_token_id": [ids[place] for place in in_generation] or None}
    if as_eos is not None:
        files["tokenizer_config.json"] = {"eos_token": words[as_eos]}
    source = folders.write(tmp_path, files, eos_token_id=[ids[place] for place in in_config])
    shown = [word for place, word in enumerate(words) if place != as_eos]
    assert folders.load(source).generate("w6 w7", max_new_tokens=4)[0].split() == shown[:length]


def test_generation_settings_that_are_not_applied_are_named(tmp_path, capsys):
    settings = {"repetition_penalty": 1.1, "num_beams": 1, "stop_strings": ["w7"]}
    folders.load(folders.write(tmp_path, {"generation_config.json": settings})).generate("w5", max_new_tokens=1)
    assert "has repetition_penalty, stop_strings, which is not applied" in capsys.readouterr().out
