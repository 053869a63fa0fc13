"""What differs between a local disk and a bucket."""

import importlib.util
import os
import re
from typing import Any, NamedTuple

from etils import epath

from MaxText.errors import Refusal


class FileInfo(NamedTuple):
    size: int
    version: Any  # Changes whenever the file is written.


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def locate(path: epath.PathLike) -> epath.Path:
    """An absolute path that is ready for use."""
    if not is_remote(path):
        return epath.Path(path).expanduser().resolve()
    if not os.fspath(path).startswith("gs://"):
        raise Refusal(f"{path} is neither a local path nor a gs:// one. Use one of those, or mount the storage.")
    if not importlib.util.find_spec("gcsfs"):
        raise Refusal(f"{path} needs the gcs extra. Install it with: pip install gcsfs")
    import fsspec.config

    # Orbax and the other hosts write behind gcsfs's back, so a listing that it remembers goes stale.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def files(folder: epath.Path) -> dict[str, FileInfo]:
    """Every file below the folder, by its relative path."""
    if is_remote(folder):
        prefix = str(folder).removeprefix("gs://") + "/"
        return {
            name.removeprefix(prefix): FileInfo(info["size"], info.get("generation"))
            for name, info in _bucket().find(str(folder), detail=True).items()
            if name.startswith(prefix) and not name.endswith("/")
        }
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder, onerror=_raise) for name in names]
    stats = {os.path.relpath(path, folder): os.stat(path) for path in paths}
    return {name: FileInfo(stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()}


def children(folder: epath.Path) -> list[epath.Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def make_folder(folder: epath.Path) -> None:
    if not is_remote(folder):  # A bucket has no folders, only names with slashes.
        folder.mkdir(parents=True, exist_ok=True)


def move(source: epath.Path, target: epath.Path) -> None:
    """Moves a folder. In a bucket that is a copy and a removal, and so not atomic."""
    if is_remote(source):
        for name in files(source):
            _bucket().cp_file(str(source / name), str(target / name))
        remove(source)
    else:
        make_folder(target.parent)
        source.rename(target)
        sync(target.parent)


def remove(folder: epath.Path) -> None:
    if is_remote(folder):
        for name in sorted(files(folder), reverse=True):
            _bucket().rm_file(str(folder / name))
    elif folder.exists():
        folder.rmtree()


def write(path: epath.Path, content: bytes) -> None:
    """A reader sees the old content or the new, even after a crash."""
    if is_remote(path):
        _bucket().pipe_file(str(path), content)
        return
    make_folder(path.parent)
    draft = path.with_name(path.name + ".tmp")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)


def append(path: epath.Path, content: bytes, size: int) -> None:
    """Writes after the file's first `size` bytes, so that an append that failed halfway can be repeated."""
    if not is_remote(path):
        make_folder(path.parent)
        with open(path, "ab") as file:
            if file.seekable() and file.tell() > size:
                file.truncate(size)
            file.write(content)
    elif not size:
        write(path, content)
    else:  # An object cannot grow, but the server can join two.
        piece = path.with_name(path.name + ".tmp")
        write(piece, content)
        _bucket().merge(str(path), [str(path), str(piece)])
        _bucket().rm_file(str(piece))
        if _bucket().size(str(path)) != size + len(content):
            write(path, read(path)[:size] + content)


def read(path: epath.Path) -> bytes:
    """Empty if there is no such file."""
    try:
        return _bucket().cat_file(str(path)) if is_remote(path) else path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def sync(path: epath.Path) -> None:
    """Returns once a local file or folder would survive a power cut."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def reason(error: BaseException) -> str:
    """One short line. TensorStore's errors carry kilobytes of context in brackets."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = re.split(r"\n| \[[\w .]+=", str(error).strip())[0] or type(error).__name__
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-245:]}"


def _bucket() -> Any:
    import fsspec

    return fsspec.filesystem("gcs", use_listings_cache=False)


def _raise(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
