"""A run's `checkpoints` folder. Folder n is written after step n, and holds the state before step n + 1."""

from typing import Any, NamedTuple

import orbax.checkpoint as ocp
from etils import epath

from MaxText.checkpoint import trees
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys

FORMAT = 1


class Restored(NamedTuple):
    state: Any
    data_states: list[dict[str, Any]]  # One for each host that saved.
    about: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: epath.Path, keys: CheckpointKeys) -> None:
        self._folder, self._keys = folder, keys
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        arrays = ocp.PyTreeCheckpointHandler(
            use_ocdbt=keys.checkpoint_storage_use_ocdbt, use_zarr3=keys.checkpoint_storage_use_zarr3
        )
        registry.add("items", ocp.args.PyTreeSave, arrays)
        for name in ("iter", "about"):
            for kind in (ocp.args.JsonSave, ocp.args.JsonRestore):
                registry.add(name, kind, _JSON)
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=keys.async_checkpointing, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder, options=options, handler_registry=registry)

    def is_due(self, step: int) -> bool:
        return step % self._keys.checkpoint_period == 0

    def save(self, step: int, state: Any, data_state: dict[str, Any], about: dict[str, Any]) -> None:
        """Returns once the arrays are on the host. `about` is any JSON that describes the run."""
        size = self._keys.checkpoint_storage_target_data_file_size_bytes
        parts = ocp.args.Composite(
            items=ocp.args.PyTreeSave(trees.plain(state), ocdbt_target_data_file_size=size),
            iter=ocp.args.JsonSave({"hosts": hosts.gather(data_state)}),
            about=ocp.args.JsonSave({"format": FORMAT} | about),
        )
        self._manager.save(step, args=parts, force=True)

    def restore_newest(self, template: Any) -> Restored | None:
        """`template` gives the state's structure, types and shardings."""
        if (step := self._manager.latest_step()) is None:
            return None
        folder = self._folder / str(step)
        about = _JSON.restore(folder / "about")
        if about["format"] > FORMAT:
            raise Refusal(f"{folder} has format {about['format']}, which a newer maxloom wrote. Upgrade maxloom.")
        state = trees.shaped_like(template, trees.restore(folder / "items", trees.plain(template)))
        return Restored(state, _JSON.restore(folder / "iter")["hosts"], about)

    def close(self) -> None:
        """Waits for the save in progress."""
        self._manager.close()


_JSON = ocp.JsonCheckpointHandler()
