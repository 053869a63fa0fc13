"""Puts a Hugging Face folder in place: whole or not at all, and never mixed with another's files."""

import contextlib
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from etils import epath

from MaxText import storage
from MaxText.errors import MaxloomError, Refusal, RunFailure
from MaxText.interop import hf_files
from MaxText.store import lock

Tensors = Iterable[tuple[str, np.ndarray]]

_WORK = ".partial"  # Inside the target, which may be a mount point. It holds the lock, and on a disk the draft.
_CONFIGS = (hf_files.CONFIG, hf_files.ADAPTER_CONFIG)  # No program takes a folder without one for a model.


def check_is_free(target: epath.Path) -> None:
    """Refuses a file, or a folder with content. A new volume has lost+found, and a killed export leaves its draft."""
    content = [child for child in storage.children(target) if child.name not in (_WORK, "lost+found")]
    if content or storage.is_file(str(target)):
        raise Refusal(f"export_path={target} is not empty, and nothing is overwritten. Name a new folder, or empty it.")


def publish(target: epath.Path, tensors: Tensors | None, files: Mapping[str, bytes]) -> None:
    """Writes the tensors and the files. Of two calls for one target, one is refused."""
    is_new = not storage.is_remote(target) and not target.exists()
    try:
        with contextlib.ExitStack() as stack:
            lost: list[Exception] = []
            _hold(target, lost, stack)
            if storage.is_remote(target):
                _upload(target, tensors, files, lost)
            else:
                _write(Path(target), tensors, files, lost)
    except MaxloomError:
        raise
    except Exception as error:  # Storage clients and safetensors share no base class.
        reason = storage.reason(error)
        raise RunFailure(f"{target} cannot be written: {reason}. Check export_path and the free space.") from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # It is empty only if nothing was published.
                Path(target).rmdir()


def _hold(target: epath.Path, lost: list[Exception], stack: contextlib.ExitStack) -> None:
    try:
        stack.enter_context(lock.hold(target / _WORK, lost.append))
    except Refusal:
        raise Refusal(f"Another export is writing to {target}. Wait for it, or name another export_path.") from None
    if not storage.is_remote(target):
        stack.callback(shutil.rmtree, target / _WORK, ignore_errors=True)
    check_is_free(target)


def _write(target: Path, tensors: Tensors | None, files: Mapping[str, bytes], lost: list[Exception]) -> None:
    draft = target / _WORK / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    if tensors:
        hf_files.write_tensors(draft, tensors)
    for name, content in files.items():
        (draft / name).parent.mkdir(exist_ok=True)
        (draft / name).write_bytes(content)
    if lost:
        raise lost[0]
    for child in sorted(draft.iterdir(), key=lambda child: child.name in _CONFIGS):
        storage.sync(epath.Path(child))
        child.rename(target / child.name)


def _upload(target: epath.Path, tensors: Tensors | None, files: Mapping[str, bytes], lost: list[Exception]) -> None:
    try:
        if tensors:
            hf_files.upload_tensors(target, tensors)
        for name in sorted(files, key=lambda name: name in _CONFIGS):
            if lost:
                raise lost[0]
            storage.write(target / name, files[name])
    except Exception:
        if not lost:  # Otherwise the files are another export's.
            with contextlib.suppress(Exception):
                storage.remove(target)
        raise
