"""The train_state_*.json files of a lingua run: one for each rank."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from MaxText import console, storage
from MaxText.data.batch import State
from MaxText.data.corpus.listing import find_files
from MaxText.data.formats.files import File
from MaxText.errors import Refusal

_KEY = "load_lingua_state_path"
_USUAL_SEED = 42
_MAX_RANKS = 2048


@dataclasses.dataclass(frozen=True)
class RankState:
    """The position of one lingua rank in its data, and the settings of its loader."""

    path: str  # Of the state's file.
    step: int
    peak_learning_rate: float | None
    length: int  # Of a sequence.
    batch: int  # Sequences in one of the rank's micro batches.
    buffer_batches: int  # Micro batches that are shuffled together.
    served_batches: int  # Of the current buffer.
    root: str  # The folder of the corpus.
    weights: dict[str, float]  # By source.
    readers: list[dict[str, Any]]  # file_path, block_size and offset, in the order of `weights`.
    tokenizer: dict[str, Any]
    origin: State  # The generators and positions at the start of the current buffer.

    def file(self, source: int, root: str) -> str:
        """Returns the path of a source's file: under `root` if that is given, else where the state says."""
        path = self.readers[source]["file_path"]
        if not root:
            return path
        inside = os.path.relpath(path, self.root)
        if inside.startswith(".."):
            inside = os.path.join(*path.split("/")[-2:])  # The source's folder and the file.
        return os.path.join(os.path.expanduser(root), inside)


def parse(path: str) -> RankState:
    """Reads one rank's file. lingua nests the state of each stage of its loader in that of the next."""
    try:
        state = json.loads(storage.read_range(path))
        loader = state["data_loader_state"]
        packer = loader["it_state"]
        tokenizer = packer["it_state"]
        chooser = tokenizer["it_state"]
        readers = [chooser["source_to_state"][name] for name in chooser["sources"]]
        if packer["n_views"] != 2:
            raise Refusal(f"{path} has n_views={packer['n_views']}. Only 2, an input and its target, can be continued.")
        if state["acc_step"]:
            console.warn_once(
                f"The lingua state was saved {state['acc_step']} micro batches into a step; they are not repeated."
            )
        origin = {
            "positions": [[int(reader["position"]), int(reader["current_iter"])] for reader in readers],
            "chooser": chooser["rng_state"],
            "router": tokenizer.get("rng_state"),
            "shuffler": loader["rng_state"],
            "skip": int(packer["start_token"]),
        }
        for name in ("chooser", "shuffler"):
            generator(origin[name])  # It fails for a state that is none.
        return RankState(
            path=path,
            step=int(state["step"]),
            peak_learning_rate=((state.get("scheduler") or {}).get("base_lrs") or [None])[0],
            length=int(packer["output_seq_len"]),
            batch=int(loader["batch_size"]),
            buffer_batches=int(loader["prefetch_size"]),
            served_batches=int(loader["seq_idx"]),
            root=chooser["root_dir"],
            weights=dict(chooser["sources"]),
            readers=[{name: reader[name] for name in ("file_path", "block_size", "offset")} for reader in readers],
            tokenizer={"path": None} | tokenizer | {name: tokenizer[name] for name in ("name", "add_bos", "add_eos")},
            origin=origin,
        )
    except Refusal:
        raise
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no field {error}" if isinstance(error, KeyError) else str(error)
        raise Refusal(f"{path} is not a lingua train state: {cause}. Check {_KEY}.") from None


def load(folder: str) -> list[RankState]:
    """Returns the states of all ranks, in their order. `folder` may also name one of its files."""
    if folder.endswith(".json"):
        folder = os.path.dirname(folder) or "."
    folder = folder.rstrip("/")
    files = find_files(f"{folder}/train_state_*.json", _KEY)
    found = {int(name[1]): parse(file.path) for file in files if (name := re.search(r"_(\d+)\.json$", file.path))}
    if not found:
        raise Refusal(f"{folder} has no file named as train_state_00000.json. Check {_KEY}.")
    count = _count_ranks(found)
    if missing := [f"train_state_{rank:05d}.json" for rank in range(count) if rank not in found]:
        more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
        raise Refusal(
            f"The lingua run had {count} ranks, but {folder} lacks {', '.join(missing[:8])}{more}.\n"
            "Copy every rank's file: one rank's position cannot be told from another's."
        )
    ranks = [found[rank] for rank in range(count)]
    for rank in ranks:
        for field in ("step", "length", "batch", "buffer_batches", "served_batches", "weights"):
            if getattr(rank, field) != getattr(ranks[0], field):
                raise Refusal(
                    f"{rank.path} and {ranks[0].path} differ in their {field}. Use the files of one checkpoint."
                )
    return ranks


def data_files(ranks: Sequence[RankState], root: str) -> list[File]:
    """Returns the files that the ranks read, after checking that a line ends at each saved position."""
    files: dict[str, File] = {}
    for rank in ranks:
        for source, (position, _) in enumerate(rank.origin["positions"]):
            if (path := rank.file(source, root)) not in files:
                if not storage.is_file(path):
                    raise Refusal(
                        f"{rank.path} reads {path}, which is missing. Set lingua_data_root to where {rank.root} is now."
                    )
                files[path] = File.at(path)
            size = files[path].size
            is_within_line = 0 < position < size and storage.read_range(path, position - 1, position) != b"\n"
            if position > size or is_within_line:
                raise Refusal(
                    f"{rank.path} stopped at byte {position} of {path}, where no line ends. Use the very same files."
                )
    return list(files.values())


def generator(state: State) -> np.random.Generator:
    """Returns a NumPy generator in a saved state."""
    bits = np.random.PCG64()
    bits.state = state  # type: ignore[assignment]
    return np.random.Generator(bits)


def _count_ranks(found: dict[int, RankState]) -> int:
    """Returns the number of ranks that the run had.

    No file states it. But a rank's chooser was seeded with (seed, rank, count), and keeps that seed's increment.
    """
    rank = max(found)
    increment = found[rank].origin["chooser"]["state"]["inc"]
    for seed in {found[rank].tokenizer.get("seed") or _USUAL_SEED, _USUAL_SEED}:
        for count in range(rank + 1, _MAX_RANKS + 1):
            if np.random.PCG64((seed, rank, count)).state["state"]["inc"] == increment:
                return count
    sharing = max(reader["block_size"] for reader in found[rank].readers)  # Ranks that take turns in one file.
    count = -(-(rank + 1) // sharing) * sharing
    console.warn_once(f"The lingua run's seed is not known, so its number of ranks is taken from the files: {count}.")
    return count
