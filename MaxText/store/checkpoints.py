"""A folder of numbered checkpoints. A kill at any moment leaves each of them complete, or plainly not."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import xxhash
from etils import epath

from MaxText import console, pytrees, storage
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys
from MaxText.storage import s3
from MaxText.store import integrity, migrate, trees
from MaxText.store.integrity import ASIDE, HostGroup

_DATA_STATES = "iter/states.json"
_DRAFT = ".partial"  # Ends the name of a checkpoint that is being written.
_DISCARDED = ".removed"  # Ends the name of one that is being removed.
_LOOKED_AT = 5  # Older temporary checkpoints were removed by the saves after them.
_MOST_S3_FILE_BYTES = 2**31  # A file may grow to twice its target, and S3 takes at most 5 GiB in one request.
_TEMPORARY = "temporary"  # Marks, in its metadata, a checkpoint that is only there for a restart.


class Frozen(NamedTuple):
    """A part of the state, and the name of the folder that holds it."""

    name: str
    tree: trees.Tree


def split_frozen(tree: trees.Tree, paths: Collection[str]) -> tuple[trees.Tree, Frozen]:
    """Returns the state without the leaves at these paths, and those leaves.

    The folder is named by their values. So if one changes after all, as when a resume has trained it for a while,
    a new folder is written, and no checkpoint names other weights than its own.
    """
    leaves = pytrees.flat(tree)
    frozen = {path: leaves.pop(path) for path in sorted(paths)}
    sums = jax.device_get(_sums_of_bits(frozen))
    described = [(path, leaf.shape, str(leaf.dtype), int(sums[path])) for path, leaf in frozen.items()]
    digest = xxhash.xxh3_64_hexdigest(json.dumps(described).encode())
    return pytrees.nested(leaves), Frozen(f"frozen-{digest}", pytrees.nested(frozen))


@jax.jit
def _sums_of_bits(leaves: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Integers add alike in any order, so the sums are the same on every mesh."""
    return {path: leaf.view(f"uint{8 * leaf.itemsize}").sum(dtype=jnp.uint32) for path, leaf in leaves.items()}


class Contents(NamedTuple):
    """What goes into one checkpoint."""

    tree: trees.Tree
    data_state: dict[str, Any]  # This host's position in the data.
    metadata: dict[str, Any]  # Any JSON that describes the run.
    frozen: Frozen | None = None  # The rest of the state, which is stored once for all checkpoints.

    def as_temporary(self) -> "Contents":
        return self._replace(metadata=self.metadata | {_TEMPORARY: True})


class Saved(NamedTuple):
    """A checkpoint that has been verified."""

    step: int
    items: epath.Path  # The folder of its arrays.
    data_states: list[dict[str, Any]]  # One for each host that saved.
    metadata: dict[str, Any]


def metadata_of(checkpoint: epath.Path) -> dict[str, Any]:
    """Returns what a verified checkpoint says of its run. One that another program wrote says nothing."""
    metadata = json.loads(storage.read(checkpoint / integrity.METADATA) or "{}")
    if "keys" in metadata:
        metadata["keys"] = migrate.completed(metadata["keys"])
    return metadata


def data_states_of(checkpoint: epath.Path) -> list[dict[str, Any]]:
    """Returns each host's position in the data, from a verified checkpoint of ours."""
    return json.loads(storage.read(checkpoint / _DATA_STATES))["hosts"]


def check_path(folder: epath.Path) -> None:
    """Refuses a place in a bucket whose checkpoints could be written but not read."""
    if storage.is_remote(folder) and (found := re.search(r"[][*?#]", str(folder))):
        raise Refusal(f"{folder} has {found[0]!r}, which a bucket's clients take for a pattern. Choose a name without.")


