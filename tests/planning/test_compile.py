import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.parallel import compiler_flags
from MaxText.parallel.mesh import build_layout
from MaxText.parallel.topology import Topology
from MaxText.planning.hlo import Program
from MaxText.planning.traffic import collective_bytes
from MaxText.training.job import build_job, compile_step
from tests import kit
from tests.planning.compilers import SMALL, marked, needs_tpu_compiler


@pytest.mark.parametrize(
    ("name", "shape", "chips"),
    [
        ("v4-8", "2x2x1", 4),
        ("v5e-16", "4x4", 16),
        ("v5litepod-32", "4x8", 32),
        ("v5p-64", "2x4x4", 32),
        ("v5p-384", "4x4x12", 192),
        ("v6e-256", "16x16", 256),
        ("tpu7x-256", "4x4x8", 128),
    ],
)
def test_topologies_have_the_published_shapes(name, shape, chips):
    topology = Topology.from_keys(kit.config(compile_topology=name).planning)
    assert (topology.shape, topology.chips) == (shape, chips)


def test_an_unknown_size_gets_the_nearest():
    with pytest.raises(Refusal, match="no v5e-20.*v5e-16"):
        Topology.from_keys(kit.config(compile_topology="v5e-20").planning)


def test_collectives_are_counted_for_every_trip_of_a_loop():
    def body(x, _):
        whole = jax.lax.all_gather(x, "fsdp", tiled=True)
        return jax.lax.psum_scatter(jnp.sin(whole), "fsdp", tiled=True) * jax.lax.psum(x[:2], "fsdp").sum(), None

    layout = build_layout(kit.config().mesh, jax.devices())
    looped = layout.per_device(lambda x: jax.lax.scan(body, x, length=5)[0], jax.P("fsdp"), jax.P("fsdp"))
    text = jax.jit(looped).lower(jnp.ones(64)).compile().as_text()
    assert collective_bytes(Program(text)) == {
        "all-gather": 5 * 256,
        "reduce-scatter": 5 * 256,
        "all-reduce": 5 * 2 * 8,
    }


def test_a_gather_that_overlaps_a_loop_is_counted_once():
    gather = '%g = bf16[8,16] all-gather(%x), channel_id=1, frontend_attributes={chain_id="5"}'
    computations = {
        "%fused_start": gather,
        "%async_collective_fusion": gather,
        "%body": "%f = bf16[8,16] fusion(%x), calls=%async_collective_fusion",
        "ENTRY %main": "%s = bf16[8,16] fusion(%x), calls=%fused_start\n"
        '  %w = bf16[8,16] while(%s), body=%body, backend_config={"known_trip_count":{"n":"7"}}',
    }
    text = "".join(f"{name} (x) {{\n  {lines}\n}}\n" for name, lines in computations.items())
    assert collective_bytes(Program(text)) == {"all-gather": 256}


def test_a_saved_step_is_loaded_or_the_difference_is_named(tmp_path, capsys):
    file = {"compiled_trainstep_file": str(tmp_path / "step.bin")}
    usual = kit.train(tmp_path, run_name="usual")  # After this, the compilation cache is in use and has the step.
    with kit.on_devices(1):
        dump = {"dump_hlo": True, "dump_hlo_local_dir": str(tmp_path / "local")}
        assert cli.main(["train_compile", *kit.arguments(kit.run_keys(tmp_path, **file, **dump))]) == 0
    assert re.fullmatch(r"Peak memory: \d+\.\d\d GiB", capsys.readouterr().out.splitlines()[-1])
    assert list((tmp_path / "run" / "xla_dump").glob("*jit_train_step*optimizations*"))
    assert not list((tmp_path / "local").iterdir())
    assert list((tmp_path / "run" / "xla_dump").glob("*jit_train_step*before_optimizations*"))
    assert kit.train(tmp_path, **file).loss == usual.loss
    with pytest.raises(Refusal, match="learning_rate: 0.01 there, 0.5 here"):
        kit.train(tmp_path, run_name="other", learning_rate=0.5, **file)


@pytest.mark.slow
def test_a_step_that_the_compilation_cache_holds_is_saved_whole(tmp_path):
    file = {"compiled_trainstep_file": str(tmp_path / "step.bin")}
    usual = kit.train(tmp_path, run_name="usual")
    with kit.on_devices(1):
        assert cli.main(["train_compile", *kit.arguments(kit.run_keys(tmp_path, **file))]) == 0
    assert kit.train(tmp_path, **file).loss == usual.loss


@pytest.mark.slow
def test_the_dump_keys(tmp_path):
    def dumped(name, **keys):
        places = {"dump_hlo_local_dir": str(tmp_path / "local"), "dump_hlo_gcs_dir": str(tmp_path / name)}
        with kit.on_devices(1):
            keys = kit.run_keys(tmp_path, dump_hlo=True, attention="dot_product", **places, **keys)
            assert cli.main(["train_compile", *kit.arguments(keys)]) == 0
        return [str(path.relative_to(tmp_path / name)) for path in (tmp_path / name).rglob("module_*")]

    assert not dumped("none", dump_hlo_module_name="another")
    keys = {
        "dump_hlo_xla_flags": "--xla_dump_hlo_as_proto",
        "dump_hlo_upload_all": True,
        "dump_hlo_delete_local_after": False,
    }
    assert any(re.fullmatch(r"0/.*hlo\.pb", name) for name in dumped("all", **keys))
    assert list((tmp_path / "local").rglob("*.hlo.pb"))


