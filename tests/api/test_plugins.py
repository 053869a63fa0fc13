"""The key `plugins`, through the commands."""

import json

import jax
import numpy as np
import pytest

from MaxText import api, cli
from MaxText.model import cost
from MaxText.model.build import build_model
from MaxText.model.execution import Context
from MaxText.plugins import Extensions, loaded
from MaxText.pyconfig import Request, load, plugin_keys
from MaxText.training.objective import steer_biases
from tests import kit

EXAMPLES = kit.ROOT / "examples"
CONVOLUTION = str(EXAMPLES / "short_convolution.py")
HYBRID = {"plugins": [CONVOLUTION], "token_mixers": ["short_conv", "attention"], "base_num_decoder_layers": 3}


def write(folder, name, *lines):
    (folder / name).write_text("def register(plugin):\n" + "".join(f"    {line}\n" for line in lines))
    return str(folder / name)


@pytest.fixture(scope="module")
def hybrid():
    with loaded(Request(overrides=kit.TINY | HYBRID | {"conv_window": 3})) as request:
        return build_model(load(request), jax.devices()[:1])


def test_a_pattern_of_mixers_has_a_remainder_and_counts_its_flops(hybrid):
    assert [mixer.name for mixer in hybrid.spec.mixers] == ["short_conv", "attention", "short_conv"]
    assert hybrid.abstract_params()["decoder"]["layers_remainder"]["mixer_0"]["filters"].shape == (3, 1, 32)
    matrices = 2 * 3 * 32 * 32 + 2 * 32 * (4 + 2) * 8 + 3 * 3 * 32 * 48 + 32 * 264
    assert cost.weight_flops(hybrid.spec) == 6 * matrices
    assert cost.attention_flops(hybrid.spec, 16) == 2 * 6 * 3 * 32 + 6 * 8 * 4 * 16


def test_a_mixer_decodes_from_its_cached_inputs_as_in_the_whole_pass(hybrid):
    params = hybrid.init(0)
    ids = np.random.default_rng(0).integers(264, size=(1, 8))
    whole = jax.jit(hybrid.logits)(params, ids, Context(np.arange(8)[None]))
    kit.assert_close(kit.cached_logits(hybrid, params, ids, prompt=1), whole)


class RunningMean(api.Mixer):
    """It reads all earlier tokens, and their positions."""

    def weights(self):
        return {}

    def __call__(self, weights, x, positions, segment_ids):
        return x.cumsum(axis=1) / (positions[..., None] + 1)


@pytest.mark.slow
def test_a_mixer_without_a_window_or_weights_decodes_too():
    extensions = Extensions(mixers={"mean": lambda keys, embed: RunningMean()})
    config = load(Request(overrides=kit.TINY | {"token_mixers": ["mean"]}, extensions=extensions))
    model = build_model(config, jax.devices()[:1])
    params = model.init(0)
    ids = np.random.default_rng(0).integers(264, size=(1, 8))
    whole = jax.jit(model.logits)(params, ids, Context(np.arange(8)[None]))
    kit.assert_close(kit.cached_logits(model, params, ids, prompt=3, order=(1, 2, 0, 3)), whole)


def test_each_layer_of_a_pattern_with_a_remainder_steers_its_own_routing_bias():
    experts = {"num_experts": 4, "routed_bias": True, "base_num_decoder_layers": 6, "first_num_dense_layers": 1}
    with loaded(Request(overrides=kit.TINY | HYBRID | experts)) as request:
        model = build_model(load(request), jax.devices()[:1])
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), model.abstract_params())
    busiest = [0, 1, 2, 3, 1]  # In each layer with experts.
    decoder = steer_biases(model, zeros, zeros, np.eye(4)[busiest], rate=1.0)["decoder"]
    lowered = {
        (group, part): np.argmin(weights["gate"]["bias"], axis=0).tolist()
        for group in ("moe_layers", "moe_layers_remainder")
        for part, weights in decoder[group].items()
        if part.startswith("MoeBlock")
    }
    assert lowered == {
        ("moe_layers", "MoeBlock_0_1"): [0, 2],
        ("moe_layers", "MoeBlock_0_0"): [1, 3],
        ("moe_layers_remainder", "MoeBlock_0_1"): [1],
    }


