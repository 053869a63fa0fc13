"""Files on a local disk or in a bucket. This is the only module that knows the difference."""

import glob
import importlib.util
import io
import os
import re
from typing import Any, NamedTuple

from etils import epath

from MaxText.errors import Refusal


class FileInfo(NamedTuple):
    """What a listing tells about a file."""

    size: int
    version: Any  # Changes whenever the file is written.


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def locate(path: epath.PathLike) -> epath.Path:
    """Returns an absolute path that is ready for use. Other schemes than gs:// are refused."""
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
    """Returns every file below the folder, by its relative path."""
    if is_remote(folder):
        prefix = str(folder).removeprefix("gs://") + "/"
        return {
            name.removeprefix(prefix): FileInfo(info["size"], info.get("generation"))
            for name, info in _bucket().find(str(folder), detail=True).items()
            if name.startswith(prefix) and not name.endswith("/")
        }
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder, onerror=_raise) for name in names]
    statuses = {os.path.relpath(path, folder): os.stat(path) for path in paths}
    return {name: FileInfo(status.st_size, status.st_ctime_ns) for name, status in statuses.items()}


def find(pattern: str) -> dict[str, FileInfo]:
    """Returns the files that a path, a folder or a glob names, sorted by path. A glob or folder omits hidden files."""
    if is_remote(pattern):
        locate(pattern)
        list_files = _bucket().glob if glob.has_magic(pattern) else _bucket().find
        return {
            f"gs://{name}": _object_info(entry)
            for name, entry in sorted(list_files(pattern, detail=True).items())
            if entry["type"] == "file" and not name.endswith("/") and not os.path.basename(name).startswith(".")
        }
    if os.path.isfile(pattern):
        return {pattern: stat(pattern)}
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "**")
    return {path: stat(path) for path in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(path)}


def stat(path: str) -> FileInfo:
    """Returns a file's size, and a version that a faithful copy keeps: its time of change, or the bucket's checksum."""
    if is_remote(path):
        return _object_info(_bucket().info(str(locate(path))))
    status = os.stat(path)
    return FileInfo(status.st_size, status.st_mtime_ns)


def is_file(path: str) -> bool:
    return _bucket().isfile(str(locate(path))) if is_remote(path) else os.path.isfile(path)


def open_bytes(path: str) -> io.BufferedReader:
    """Opens a file for reading. The stream has no name, so a library that is given it goes by its content."""
    if is_remote(path):
        return io.BufferedReader(_bucket().open(str(locate(path)), "rb", block_size=2**20), 2**16)
    return io.BufferedReader(io.FileIO(os.open(path, os.O_RDONLY)), 2**16)


def read_range(path: str, start: int = 0, stop: int | None = None) -> bytes:
    """Returns a file's bytes from `start` up to `stop`, or to its end."""
    if is_remote(path):
        return _bucket().cat_file(str(locate(path)), start or None, stop)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(-1 if stop is None else stop - start)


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
    """Replaces a file's content. A reader sees the old content or the new, even after a crash."""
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
    """Returns a file's content, which is empty if there is no such file."""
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
    """Returns an error's cause as one short line. TensorStore's errors carry kilobytes of context in brackets."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = re.split(r"\n| \[[\w .]+=", str(error).strip())[0] or type(error).__name__
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-245:]}"


def _bucket() -> Any:
    import fsspec

    return fsspec.filesystem("gcs", use_listings_cache=False)


def _object_info(entry: dict[str, Any]) -> FileInfo:
    return FileInfo(int(entry["size"]), entry.get("crc32c") or entry.get("updated"))


def _raise(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
