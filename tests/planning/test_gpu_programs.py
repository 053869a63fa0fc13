"""What the real GPU compiler makes of a step, on a machine without a GPU."""

import importlib.util
import re

import jax
import jax.numpy as jnp
import pytest

from MaxText import cli
from MaxText.kernels.attention import AttentionKernel
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.compiler import compile_program
from MaxText.kernels.matmul import Matmul
from MaxText.parallel import described_gpu
from MaxText.parallel.mesh import build_layout
from MaxText.parallel.topology import Topology
from MaxText.planning import hlo
from MaxText.planning.hlo import Program
from MaxText.planning.traffic import collective_bytes
from MaxText.training.job import build_job, compile_step
from tests import kit
from tests.planning.compilers import SMALL, needs_gpu_compiler

pytestmark = [*needs_gpu_compiler, pytest.mark.slow]
needs_tokamax = pytest.mark.skipif(not importlib.util.find_spec("tokamax"), reason="needs the tokamax extra")

MIXTRAL = {"decoder_block": "mixtral", "num_experts": 8, "num_experts_per_tok": 2}


def job_on_h100(**keys):
    config = kit.config(**SMALL | {"per_device_batch_size": 2, "opt_type": "sgd"} | keys)
    return build_job(config, Topology("h100", 8).compiler_devices())


def waiting_loops(**keys):
    return hlo.data_dependent_loops(Program(compile_step(job_on_h100(**keys)).as_text()))


@pytest.mark.parametrize("keys", [{}, MIXTRAL | {"gradient_accumulation_steps": 2}], ids=["dense", "experts"])
def test_no_loop_waits_for_the_host(keys):
    assert waiting_loops(**keys) == []


@pytest.mark.exhaustive
def test_the_expert_exchange_alone_counts_its_rounds_from_the_data():
    loops = waiting_loops(**MIXTRAL, ici_expert_parallelism=4)
    assert loops
    assert all(loop.endswith("exchange_rounds/while") for loop in loops)


def sent(**keys):
    job = job_on_h100(base_num_decoder_layers=4, remat_policy="full", **keys)
    return collective_bytes(Program(compile_step(job).as_text()))


def test_the_bytes_of_fsdp_are_those_counted_by_hand():
    moved = sent(base_emb_dim=1024, base_mlp_dim=2048)
    layers = 4 * 1024 * (3 * 2048 + 128 * (4 + 4 + 2 + 2))
    head = 1024 * 512
    # The layers are gathered for both passes. The head's gradient is summed in float32.
    assert moved["all-gather"] == pytest.approx(2 * (2 * layers + head), rel=0.05)
    assert moved["reduce-scatter"] == pytest.approx(2 * layers + 4 * head, rel=0.05)


@pytest.mark.parametrize(
    ("exchange", "kind", "room"),
    [("ragged", "ragged-all-to-all", 1), pytest.param("padded", "all-to-all", 1.5, marks=pytest.mark.exhaustive)],
)
def test_the_bytes_of_expert_parallelism_are_those_counted_by_hand(exchange, kind, room):
    moved = sent(**MIXTRAL, ici_expert_parallelism=8, expert_exchange=exchange, grouped_matmul="pallas")
    one_way = 2 * 256 * 2 * 256 * 2  # Rows, their length, top_k, the width, and bfloat16.
    # There and back in both passes, and there once more for the recomputation.
    assert moved[kind] == pytest.approx(4 * 5 * room * one_way, rel=0.05)


@needs_tokamax
@pytest.mark.exhaustive
def test_a_ring_in_fp8_compiles_with_the_fast_kernels_in_8_bits():
    keys = {"quantization": "fp8_full", "attention": "tokamax", "grouped_matmul": "pallas", "max_target_length": 2048}
    text = compile_step(job_on_h100(**MIXTRAL | keys, ici_sequence_parallelism=4)).as_text()
    parsed = Program(text)
    assert hlo.kernels(parsed) == ["tokamax attention", "Pallas grouped matmul"]
    assert "collective-permute" in collective_bytes(parsed)
    assert len(re.findall(r"custom-call.*mosaic_gpu.*fp8_grouped_matmul", text)) >= 6
    assert "__cublas$lt$matmul$f8" in text


