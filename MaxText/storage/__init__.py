"""Files on a local disk or in a bucket. This is the only package that knows the difference.

fsspec reads both. A disk is listed with `os`, because fsspec rounds the times of change, by which stored token caches
are named. It is written with `os` too, because fsspec cannot sync a file.
"""

import contextlib
import errno
import glob
import importlib.util
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
from etils import epath

from MaxText.errors import Refusal, passing_cause
from MaxText.storage import s3

Item = TypeVar("Item")
Result = TypeVar("Result")

_CLIENTS = {"gs://": ("gcs", "gcsfs"), s3.SCHEME: ("s3", "s3fs")}  # The extra, as fsspec names it too, and its package.
_START_BYTES = 2**16
_REQUESTS_AT_ONCE = 32
_CANNOT_RENAME_FOLDERS = (errno.EMFILE, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV)  # The first is gcsfuse's answer.
_MOST_ENCODED_BYTES = 2**30  # Of objects with a Content-Encoding, which every host has to fetch whole.
# Of Lustre and NFS.
_LOCAL_LOCK_OPTIONS = {"localflock", "noflock", "nolock", "local_lock=all", "local_lock=flock"}


class FileInfo(NamedTuple):
    """What a listing tells about a file."""

    size: int
    version: Any  # Changes whenever the file is written.


class _Decoded(NamedTuple):
    """The content of an object that is stored with `Content-Encoding: gzip`, in a temporary file.

    A bucket lists such an object with its compressed size, but serves it decompressed, and not by ranges.
    """

    stored: FileInfo
    file: Any


_decoded: dict[str, _Decoded | None] = {}  # For each object that has been looked at. None: it is served as stored.


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def is_bucket(path: epath.PathLike) -> bool:
    """Returns whether a path is in a bucket. Another remote one may name a model on a hub."""
    return _scheme(path) in _CLIENTS


def is_s3(path: epath.PathLike) -> bool:
    return _scheme(path) == s3.SCHEME


def locate(path: epath.PathLike) -> epath.Path:
    """Returns an absolute path that is ready for use. Other schemes than gs:// and s3:// are refused."""
    if not is_remote(path):
        return epath.Path(path).expanduser().resolve()
    if not is_bucket(path):
        raise Refusal(f"{path} is neither a local path nor a gs:// or s3:// one. Use one of those, or mount it.")
    extra, package = _CLIENTS[_scheme(path)]
    if not importlib.util.find_spec(package):
        raise Refusal(f"{_scheme(path)} paths need the {extra} extra. Install it with: pip install {package}")
    if is_s3(path):
        s3.reach(os.fspath(path))
    else:
        import fsspec.config

        # Orbax and the other hosts write behind gcsfs's back, so a listing that it remembers goes stale.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def as_named(path: epath.PathLike) -> epath.Path:
    """As `locate`, but a local path stays as the user wrote it."""
    return locate(path) if is_remote(path) else epath.Path(path)


def files(folder: epath.Path) -> dict[str, FileInfo]:
    """Returns every file below the folder, by its relative path."""
    if is_remote(folder):
        prefix = str(folder).removeprefix(_scheme(folder)) + "/"
        return {
            name.removeprefix(prefix): FileInfo(info["size"], info.get("generation") or info.get("ETag"))
            for name, info in _bucket(folder).find(str(folder), detail=True).items()
            if name.startswith(prefix) and not name.endswith("/")
        }
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder, onerror=_raise) for name in names]
    statuses = {os.path.relpath(path, folder): os.stat(path) for path in paths}
    return {name: FileInfo(status.st_size, status.st_ctime_ns) for name, status in statuses.items()}


def find(pattern: str) -> dict[str, FileInfo]:
    """Returns the files that a path, a folder or a glob names, sorted by path. A glob or folder omits hidden files."""
    if is_remote(pattern):
        bucket = _filesystem(pattern)
        list_files = bucket.glob if glob.has_magic(pattern) else bucket.find
        entries = {
            _scheme(pattern) + name: entry
            for name, entry in sorted(list_files(pattern, detail=True).items())
            if entry["type"] == "file" and not name.endswith("/") and not os.path.basename(name).startswith(".")
        }
        return _content_info(entries)
    if os.path.isfile(pattern):
        return {pattern: stat(pattern)}
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "**")
    return {path: stat(path) for path in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(path)}


def stat(path: str) -> FileInfo:
    """Returns a file's size, and a version that a faithful copy keeps: its time of change, or the bucket's checksum."""
    if is_remote(path):
        return _content_info({path: _filesystem(path).info(path)})[path]
    status = os.stat(path)
    return FileInfo(status.st_size, status.st_mtime_ns)


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    try:  # The library's own test would take a fault for a missing file.
        return _filesystem(path).info(path)["type"] == "file"
    except FileNotFoundError:
        return False


