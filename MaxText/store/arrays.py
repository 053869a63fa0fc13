"""All that is asked of Orbax. It is slow to import, so this file is imported only where arrays are stored or read.

Orbax's handler is used without its managers, whose barriers would leave hosts waiting for one that has failed.
"""

import asyncio
import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from MaxText import console, private, storage
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys
from MaxText.storage import s3

SKIP = ocp.PLACEHOLDER  # Stands for a stored leaf that is not to be read.
_CPU_BROADCAST_BYTES = 1 << 30


class PendingWrite:
    """A tree of arrays on its way into an `items` folder."""

    def __init__(self, items: epath.Path, tree: Any, keys: CheckpointKeys, local: bool = False) -> None:
        """Starts the write, and returns once the arrays are on the host.

        With `local`, every host writes all the shards that it holds into a folder of its own.
        """
        _prepare_for(items)
        primary_host = None if local else 0
        array_handler = ocp.type_handlers.ArrayHandler(
            primary_host=primary_host,
            replica_id=primary_host,
            use_replica_parallel=jax.process_count() > 1 and not local,  # Each replica writes a part.
        )
        self._items = items
        self._handler = _tree_handler(
            array_handler,
            use_ocdbt=keys.checkpoint_storage_use_ocdbt,
            use_zarr3=keys.checkpoint_storage_use_zarr3,
            use_compression=False,  # Weights barely compress, and trying takes the step's CPU.
            multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=primary_host),
        )
        storage.make_folder(items)
        file_size = keys.checkpoint_storage_target_data_file_size_bytes
        arguments = ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=file_size)
        self._writes = asyncio.run(self._handler.async_save(items, args=arguments)) or []

    def wait(self) -> None:
        """Returns once this host's part is written."""
        for write in self._writes:
            write.result()

    def finish(self) -> None:
        """Completes the folder. One host calls this, when all have waited."""
        with _under_a_plain_name(self._items) as items:
            self._handler.finalize(items)
        storage.write(self._items / "commit_success.txt", b"")  # By which other programs know that it is complete.


def describe(items: epath.Path) -> Any:
    """Returns the stored tree, with Orbax's metadata in place of each leaf."""
    _prepare_for(items)
    return ocp.PyTreeCheckpointHandler().metadata(items).tree


def read(items: epath.Path, wanted: Any, single_replica: bool = False) -> Any:
    """Returns the stored arrays.

    `wanted` has the stored tree's structure, with a `ShapeDtypeStruct` or `SKIP` for each leaf. A leaf without a
    sharding comes back as a NumPy array. With `single_replica`, one replica reads and sends to the others.
    """
    _prepare_for(items)
    if single_replica:
        mesh = next(leaf.sharding.mesh for leaf in jax.tree.leaves(wanted) if leaf is not SKIP)
        if _some_host_lacks_first_replica(mesh):
            return _read_and_broadcast(items, wanted, mesh)
        console.say("note: enable_single_replica_ckpt_restoring saves nothing here: every host has part of replica 0.")
    arguments = ocp.args.PyTreeRestore(wanted, jax.tree.map(_restore_args, wanted))
    return ocp.PyTreeCheckpointHandler().restore(items, args=arguments)


def _prepare_for(items: epath.Path) -> None:
    """TensorStore has a driver for S3, but Orbax would take such a path for a local one."""
    if storage.is_s3(items):
        s3.check_credentials_are_shared()
        private.teach_orbax_scheme(s3.SCHEME, s3.kvstore)
        private.add_to_orbax_contexts({"aws_credentials": s3.tensorstore_credentials()})


@contextlib.contextmanager
def _under_a_plain_name(folder: epath.Path) -> Iterator[epath.Path]:
    """Orbax finds the hosts' parts by a glob that starts with the folder's own path, so that must be no pattern."""
    if not glob.has_magic(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as parent:
        link = epath.Path(parent) / folder.name
        os.symlink(folder, link)
        yield link


def _restore_args(leaf: Any) -> Any:
    if leaf is SKIP:
        return ocp.RestoreArgs()
    if not leaf.sharding:
        return ocp.RestoreArgs(restore_type=np.ndarray, dtype=leaf.dtype)
    return ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)


def _read_and_broadcast(items: epath.Path, wanted: Any, mesh: jax.sharding.Mesh) -> Any:
    # Without a limit, Orbax asks the device for its memory, which a CPU does not tell.
    limit = _CPU_BROADCAST_BYTES if jax.default_backend() == "cpu" else None
    replica_axis = mesh.axis_names.index("data")
    array_handler = ocp.type_handlers.SingleReplicaArrayHandler(replica_axis, broadcast_memory_limit_bytes=limit)
    arguments = ocp.args.PyTreeRestore(wanted, jax.tree.map(_broadcast_args, wanted))
    tree = _tree_handler(array_handler).restore(items, args=arguments)
    console.say("checkpoint: one replica has read it and sent it to the others")
    # The broadcast runs in device memory, and an offloaded leaf belongs in the host's.
    return jax.tree.map(
        lambda leaf, value: value if leaf is SKIP else jax.device_put(value, leaf.sharding), wanted, tree
    )


def _broadcast_args(leaf: Any) -> Any:
    if leaf is SKIP or not leaf.sharding:
        return _restore_args(leaf)
    sharding = leaf.sharding.with_memory_kind("device")
    return ocp.type_handlers.SingleReplicaArrayRestoreArgs(sharding=sharding, global_shape=leaf.shape, dtype=leaf.dtype)


def _some_host_lacks_first_replica(mesh: jax.sharding.Mesh) -> bool:
    first_replica = mesh.devices.take(0, mesh.axis_names.index("data"))
    return len({device.process_index for device in first_replica.flat}) < jax.process_count()


def _tree_handler(array_handler: Any, **options: Any) -> Any:
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, array_handler))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)
