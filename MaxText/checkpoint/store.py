"""A folder of numbered checkpoints. A kill at any moment leaves each of them complete, or plainly not."""

import contextlib
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from etils import epath

from MaxText import console, storage
from MaxText.checkpoint import integrity, trees
from MaxText.checkpoint.integrity import Team
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys

_DATA_STATES = "iter/states.json"
_DRAFT, _DISCARDED, _ASIDE = ".partial", ".removed", "set_aside"


class Contents(NamedTuple):
    tree: trees.Tree
    data_state: dict[str, Any]  # This host's.
    metadata: dict[str, Any]  # Any JSON that describes the run.


class Saved(NamedTuple):
    """A checkpoint that has been verified."""

    step: int
    items: epath.Path
    data_states: list[dict[str, Any]]  # One for each host that saved.
    metadata: dict[str, Any]


class Store:
    def __init__(self, folder: epath.Path, keys: CheckpointKeys, local: bool = False) -> None:
        """`local`: the folder is this host's alone, and gets all the shards that this host holds."""
        self.folder, self.local, self._keys = folder, local, keys
        self.channel = "local saves" if local else "saves"

    def steps(self) -> list[int]:
        return self._team("main").from_first(trees.saved_steps, self.folder)

    def open(self, step: int) -> Saved | None:
        """None if the checkpoint is not sound, in which case it has been set aside."""
        checkpoint, team = self.folder / str(step), self._team("main")
        if integrity.is_foreign(checkpoint):
            raise Refusal(
                f"{checkpoint} was written by another program, so its place in the data is unknown.\n"
                f"Choose a new run_name, and add load_full_state_path={checkpoint / 'items'}"
            )
        if fault := integrity.find_fault(checkpoint, team):
            team.from_first(self._set_aside, checkpoint, f"is not sound: {fault}")
            return None
        states, metadata = (json.loads(storage.read(checkpoint / name)) for name in (_DATA_STATES, integrity.ABOUT))
        return Saved(step, checkpoint / "items", states["hosts"], metadata)

    def clear_leftovers(self) -> None:
        """Of a process that was killed while it saved or removed a checkpoint."""

        def clear() -> None:
            for child in storage.children(self.folder):
                if child.name.endswith(_DISCARDED):
                    storage.remove(child)
                elif child.name.endswith(_DRAFT):
                    self._set_aside(child, "is half-written")

        self._team("main").from_first(clear)

    def write(self, target: epath.Path, contents: Contents, on_host: Callable[[], object]) -> None:
        """Calls `on_host` once the arrays may change, and goes on when it returns. Fails on all hosts or on none."""
        from MaxText.checkpoint import arrays  # Orbax is slow to import.

        team = self._team(self.channel)
        draft = target if storage.is_remote(target) else target.with_name(target.name + _DRAFT)
        try:
            with hosts.together(self.channel):
                if team.index == 0:
                    metadata = json.dumps({"format": integrity.FORMAT} | contents.metadata, indent=1)
                    storage.write(draft / integrity.ABOUT, metadata.encode())
                writing = arrays.Writing(draft / "items", contents.tree, self._keys, self.local)
                on_host()
                writing.wait()
                states = hosts.gather(contents.data_state, self.channel)
                team.from_first(storage.write, draft / _DATA_STATES, json.dumps({"hosts": states}).encode())
                team.from_first(writing.finish)
                integrity.seal(draft, team)
        except Exception:
            with contextlib.suppress(Exception):  # It is of no use, and may be what fills the disk.
                team.from_first(storage.remove, draft)
            raise
        if draft != target:
            with hosts.together(self.channel):
                team.from_first(self._commit, draft, target)

    def keep_newest(self, count: int, newest: int) -> None:
        """Call it only once `newest` is complete, so that a good checkpoint always remains."""

        def thin() -> None:
            steps = trees.saved_steps(self.folder)
            kept = [step for step in steps if step <= newest][-count:]
            for step in sorted(set(steps) - set(kept)):
                if step < newest or self.local:  # A later local one is from a history that was abandoned.
                    self._discard(self.folder / str(step))

        with hosts.together(self.channel):
            self._team(self.channel).from_first(thin)

    def place_aside(self, name: str) -> epath.Path:
        """A free name among the checkpoints that are neither resumed nor ever removed."""
        taken = {child.name for child in storage.children(self.folder / _ASIDE)}
        names = (f"{name}-{number}" for number in itertools.count(1))
        return self.folder / _ASIDE / next(name for name in names if not {name, name + _DRAFT} & taken)

    def _team(self, channel: str) -> Team:
        return Team(None if self.local else channel)

    def _commit(self, draft: epath.Path, target: epath.Path) -> None:
        if self.local and target.exists():
            self._discard(target)
        storage.sync(draft)
        storage.move(draft, target)

    def _discard(self, checkpoint: epath.Path) -> None:
        if not storage.is_remote(checkpoint):
            checkpoint = checkpoint.rename(checkpoint.with_name(checkpoint.name + _DISCARDED))
        storage.remove(checkpoint)

    def _set_aside(self, checkpoint: epath.Path, why: str) -> None:
        aside = self.place_aside(checkpoint.name.removesuffix(_DRAFT))
        storage.move(checkpoint, aside)
        console.warn(f"{checkpoint} {why}. It was set aside as {aside}; falling back to the checkpoint before it.")
