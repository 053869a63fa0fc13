"""All that is asked of Orbax. It is slow to import, so this file is imported only where arrays are stored or read.

Orbax's handler is used without its managers, whose barriers would leave hosts waiting for one that has failed.
"""

import asyncio
import functools
import logging
import sys
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from MaxText import console, storage
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys

SKIP = ocp.PLACEHOLDER

# Orbax logs a failed write with kilobytes of traceback, and then raises it, which we report.
logging.getLogger("absl").addFilter(lambda record: "_SignalingThread.run() raised" not in str(record.msg))
# asyncio repeats it for every other array.
logging.getLogger("asyncio").addFilter(
    lambda record: not (record.exc_info and "Error writing" in str(record.exc_info[1]))
)


class Writing:
    """One tree on its way into `items`. With `local`, every host writes all that it holds into its own folder."""

    def __init__(self, items: epath.Path, tree: Any, keys: CheckpointKeys, local: bool = False) -> None:
        """Returns once the arrays are on the host."""
        primary = None if local else 0
        spread = jax.process_count() > 1 and not local  # Replicas each write a part.
        self._items, self._handler = (
            items,
            _handler(
                ocp.type_handlers.ArrayHandler(primary_host=primary, replica_id=primary, use_replica_parallel=spread),
                use_ocdbt=keys.checkpoint_storage_use_ocdbt,
                use_zarr3=keys.checkpoint_storage_use_zarr3,
                use_compression=False,  # Weights barely compress, and trying takes the step's CPU.
                multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=primary),
            ),
        )
        _mute_abandoned_writes()
        storage.make_folder(items)
        size = keys.checkpoint_storage_target_data_file_size_bytes
        arguments = ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=size)
        self._writes = asyncio.run(self._handler.async_save(items, args=arguments)) or []

    def wait(self) -> None:
        for write in self._writes:
            write.result()

    def finish(self) -> None:
        """For one host to call, when all have waited."""
        self._handler.finalize(self._items)
        storage.write(self._items / "commit_success.txt", b"")  # By which other programs know that it is complete.


def describe(items: epath.Path) -> Any:
    return ocp.PyTreeCheckpointHandler().metadata(items).tree


def read(items: epath.Path, wanted: Any, single_replica: bool = False) -> Any:
    """`wanted` has the stored tree's structure, with `SKIP` for the leaves that are not needed."""
    leaves = [leaf for leaf in jax.tree.leaves(wanted) if leaf is not SKIP]
    handler, broadcast = ocp.PyTreeCheckpointHandler(), single_replica and _has_replicas(leaves[0].sharding.mesh)
    if broadcast:
        axis = leaves[0].sharding.mesh.axis_names.index("data")
        limit = 1 << 30 if jax.default_backend() == "cpu" else None  # Orbax asks an accelerator for its memory.
        handler = _handler(ocp.type_handlers.SingleReplicaArrayHandler(axis, broadcast_memory_limit_bytes=limit))

    def how(leaf: Any) -> Any:
        if leaf is SKIP or not leaf.sharding:
            return ocp.RestoreArgs() if leaf is SKIP else ocp.RestoreArgs(restore_type=np.ndarray, dtype=leaf.dtype)
        if not broadcast:
            return ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)
        sharding = leaf.sharding.with_memory_kind("device")
        return ocp.type_handlers.SingleReplicaArrayRestoreArgs(
            sharding=sharding, global_shape=leaf.shape, dtype=leaf.dtype
        )

    tree = handler.restore(items, args=ocp.args.PyTreeRestore(wanted, jax.tree.map(how, wanted)))
    if not broadcast:
        return tree
    console.say("checkpoint: one replica has read it and sent it to the others")
    return jax.tree.map(
        lambda leaf, value: value if leaf is SKIP else jax.device_put(value, leaf.sharding), wanted, tree
    )


@functools.cache
def _mute_abandoned_writes() -> None:
    """Those still under way when one fails each print a traceback, because their event loop is gone."""
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else report(event)


def _has_replicas(mesh: jax.sharding.Mesh) -> bool:
    first = mesh.devices.take(0, mesh.axis_names.index("data"))
    if len({device.process_index for device in first.flat}) < jax.process_count():
        return True
    console.say("note: enable_single_replica_ckpt_restoring saves nothing here: every host has part of replica 0.")
    return False


def _handler(arrays: Any, **options: Any) -> Any:
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)