class CheckpointFolder:
    """A folder with one checkpoint for each saved step. All hosts must make the same calls, in the same order.

    A `local` store is this host's alone, and gets all the shards that this host holds.
    """

    def __init__(self, folder: epath.Path, keys: CheckpointKeys, local: bool = False) -> None:
        check_path(folder)
        if storage.is_s3(folder):
            _check_for_s3(keys)
        self.folder = folder
        self.local = local
        self._keys = keys
        self._write_channel = "local saves" if local else "saves"  # Writing has its own thread, and so a channel too.

    def steps(self) -> list[int]:
        """Returns the saved steps in rising order, verified or not."""
        return self._group("main").from_first(trees.saved_steps, self.folder)

    def open(self, step: int) -> Saved | None:
        """Verifies a checkpoint and returns it. A damaged one is set aside, and None is returned."""
        if damage := self._damage_of(step):
            self._set_aside_damaged(step, damage)
            return None
        return self._saved(step)

    def open_newest(self) -> Saved | None:
        """Returns the newest intact checkpoint, and sets later ones aside. None if no save has ever been completed.

        If all are damaged, it refuses and moves nothing: starting anew would lose the run's work and its metrics.
        """
        damages = {}
        saved = None
        for step in reversed(self.steps()):
            damage = self._damage_of(step)
            if not damage:
                saved = self._saved(step)
                break
            damages[step] = damage
        if damages and not saved and not self._group("main").from_first(self._is_unfinished_first_save, list(damages)):
            newest = max(damages)
            raise Refusal(
                f"No checkpoint in {self.folder} is intact. The newest is {newest}: {damages[newest]}.\n"
                "Restore one from a backup, or choose a new run_name to start again. Nothing was changed."
            )
        self.clear_leftovers()
        for step, damage in damages.items():
            self._set_aside_damaged(step, damage)
        return saved

    def clear_leftovers(self) -> None:
        """Clears away what a process left when it was killed while saving or removing a checkpoint."""

        def clear() -> None:
            for child in storage.children(self.folder):
                if child.name.endswith(_DISCARDED):
                    storage.remove(child)
                elif child.name.endswith(_DRAFT):
                    self._set_aside(child, "is half-written")

        self._group("main").from_first(clear)

    def write(self, target: epath.Path, contents: Contents, on_copied: Callable[[], object]) -> None:
        """Writes one checkpoint. It fails on all hosts or on none.

        `on_copied` is called once the arrays are on the host, so that the devices may change them. The checkpoint is
        completed only after that call returns.
        """
        group = self._group(self._write_channel)
        metadata = {"format": 1} | contents.metadata
        if contents.frozen:
            self._keep_frozen(contents.frozen)
            metadata |= {"format": 2, "frozen": contents.frozen.name}

        def add_side_files(draft: epath.Path) -> None:
            data_states = hosts.gather(contents.data_state, self._write_channel)
            group.from_first(storage.write, draft / _DATA_STATES, json.dumps({"hosts": data_states}).encode())
            if not self.local:
                group.from_first(_copy_what_weights_need, self.folder.parent, draft)

        self._write_folder(target, contents.tree, metadata, on_copied, add_side_files)

    def prune(self, count: int, newest: int) -> None:
        """Removes the temporary checkpoints that later ones have replaced, and all but `count` if that is positive.

        Call it once `newest` is complete, so that a good one always remains.
        """

        def remove_others() -> None:
            steps = trees.saved_steps(self.folder)
            earlier = [step for step in steps if step <= newest]
            # The one before the newest stays as a fallback, unless it would push out one that was asked for.
            replaced = earlier[-_LOOKED_AT:-1] if count else earlier[-_LOOKED_AT:-2]
            unwanted = [step for step in replaced if self._is_temporary(step)]
            if count:
                unwanted += [step for step in earlier if step not in unwanted][:-count]
            if self.local:  # A later local checkpoint is from a history that was abandoned.
                unwanted += [step for step in steps if step > newest]
            for step in unwanted:
                self._discard(self.folder / str(step))

        with hosts.together(self._write_channel):
            self._group(self._write_channel).from_first(remove_others)

    def free_path_aside(self, name: str) -> epath.Path:
        """Returns `set_aside/NAME-N`, with the first N that is not taken."""
        taken = {child.name.removesuffix(_DRAFT) for child in storage.children(self.folder / ASIDE)}
        numbered = (f"{name}-{number}" for number in itertools.count(1))
        return self.folder / ASIDE / next(candidate for candidate in numbered if candidate not in taken)

    def _group(self, channel: str) -> HostGroup:
        return HostGroup(None if self.local else channel)

    def _damage_of(self, step: int) -> str | None:
        checkpoint = self.folder / str(step)
        if integrity.is_foreign(checkpoint):
            raise Refusal(
                f"{checkpoint} was written by another program, so its data position is unknown.\n"
                f"Choose a new run_name, and add load_full_state_path={checkpoint / 'items'}"
            )
        return integrity.find_damage(checkpoint, self._group("main"))

    def _saved(self, step: int) -> Saved:
        checkpoint = self.folder / str(step)
        return Saved(step, checkpoint / "items", data_states_of(checkpoint), metadata_of(checkpoint))

    def _is_unfinished_first_save(self, steps: list[int]) -> bool:
        """A disk names a checkpoint by its step only once it is complete. A bucket, mounted or not, cannot."""
        checkpoint = self.folder / str(steps[0])
        is_written_in_place = storage.is_remote(checkpoint) or checkpoint.with_name(checkpoint.name + _DRAFT).exists()
        return len(steps) == 1 and is_written_in_place and not integrity.is_complete(checkpoint)

    def _is_temporary(self, step: int) -> bool:
        with contextlib.suppress(ValueError):  # A damaged checkpoint is for a restart to deal with.
            return bool(metadata_of(self.folder / str(step)).get(_TEMPORARY))
        return False

    def _keep_frozen(self, frozen: Frozen) -> None:
        """Writes the frozen weights, unless they are there and intact."""
        folder = self.folder / frozen.name
        group = self._group(self._write_channel)
        if integrity.find_damage(folder, group):
            group.from_first(storage.remove, folder)
            self._write_folder(folder, frozen.tree, {"format": 1}, lambda: None, lambda _: None)

    def _write_folder(
        self,
        target: epath.Path,
        tree: trees.Tree,
        metadata: dict[str, Any],
        on_copied: Callable[[], object],
        add_side_files: Callable[[epath.Path], None],
    ) -> None:
        from MaxText.store import arrays

        group = self._group(self._write_channel)
        # A bucket cannot rename a folder. There, the checksums alone mark a checkpoint as complete.
        draft = target if storage.is_remote(target) else target.with_name(target.name + _DRAFT)
        try:
            with hosts.together(self._write_channel):
                if group.index == 0:
                    storage.write(draft / integrity.METADATA, json.dumps(metadata, indent=1).encode())
                pending = arrays.PendingWrite(draft / "items", tree, self._keys, self.local)
                on_copied()
                pending.wait()
                add_side_files(draft)
                group.from_first(pending.finish)
                integrity.write_checksums(draft, group, metadata["format"])
        except Exception:
            with contextlib.suppress(Exception):  # The draft is of no use, and may be what fills the disk.
                group.from_first(storage.remove, draft)
            raise
        if draft != target:
            with hosts.together(self._write_channel):
                group.from_first(self._commit, draft, target)

    def _commit(self, draft: epath.Path, target: epath.Path) -> None:
        if self.local and target.exists():
            self._discard(target)
        storage.sync(draft)
        if not storage.has_files(target):
            storage.remove(target)
        storage.move(draft, target, last=integrity.CHECKSUMS)

    def _discard(self, checkpoint: epath.Path) -> None:
        if not storage.is_remote(checkpoint):  # Renamed first, so that a kill leaves no half of it under a step's name.
            with contextlib.suppress(OSError):  # A mounted bucket may be unable to.
                checkpoint = checkpoint.rename(checkpoint.with_name(checkpoint.name + _DISCARDED))
        storage.remove(checkpoint, first=integrity.CHECKSUMS)

    def _set_aside_damaged(self, step: int, damage: str) -> None:
        self._group("main").from_first(self._set_aside, self.folder / str(step), f"is not intact: {damage}")

    def _set_aside(self, checkpoint: epath.Path, why: str) -> None:
        # A bucket would have to copy it while the whole job waits, and its arrays can be of no use to anyone.
        is_unfinished = not integrity.is_complete(checkpoint) and not storage.is_file(str(checkpoint / _DATA_STATES))
        if storage.is_remote(checkpoint) and is_unfinished:
            storage.remove(checkpoint)
            console.warn(f"{checkpoint} {why}. It was removed; falling back to the state before it.")
            return
        aside = self.free_path_aside(checkpoint.name.removesuffix(_DRAFT))
        storage.move(checkpoint, aside)
        console.warn(f"{checkpoint} {why}. It was set aside as {aside}; falling back to the state before it.")


def _check_for_s3(keys: CheckpointKeys) -> None:
    """Refuses at the start what would fail at the first save."""
    s3.check_credentials_are_shared()
    if not 0 < keys.checkpoint_storage_target_data_file_size_bytes <= _MOST_S3_FILE_BYTES:
        raise Refusal(
            "S3 takes files of at most 5 GiB in one request. "
            f"Set checkpoint_storage_target_data_file_size_bytes between 1 and {_MOST_S3_FILE_BYTES}."
        )


def _copy_what_weights_need(run: epath.Path, checkpoint: epath.Path) -> None:
    """With the run's tokenizer and origin, a checkpoint can be copied alone and still be opened."""
    names = [f"tokenizer/{name}" for name in storage.files(run / "tokenizer")]
    if storage.is_file(str(run / "origin.json")):
        names.append("origin.json")
    storage.each(lambda name: storage.write(checkpoint / name, storage.read(run / name)), names)