def test_offloaded_values_are_not_resharded_as_a_whole_stack():
    """The compiler would abort over that, so it runs in a process of its own."""
    mesh = {"ici_sequence_parallelism": 2, "ici_tensor_transpose_parallelism": 2, "sharding_tolerance": 10}
    keys = kit.TINY | SMALL | mesh | {"base_num_kv_heads": 4, "per_device_batch_size": 2, "opt_type": "sgd"}
    keys |= {"compile_topology": "h100-8", "attention": "cudnn_flash_te", "remat_policy": "qkv_proj_offloaded"}
    assert "Peak memory" in kit.finish(kit.start("train_compile", *kit.arguments(keys)))


def attention_scratch_gib(name, packed):
    device = Topology("h100", 1).compiler_devices()[0]
    config = kit.config(attention=name)
    layout = build_layout(config.mesh, [device])
    kernel = AttentionKernel(config.attention, layout)
    options = AttentionOptions(Matmul(jnp.dtype(jnp.bfloat16), "default", "gpu"))
    x = jax.ShapeDtypeStruct((1, 32768, 8, 128), jnp.bfloat16, sharding=layout.sharding())
    segments = jax.ShapeDtypeStruct((1, 32768), jnp.int32, sharding=layout.sharding()) if packed else None
    step = jax.jit(jax.grad(lambda *operands: kernel(*operands, options).astype(float).sum(), (0, 1, 2)))
    compiled = compile_program(lambda: step.trace(x, x, x, segments), device)
    return compiled.memory_analysis().temp_size_in_bytes / 2**30


@needs_tokamax
def test_packing_32k_tokens_costs_tokamax_no_mask():
    assert attention_scratch_gib("tokamax", True) - attention_scratch_gib("tokamax", False) < 0.1
    assert attention_scratch_gib("flash", True) - attention_scratch_gib("flash", False) > 1


@needs_tokamax
def test_a_kept_context_spares_tokamax_its_second_forward_pass():
    def kernel_calls(policy):
        job = job_on_h100(attention="tokamax", remat_policy=policy)
        with described_gpu.lowering_for(job.devices[0]):
            return len(re.findall(r"custom_call @mosaic_gpu", job.lower().as_text()))

    assert kernel_calls("minimal") == kernel_calls("full") - 1


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("h100-16", "16 x NVIDIA H100 80GB HBM3; mesh: data=2 x fsdp=8"),
        pytest.param("gb200-16", "16 x NVIDIA GB200; mesh: fsdp=16", marks=pytest.mark.exhaustive),
        *(
            pytest.param(name, "8 x NVIDIA", marks=pytest.mark.exhaustive)
            for name in ("a100-8", "h200-8", "h100-mega-8", "b200-8")
        ),
    ],
)
def test_train_compile_takes_gpus_and_says_what_it_leaves_out(name, line, capsys):
    keys = kit.TINY | SMALL | {"compile_topology": name, "per_device_batch_size": 1, "opt_type": "sgd"}
    assert cli.main(["train_compile", *kit.arguments(keys), "sharding_tolerance=10"]) == 0
    output = capsys.readouterr().out
    assert line in output
    assert "likely to win the race" in output
    assert f"kernels: {'cuDNN' if 'b200' in name else 'tokamax'} attention" in output
    assert re.search(r"\nEstimated step: \d\.\d{3} s, [\d,]+ tokens/s, .* MFU [\d.]+%\n", output)
    assert output.splitlines()[-1].startswith("Peak memory: ")
    assert "lacks cuDNN's workspace" in output


@pytest.mark.exhaustive
def test_a_plan_for_gpus_is_confirmed_by_their_compiler(capsys):
    keys = kit.TINY | SMALL | {"compile_topology": "h200-8", "global_batch_size": 8, "opt_type": "sgd"}
    assert cli.main(["plan", *kit.arguments(keys)]) == 0
    assert "GiB compiled" in capsys.readouterr().out


def test_a_step_with_a_stand_in_for_cudnn_is_not_saved(tmp_path, capsys):
    keys = kit.TINY | SMALL | {"compile_topology": "h100-8", "compiled_trainstep_file": tmp_path / "step"}
    assert cli.main(["train_compile", *kit.arguments(keys)]) == 2
    assert "cannot run" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_lora_on_llama_8b_takes_under_30_gib_of_one_h100(capsys):
    keys = {"model_name": "llama3.1-8b", "enable_lora": True, "frozen_weight_dtype": "bfloat16"}
    keys |= {"max_target_length": 2048, "per_device_batch_size": 1, "compile_topology": "h100-1"}
    assert cli.main(["train_compile", str(kit.ROOT / "configs" / "sft.yml"), *kit.arguments(keys)]) == 0
    assert float(re.findall(r"Peak memory: ([\d.]+) GiB", capsys.readouterr().out)[0]) < 30
