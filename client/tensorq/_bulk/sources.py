"""Finding a job's files, on any filesystem."""

import glob
import hashlib
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from gzip import BadGzipFile
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from tensorq_broker.errors import Malformed
from tensorq_broker.locations import shown, stamp

from .formats import ending_of

T = TypeVar("T")
U = TypeVar("U")

_DAMAGED = (
    pa.ArrowException,
    zipfile.BadZipFile,
    BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Listed(NamedTuple):
    path: str
    size: int
    fingerprint: str


class Listing(NamedTuple):
    """The files of a source, in the order of their names."""

    files: list[Listed]
    is_one_file: bool

    @property
    def fingerprint(self) -> str:
        if self.is_one_file:
            return self.files[0].fingerprint
        return hashlib.sha256(ascii([tuple(each) for each in self.files]).encode()).hexdigest()


def absolute(location: str) -> str:
    """The same place, for a process with another working folder."""
    return location if "://" in location else str(filesystem(location)[1])


def filesystem(location: str) -> tuple[Any, str]:
    try:
        fs, path = fsspec.url_to_fs(location, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise Malformed(f"cannot open {shown(location)}: {shown(str(error))}") from None
    return fs, path


def fingerprint(location: str) -> str:
    fs, path = filesystem(location)
    return look_at(fs, path).fingerprint


def look_at(fs: Any, path: str) -> Listed:
    with reading(location_of(fs, path)):
        return _listed(path, fs.info(path))


def location_of(fs: Any, path: str) -> str:
    return path if isinstance(fs, LocalFileSystem) else shown(fs.unstrip_protocol(path))


def list_source(source: str, out: str, as_files: bool) -> Listing:
    """The source is a file, a folder or, if there is neither of that name, a glob."""
    fs, path = filesystem(source)
    with reading(source):
        if glob.has_magic(path) and not fs.exists(path):
            root = path[: min(path.find(c) for c in "*?[" if c in path)].rpartition("/")[0]
            found = fs.glob(path, detail=True)
            for name in [n for n, info in found.items() if info["type"] == "directory"]:
                found |= fs.find(name, detail=True)
        elif (info := fs.info(path))["type"] == "file" and not path.endswith("/"):
            return Listing([_listed(path, info)], is_one_file=not as_files)
        else:
            root, found = path.rstrip("/"), fs.find(path, detail=True)
        out_fs, out_path = filesystem(out)
        own = f"{out_path.rstrip('/')}/" if out_fs.protocol == fs.protocol else "\0"
        files = []
        for name, info in sorted(found.items()):
            if name.startswith(own) or _is_passed_over(name[len(root) :], as_files):
                continue
            info = fs.info(name) if info.get("islink") else info
            if info["type"] == "file":
                files.append(_listed(name, info))
            elif info.get("islink"):
                raise Malformed(f"{name} is a link to a folder, and such links are not followed")
        if not files:
            raise Malformed("it holds no files, or matches none")
    return Listing(files, is_one_file=False)


def partitions_of(path: str) -> dict[str, str]:
    """The columns that Hive's folder names, such as `year=2026`, give a file. A null is empty."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {unquote(n): "" if v == _NULL_PARTITION else unquote(v) for n, _, v in pairs}


def for_each(fs: Any, action: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """In order. On a remote filesystem, several at a time."""
    if isinstance(fs, LocalFileSystem):
        yield from map(action, items)
        return
    pool = ThreadPoolExecutor(8)
    try:
        yield from pool.map(action, items)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Whatever is wrong with the file becomes one line that names it."""
    try:
        yield
    except Unreadable:
        raise
    except FileNotFoundError:
        raise Unreadable(f"{shown(location)} does not exist") from None
    except (Malformed, PermissionError, *_DAMAGED) as error:
        raise Unreadable(f"cannot read {shown(location)}: {shown(str(error))}") from None


class Unreadable(Malformed):
    """Its message names the file."""


def _listed(path: str, info: dict[str, Any]) -> Listed:
    return Listed(path, info["size"] or 0, f"{info['size']}:{stamp(info)}")


def _is_passed_over(below_root: str, as_files: bool) -> bool:
    """Hidden files, and the markers and work folders of Spark and the like."""
    *folders, name = below_root.split("/")
    if not name or any(part.startswith(".") for part in (*folders, name)) or name == "_SUCCESS":
        return True
    if as_files:  # Cameras name files _DSC0001.JPG.
        return False
    is_work = any(folder.startswith("_") and "=" not in folder for folder in folders)
    return is_work or (name.startswith("_") and ending_of(name) in (None, ".json"))
