import itertools
from unittest import mock

import jax
import pytest
from flax import linen

from MaxText.errors import Refusal
from MaxText.parallel.mesh import _arrange_slice, build_layout
from MaxText.pyconfig.sections.cluster import AXES, axis_key
from tests import kit


def layout(**keys):
    return build_layout(kit.config(**keys).mesh, jax.devices())


def test_the_open_size_takes_what_is_left_and_slices_multiply():
    shape = layout(num_slices=2, ici_tensor_parallelism=2).mesh.shape
    assert {axis: size for axis, size in shape.items() if size > 1} == {"data": 2, "fsdp": 2, "tensor": 2}
    assert len(shape) == 10


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ici_tensor_parallelism": 3}, "ici_tensor_parallelism=3.*8 device"),
        ({"ici_data_parallelism": -1}, "only one of these may be -1"),
        ({"ici_fsdp_parallelism": 4}, "for 4, but there are 8"),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused_with_the_numbers(keys, message):
    with pytest.raises(Refusal, match=message):
        layout(**keys)


@pytest.mark.parametrize("axes", [("embed", "mlp"), ("vocab", "embed"), ("embed", "layers", "q_heads", "kv")])
def test_rules_apply_by_first_fit_as_in_flax(axes):
    ours = layout(ici_fsdp_transpose_parallelism=2, ici_tensor_transpose_parallelism=2)
    theirs = linen.logical_to_mesh_axes(axes, ours.rules)
    assert ours.assign(axes, [8] * len(axes)) == [
        ours.dividing(entry or (), 8) for entry in [(e,) if isinstance(e, str) else e for e in theirs]
    ]


def test_weights_are_created_sharded():
    params = kit.job(8).model.init(0)
    kernel = params["decoder"]["layers"]["mlp"]["wi_0"]["kernel"]
    assert (kernel.shape, kernel.addressable_shards[0].data.shape) == ((32, 2, 48), (4, 2, 48))


def test_weights_that_the_mesh_cannot_split_are_refused_unless_tolerated():
    with pytest.raises(Refusal, match=r"sharding_tolerance=0.02.*self_attention"):
        kit.job(8, ici_tensor_parallelism=8)
    assert kit.job(8, ici_tensor_parallelism=8, sharding_tolerance=2).model.execution.layout.size(["tensor"]) == 8


@pytest.mark.parametrize("axis", AXES)
def test_each_axis_has_a_size_within_and_across_slices(axis):
    rest = {"ici_fsdp_parallelism": 1, "dcn_data_parallelism": 1, "num_slices": 2}
    assert layout(**rest | {axis_key("ici", axis): 4, axis_key("dcn", axis): 2}).mesh.shape[axis] == 8


def test_the_order_of_the_axes_and_the_split_of_the_loaded_rows():
    assert layout(mesh_axes=AXES[::-1]).mesh.axis_names == AXES[::-1]
    job = kit.job(8, ici_data_parallelism=2, data_sharding=[["data"]])
    assert job.batch_sharding(8).shard_shape((8, 16)) == (4, 16)


def test_a_physical_axis_is_split_only_when_allowed():
    cube = itertools.product(range(4), repeat=3)
    chips = [
        mock.Mock(platform="tpu", device_kind="TPU v5p", id=number, coords=coords, core_on_chip=0)
        for number, coords in enumerate(cube)
    ]
    with pytest.raises(Refusal, match="allow_split_physical_axes=true"):
        _arrange_slice(kit.config().mesh, chips, [32, 2])
    assert _arrange_slice(kit.config(allow_split_physical_axes=True).mesh, chips, [32, 2]).shape == (32, 2)