def test_compiler_flags_join_those_of_the_environment(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--a=1")
    compiler_flags.add(kit.config(compiler_flags=["--a=2", "--b=3"]).runtime.compiler_flags, "tpu")
    assert os.environ["LIBTPU_INIT_ARGS"] == "--a=1 --b=3"


@pytest.mark.slow
def test_the_compilation_cache_and_the_debug_log(tmp_path):
    keys = kit.run_keys(tmp_path, jax_cache_dir=str(tmp_path / "cache"), jax_debug_log_modules="jax._src.compiler")
    assert "jax._src.compiler" in kit.finish(kit.start("train_compile", *kit.arguments(keys)))
    assert list((tmp_path / "cache").glob("jit_train_step*"))


@marked(needs_tpu_compiler)
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            "compile_topology=v5e-4 compile_topology_num_slices=2 "
            "dcn_pipeline_parallelism=2 ici_sequence_parallelism=2",
            "kernels: splash\n.*collective-permute",
        ),
        (
            "compile_topology=v6e-4 decoder_block=mistral num_experts=4 num_experts_per_tok=2 ici_expert_parallelism=2",
            "kernels: splash, megablox\n.*all-to-all",
        ),
        (
            "compile_topology=v5p-8 optimizer_memory_host_offload=true remat_policy=qkv_proj_offloaded",
            r"[1-9]\.\d MiB  on the host",
        ),
        ("compile_topology=v5e-4 gradient_accumulation_steps=2", "kernels: splash\n.*reduce-scatter"),
        pytest.param(
            "compile_topology=v4-8 ici_tensor_parallelism=2 sa_use_fused_bwd_kernel=true",
            "kernels: splash",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_the_tpu_compiler_accepts(keys, expected):
    output = kit.finish(
        kit.start("train_compile", *kit.arguments(kit.TINY | SMALL), "per_device_batch_size=1", *keys.split())
    )
    assert re.search(expected, output, re.DOTALL), output
    assert "involuntary full rematerialization" not in output.lower()
    assert output.splitlines()[-1].startswith("Peak memory: ")


@marked(needs_tpu_compiler)
def test_the_tpu_step_is_lean():
    # The loss takes two chunks, so a collective among them would show as more bytes.
    shape = {"vocab_size": 65536, "max_target_length": 1024, "base_emb_dim": 512, "per_device_batch_size": 1}
    job = build_job(kit.config(**SMALL | shape), Topology("v5e", 4).compiler_devices())
    compiled, params = compile_step(job), job.model.abstract_params()["decoder"]
    head, layers = (sum(leaf.size for leaf in jax.tree.leaves(params[part])) for part in ("logits_dense", "layers"))
    moved, memory = collective_bytes(Program(compiled.as_text())), compiled.memory_analysis()
    # Two bytes for each weight. The layers are gathered again for the backward pass.
    assert moved["all-gather"] == pytest.approx(2 * (head + 2 * layers), rel=0.05)
    assert moved["reduce-scatter"] == pytest.approx(2 * (head + layers), rel=0.05)
    assert moved.get("all-reduce", 0) < 0.05 * moved["reduce-scatter"]
    assert memory.alias_size_in_bytes > 0.999 * memory.output_size_in_bytes


def test_every_splash_key_reaches_the_kernel():
    def traced(**keys):
        attention = kit.job(attention="splash", **keys).model.execution.attention
        from tests.kernels.test_attention import FLOAT32, AttentionOptions

        x = jax.ShapeDtypeStruct((1, 512, 2, 8), jnp.float32)
        return str(jax.make_jaxpr(lambda x: attention(x, x, x, None, AttentionOptions(FLOAT32)))(x))

    usual = kit.config().flat("attention")
    changes = {
        key: {bool: True, int: 256, str: "SEQ_MINOR"}[type(value)]
        for key, value in usual.items()
        if key.startswith("sa_")
    }
    assert len({traced(), *(traced(**{key: value}) for key, value in changes.items())}) == 1 + len(changes) == 13


@marked(needs_tpu_compiler)
@pytest.mark.parametrize(
    ("chips", "ring", "keys"),
    [
        (256, 4, {"custom_mesh": "hybrid_ring_64x4"}),
        (256, 8, {"custom_mesh": "hybrid_ring_32x8"}),
        (8, 4, {"optimize_mesh_for_tpu_v6e": True}),
    ],
)
def test_ring_meshes_put_each_tensor_group_on_a_physical_ring(chips, ring, keys):
    devices = Topology("v6e", chips).compiler_devices()
    grid = build_layout(kit.config(ici_tensor_parallelism=ring, **keys).mesh, devices).mesh.devices.reshape(-1, ring)
    places = np.array([[device.coords for device in group] for group in grid])
    assert (np.abs(places - np.roll(places, 1, axis=1)).sum(-1) == 1).all()
    assert len(set(grid.flat)) == chips
