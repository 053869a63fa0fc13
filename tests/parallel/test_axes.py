"""Every mesh axis must give the single device's loss and gradients."""

import functools

import pytest

from MaxText.errors import Refusal
from MaxText.model.pipeline import place_layers
from tests import kit

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@functools.cache
def on_one_device(**shape):
    return kit.loss_and_gradients(kit.job(**shape))


def mesh(text):
    """`tensor=2 other_key=x` with the axes' key names filled in."""
    axes = "data fsdp fsdp_transpose sequence tensor tensor_transpose tensor_sequence expert autoregressive pipeline"
    pairs = (pair.split("=") for pair in text.split())
    return {f"ici_{key}_parallelism" if key in axes.split() else key: value for key, value in pairs}


def check(text, **shape):
    kit.assert_close(
        kit.loss_and_gradients(kit.job(8, sharding_tolerance=8, **mesh(text), **shape)), on_one_device(**shape)
    )


@pytest.mark.parametrize(
    "text",
    [
        "sequence=2 tensor_sequence=2 fsdp_transpose=2",
        "tensor_transpose=2 autoregressive=2 expert=2",
        slow("num_slices=2 sequence=2 tensor=2"),
        slow("num_slices=2 dcn_fsdp_parallelism=2 optimizer_memory_host_offload=true"),
        *(exhaustive(f"{axis}=8") for axis in ("fsdp_transpose", "sequence", "tensor_transpose", "expert")),
        *(exhaustive(f"{axis}=4") for axis in ("tensor_sequence", "autoregressive")),
        exhaustive("sequence=4 attention=dot_product"),
    ],
)
def test_dense(text):
    check(text)


@pytest.mark.parametrize(
    "text",
    [
        "pipeline=2 tensor=2",
        slow("pipeline=4 pipeline_fsdp_ag_once=true num_pipeline_microbatches=8 data=2"),
        slow("pipeline=2 sequence=2 pipeline_delay_activation_forwarding=true num_layers_per_pipeline_stage=2"),
        slow("pipeline=2 num_layers_in_first_pipeline_stage=1 set_remat_policy_on_layers_per_stage=true"),
        exhaustive("num_slices=2 dcn_pipeline_parallelism=2 scan_pipeline_iterations=false scan_layers=false"),
        exhaustive(
            "pipeline=2 pipeline_delay_activation_forwarding=true set_remat_policy_on_pipeline_iterations=false"
        ),
    ],
)
def test_pipelined(text):
    check(text, base_num_decoder_layers=4, remat_policy="full")


def places(stages, layers, **keys):
    return place_layers(kit.config(**keys).pipeline, stages, layers).tolist()


def test_layers_go_round_the_stages_as_in_megatron():
    assert places(2, 8, num_layers_per_pipeline_stage=2) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    ends = {"num_layers_in_first_pipeline_stage": 1, "num_layers_in_last_pipeline_stage": 1}
    assert places(4, 6, num_layers_per_pipeline_stage=2, **ends) == [[[0, -1]], [[1, 2]], [[3, 4]], [[5, -1]]]
    with pytest.raises(Refusal, match=r"7 layers do not fill 4 pipeline stages"):
        places(4, 7)


def test_an_uneven_depth_is_still_split_over_the_stages():
    job = kit.job(2, ici_pipeline_parallelism=2, base_num_decoder_layers=3, num_layers_in_last_pipeline_stage=1)
    kernel = job.model.abstract_params()["decoder"]["layers"]["mlp"]["wo"]["kernel"]
    assert kernel.sharding.shard_shape(kernel.shape) == (24, 3, 32)


@pytest.mark.parametrize(
    "key",
    [
        "num_pipeline_microbatches=4",
        "num_layers_per_pipeline_stage=2 num_pipeline_repeats=1",
        "pipeline_delay_activation_forwarding=true",
        "pipeline_fsdp_ag_once=true",
        "scan_pipeline_iterations=false",
        "set_remat_policy_on_pipeline_iterations=false",
        "set_remat_policy_on_layers_per_stage=true",
    ],
)
def test_each_pipeline_key_changes_the_program(key):
    assert pipelined_program(key) != pipelined_program("")


@functools.cache
def pipelined_program(text):
    keys = {"base_num_decoder_layers": 4, "remat_policy": "full", "attention": "dot_product"}
    return kit.job(4, ici_pipeline_parallelism=2, **keys, **mesh(text)).lower().as_text()


@pytest.mark.slow
def test_a_run_moves_in_and_out_of_pipelining_and_offloading(tmp_path):
    keys = {"learning_rate_schedule_steps": 6, "record_internal_nn_metrics": 1}
    kit.train(tmp_path, run_name="straight", **keys)
    kit.train(tmp_path, steps=2, **keys)
    kit.train(tmp_path, 2, steps=4, ici_pipeline_parallelism=2, optimizer_memory_host_offload=True, **keys)
    kit.train(tmp_path, **keys)
    kit.assert_close(kit.metric(tmp_path / "run"), kit.metric(tmp_path / "straight"))
    means = (dict(kit.metric(tmp_path / name, "activ_mean/layer_001"))[3] for name in ("run", "straight"))
    kit.assert_close(*means, 1e-3)


@pytest.mark.slow
def test_narrow_weights_under_two_tensor_axes():
    check("tensor=2 tensor_sequence=2", base_mlp_dim=16)


@pytest.mark.parametrize(
    "text",
    [
        slow("pipeline=2 expert=2 tensor=2"),
        exhaustive("pipeline=2 sequence=2 num_layers_in_first_pipeline_stage=0"),
        exhaustive("fsdp_transpose=2 tensor_transpose=2 autoregressive=2"),
        exhaustive("tensor_sequence=2 data=2 expert=2"),
    ],
)
def test_experts(text):
    check(text, decoder_block="mistral", num_experts=4, num_experts_per_tok=2)
