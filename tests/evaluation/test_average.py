"""`maxloom average`, and the moving average as weights of its own."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from MaxText import api, cli
from tests import kit, mishaps


def average(folder, checkpoints, devices=1, exit_code=0, **keys):
    keys |= {"average_checkpoints": list(map(str, checkpoints)), "base_output_directory": folder, "run_name": "mean"}
    with kit.on_devices(devices):
        assert cli.main(["average", *kit.arguments(keys), f"jax_cache_dir={kit.JAX_CACHE}"]) == exit_code
    return folder / "mean"


def under(prefix, checkpoint):
    return {name.removeprefix(prefix): x for name, x in mishaps.arrays(checkpoint).items() if name.startswith(prefix)}


@pytest.mark.parametrize(("devices", "use_ema"), [(1, False), (8, True)])
def test_the_mean_is_that_of_each_tensor_and_opens_as_a_run(evaluated, tmp_path, devices, use_ema):
    checkpoints = [evaluated.checkpoint(1), evaluated.checkpoint(3) / "items", evaluated.path]
    mean = average(tmp_path, checkpoints, devices, use_ema=use_ema)
    terms = [under("buffers/ema/" if use_ema else "params/params/", evaluated.checkpoint(step)) for step in (1, 3, 5)]
    wanted = {name: np.mean([term[name] for term in terms], axis=0) for name in terms[0]}
    model = kit.load(mean)
    written = under("params/params/", mean / "checkpoints" / "0")
    assert len(written) == len(wanted)
    for got, expected in zip(sorted(written.values(), key=np.sum), sorted(wanted.values(), key=np.sum), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-7)
    assert len(model.generate("warp", 2)) == 1


@pytest.mark.slow
def test_checkpoints_that_do_not_belong_together_are_refused(evaluated, tmp_path, capsys):
    other = mishaps.Run(tmp_path / "other", evaluated.corpus).train(rope_max_timescale=50, steps=1)
    cases = {
        "differ in their rope_max_timescale: 50.0 and 10000.0": [other.path, evaluated.path],
        "twice": [evaluated.checkpoint(5), evaluated.path],
        "two checkpoints or more": [evaluated.path],
        "There is no checkpoint at": [evaluated.checkpoint(77), evaluated.path],
    }
    for message, checkpoints in cases.items():
        assert not average(tmp_path, checkpoints, exit_code=2).exists()
        assert message in capsys.readouterr().err
    with pytest.raises(api.Refusal, match="holds no average"):
        kit.load(other.path, use_ema=True)


@pytest.mark.slow
def test_the_moving_average_is_exported_with_the_frozen_weights(evaluated, tmp_path):
    run = mishaps.Run(tmp_path, evaluated.corpus).train(ema_decay=0.5, trainable_parameters_mask=["token_embedder"])
    keys = {"load_parameters_path": run.path, "use_ema": True, "export_path": tmp_path / "hf"}
    with kit.on_devices(1):
        assert cli.main(["export", *kit.arguments(keys)]) == 0
    exported = load_file(tmp_path / "hf" / "model.safetensors")
    [averaged] = under("buffers/ema/", run.checkpoint(5)).values()
    np.testing.assert_array_equal(exported["model.embed_tokens.weight"], averaged)
    frozen = under("params/params/", *(run.path / "checkpoints").glob("frozen-*"))["decoder/logits_dense/kernel"]
    np.testing.assert_array_equal(exported["lm_head.weight"], frozen.T)