def open_bytes(path: str) -> io.BufferedReader:
    """Opens a file for reading. The stream has no name, so a library that is given it goes by its content."""
    path = _readable(path)
    if is_remote(path):
        return io.BufferedReader(_filesystem(path).open(path, "rb", block_size=2**20), 2**16)
    return io.BufferedReader(io.FileIO(os.open(path, os.O_RDONLY)), 2**16)


def read_range(path: str, start: int = 0, stop: int | None = None) -> bytes:
    """Returns a file's bytes from `start` up to `stop`, or to its end."""
    return read_stored_range(_readable(path), start, stop)


def read_stored_range(path: str, start: int, stop: int | None) -> bytes:
    """As `read_range` with one request less, for a file that maxloom wrote, and that so has no Content-Encoding."""
    if stop is not None and stop <= start:  # S3 answers an empty range with the whole object.
        return b""
    try:
        return _filesystem(path).cat_file(path, start=start or None, end=stop)
    except OSError as error:
        if is_s3(path) and error.errno == errno.EINVAL and start >= stat(path).size:  # A disk gives nothing there.
            return b""
        raise


def children(folder: epath.Path) -> list[epath.Path]:
    if not is_remote(folder):
        return list(folder.iterdir()) if folder.is_dir() else []
    try:  # One request. epath would take a fault for an empty folder.
        paths = [_scheme(folder) + name.rstrip("/") for name in _bucket(folder).ls(str(folder), detail=False)]
    except FileNotFoundError:
        return []
    return [epath.Path(path) for path in dict.fromkeys(paths) if path != str(folder)]


def has_files(folder: epath.Path) -> bool:
    """Returns whether any file lies below a folder. A hierarchical bucket keeps the folders of removed files."""
    if not is_remote(folder):
        return any(names for _, _, names in os.walk(folder))
    try:
        entries = _bucket(folder).ls(str(folder), detail=True)
    except FileNotFoundError:
        return False
    is_any_here = any(entry["type"] == "file" and not entry["name"].endswith("/") for entry in entries)
    return is_any_here or bool(files(folder))


def each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Returns `work(item)` for each item, from many threads, for work that mostly waits for storage."""
    items = list(items)
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(min(len(items), _REQUESTS_AT_ONCE), "storage") as pool:
        return list(pool.map(work, items))


def make_folder(folder: epath.Path) -> None:
    if not is_remote(folder):  # A bucket needs no folders, only names with slashes.
        folder.mkdir(parents=True, exist_ok=True)


def move(source: epath.Path, target: epath.Path, last: str = "") -> None:
    """Moves a folder. A bucket, mounted or not, moves file by file: then the file `last` arrives after all others."""
    if not is_remote(source):
        make_folder(target.parent)
        try:
            source.rename(target)
            sync(target.parent)
            return
        except OSError as error:
            if error.errno not in _CANNOT_RENAME_FOLDERS:
                raise
    names = files(source)
    each(lambda name: _transfer(source / name, target / name), names.keys() - {last})
    if last in names:
        _transfer(source / last, target / last)
    remove(source, first=last)


def remove(folder: epath.Path, first: str = "") -> None:
    """Removes a folder. The file `first` goes before all others."""
    if first and is_file(str(folder / first)):
        remove_file(folder / first)
    if not is_remote(folder):
        if folder.exists():
            folder.rmtree()
        return
    each(lambda name: remove_file(folder / name), files(folder))
    if not is_s3(folder):
        with contextlib.suppress(FileNotFoundError):  # A hierarchical bucket still has the folders.
            _bucket(folder).rm(str(folder), recursive=True)


def remove_file(path: epath.Path) -> None:
    """epath would take the name for a pattern, and on S3 would not notice that the removal was denied."""
    if is_remote(path):
        _bucket(path).rm_file(str(path))
    else:
        path.unlink()


def has_shared_locks(folder: epath.Path) -> bool:
    """Returns whether a kernel's lock in this folder keeps out other machines too, as far as its mount tells."""
    if is_remote(folder):
        return False
    path = os.path.realpath(folder)
    mounts = [mount for mount in psutil.disk_partitions(all=True) if Path(path).is_relative_to(mount.mountpoint)]
    if not mounts:
        return True
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return not mount.fstype.startswith("fuse") and _LOCAL_LOCK_OPTIONS.isdisjoint(mount.opts.split(","))


def write(path: epath.Path, content: bytes) -> None:
    """Replaces a file's content. A reader sees the old content or the new, even after a crash."""
    if is_remote(path):
        _bucket(path).pipe_file(str(path), content)
        return
    make_folder(path.parent)
    draft = path.with_name(path.name + ".tmp")
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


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
    elif not _joined_by_server(path, content, size) or _bucket(path).size(str(path)) != size + len(content):
        write(path, read(path)[:size] + content)


def read(path: epath.Path) -> bytes:
    """Returns a file's content, which is empty if there is no such file."""
    try:
        return _filesystem(path).cat_file(str(path))
    except (FileNotFoundError, NotADirectoryError):
        return b""