def test_a_format_a_key_and_a_callback_come_from_a_file_that_a_resume_needs(run, unbroken, capsys):
    texts = [json.loads(line)["text"] for line in run.corpus.read_text().splitlines()]
    (run.folder / "corpus.bars").write_text("|".join(texts))
    plugin = write(
        run.folder,
        "bars.py",
        "plugin.add_format('bars', lambda path: open(path).read().split('|'), suffixes=['.bars'])",
        "plugin.add_key('last_step', 99, 'Where to stop.')",
        "plugin.add_callback(lambda keys: lambda event: event.step == keys['last_step'] and event.stop())",
    )
    keys = {"grain_train_files": str(run.folder / "corpus.bars")}
    assert run.train(plugins=[plugin], last_step=2, **keys).saved() == [0, 2]
    assert "last_step" not in plugin_keys.REGISTERED
    run.train(2, **keys)
    assert f"the plug-in bars, which is not loaded.\nAdd 'plugins=[{plugin}]'" in capsys.readouterr().err
    moved = (run.folder / "bars.py").rename(run.path / "bars.py")
    assert run.train(plugins=[str(moved)], last_step=2, **keys).saved() == [0, 2, 4, 5]


def test_the_data_commands_see_a_plug_ins_dataset(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    keys = kit.TINY | {"plugins": ["grain_dataset"], "sums_below": 2, "tokenizer_type": "bytes", "num_epoch": 1}
    keys |= {"base_output_directory": tmp_path, "batches_file": tmp_path / "rows.jsonl"}
    assert cli.main(["inspect_data", *kit.arguments(keys)]) == 0
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    targets = [
        token for row in rows for token, weight in zip(row["targets"], row["loss_weights"], strict=True) if weight
    ]
    assert sorted(token for token in targets if token < 256) == sorted(b"0+0=00+1=11+0=11+1=2")


@pytest.mark.parametrize(
    ("lines", "keys", "message"),
    [
        ([], {"plugins": ["absent.py"]}, "no such file"),
        ([], {"plugins": ["absent_module"]}, "No module named 'absent_module'"),
        ([], {"plugins": ["json"]}, "has no function register(plugin)"),
        (["1 / 0"], {}, "ZeroDivisionError: division by zero ("),
        (["plugin.set_dataset(list)"] * 2, {}, "The dataset is set by both the plug-in mine and"),
        (
            ["pass"],
            {"token_mixers": ["mamba"]},
            "token_mixers names mamba, but the mixers are: attention, gated_conv, gated_delta_net, kda, mamba2, none.",
        ),
        (["plugin.add_mixer('m', lambda *_: 1)"], {"token_mixers": ["m"]}, "subclass of api.Mixer"),
    ],
)
def test_a_bad_plug_in_is_refused_in_a_few_lines(tmp_path, capsys, lines, keys, message):
    keys = {"plugins": [write(tmp_path, "mine.py", *lines)]} | keys
    assert cli.main(["train", *kit.arguments(kit.run_keys(tmp_path, **keys))]) == 2
    errors = capsys.readouterr().err
    assert message in errors and len(errors.splitlines()) <= 3


@pytest.mark.slow
def test_a_hybrid_run_opens_only_with_its_plug_in_and_keeps_that_ones_keys(run, capsys):
    run.train(conv_window=3, **HYBRID)
    capsys.readouterr()
    where = [f"load_parameters_path={run.path}", f"jax_cache_dir={kit.JAX_CACHE}"]
    for command in (["decode"], ["export", f"export_path={run.folder / 'hf'}"]):
        assert cli.main([*command, *where]) == 2
        assert (
            f"mixer short_conv, whose plug-in is not loaded.\nAdd 'plugins=[{CONVOLUTION}]'" in capsys.readouterr().err
        )
    assert cli.main(["export", f"export_path={run.folder / 'hf'}", f"plugins={CONVOLUTION}", *where]) == 2
    assert "has the token mixer short_conv" in capsys.readouterr().err
    with pytest.raises(api.Refusal, match="short_conv"):
        kit.load(run.path)

    model = kit.load(run.path, plugins=[CONVOLUTION])
    prompts = ["w", "warp weft"]
    for prompt, completion in zip(prompts, model.generate(prompts, max_new_tokens=4), strict=True):
        ids = [256, *(prompt + completion).encode()]
        assert completion and model.logits([ids])[0, len(prompt) : -1].argmax(-1).tolist() == ids[len(prompt) + 1 :]


@pytest.mark.slow
def test_a_mixer_an_optimizer_and_a_teacher_compile_for_a_tpu(unbroken):
    pytest.importorskip("libtpu")
    names = ["short_convolution", "factored_adam", "distillation"]
    keys = kit.TINY | HYBRID | {"plugins": [str(EXAMPLES / f"{name}.py") for name in names]}
    keys |= {"teacher_path": unbroken.path, "compile_topology": "v5e-4", "per_device_batch_size": 1}
    output = kit.finish(kit.start("train_compile", *kit.arguments(keys)))
    assert output.splitlines()[-1].startswith("Peak memory:")