def check_replaceable(path: epath.Path, key: str, start: bytes) -> None:
    """Refuses an output file that holds something else than an earlier such output, whose `start` is a pattern."""
    if not is_file(str(path)) or not stat(str(path)).size:
        return
    if not re.match(start, read_range(str(path), 0, min(stat(str(path)).size, _START_BYTES)), re.DOTALL):
        raise Refusal(f"{key}={path} exists and holds something else, so it is kept. Name another file, or remove it.")


def upload(source: Path, target: epath.Path) -> None:
    """Copies a local file into a bucket."""
    _bucket(target).put_file(str(source), str(target))


def sync(path: epath.Path) -> None:
    """Returns once a local file or folder would survive a power cut."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):  # Not every mount can sync a folder.
                raise
        finally:
            os.close(descriptor)


def reason(error: BaseException) -> str:
    """Returns an error's cause as one short line. TensorStore's errors carry kilobytes of context in brackets."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = re.split(r"\n| \[[\w .]+=", str(error).strip())[0] or type(error).__name__
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-245:]}"


def _transfer(source: epath.Path, target: epath.Path) -> None:
    """Makes a file appear at `target`. In a bucket it also stays where it is."""
    if not is_remote(source):
        make_folder(target.parent)
        source.rename(target)
    elif not _is_offered(_bucket(source).cp_file, str(source), str(target)):
        with open_bytes(str(source)) as reader, _bucket(target).open(str(target), "wb") as writer:
            shutil.copyfileobj(reader, writer, 2**24)


def _joined_by_server(path: epath.Path, content: bytes, size: int) -> bool:
    """An object cannot grow, but most buckets can join two. Returns whether this one has."""
    if is_s3(path) and size < s3.LEAST_JOINED_BYTES:
        return False
    piece = path.with_name(path.name + ".tmp")
    write(piece, content)
    parts = [str(part).removeprefix(s3.SCHEME) for part in (path, piece)]  # s3fs passes these names on as they are.
    is_joined = _is_offered(_bucket(path).merge, str(path), parts)
    remove_file(piece)
    return is_joined


def _is_offered(operation: Callable[..., Any], *arguments: Any) -> bool:
    """Calls an operation of the server. Returns False if the bucket lacks it: a zonal one cannot copy or join."""
    try:
        operation(*arguments)
    except Exception as error:  # The clients raise another kind for each status.
        if passing_cause(error) or isinstance(error, FileNotFoundError):
            raise
        return False
    return True


def _scheme(path: epath.PathLike) -> str:
    return "".join(os.fspath(path).partition("://")[:2])


def _bucket(path: epath.PathLike) -> Any:
    locate(path)  # It refuses a bucket that cannot be reached.
    import fsspec

    return fsspec.filesystem(_CLIENTS[_scheme(path)][0])


def _filesystem(path: epath.PathLike) -> Any:
    import fsspec

    return _bucket(path) if is_remote(path) else fsspec.filesystem("file")


def _content_info(entries: dict[str, dict[str, Any]]) -> dict[str, FileInfo]:
    """Returns the size and version of each object's content, from its entry in a listing."""
    found = {path: _object_info(entry) for path, entry in entries.items()}
    encoded = [path for path, entry in entries.items() if str(entry.get("contentEncoding")).lower() == "gzip"]
    copied = {path: copy.stored for path, copy in _decoded.copy().items() if copy}
    new = {path: found[path] for path in encoded if copied.get(path) != found[path]}
    if new and sum(info.size for info in (copied | new).values()) > _MOST_ENCODED_BYTES:
        raise Refusal(
            f"{encoded[0]} is stored with Content-Encoding: gzip, so it cannot be read in parts, and such files take "
            f"more than {_MOST_ENCODED_BYTES / 2**30:g} GiB here.\nUpload them without it. Files of text can stay "
            "compressed: gcloud storage objects update --clear-content-encoding FILES"
        )

    def fetch(path: str) -> None:
        file = tempfile.NamedTemporaryFile(prefix="maxloom-")  # noqa: SIM115 - It lasts as long as its entry.
        file.write(_bucket(path).cat_file(path))
        file.flush()
        _decoded[path] = _Decoded(found[path], file)

    each(fetch, new)
    _decoded.update(dict.fromkeys(found.keys() - set(encoded)))
    return found | {path: found[path]._replace(size=os.path.getsize(_readable(path))) for path in encoded}


def _readable(path: str) -> str:
    """Returns where a file's content can be read by ranges."""
    if is_remote(path) and path not in _decoded:
        stat(path)
    copy = _decoded.get(path)
    return copy.file.name if copy else path


def _object_info(entry: dict[str, Any]) -> FileInfo:
    return FileInfo(int(entry["size"]), entry.get("crc32c") or entry.get("ETag") or entry.get("updated"))


def _raise(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
