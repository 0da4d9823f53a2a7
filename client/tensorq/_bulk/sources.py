"""Opening a data set by its name's ending, on any filesystem."""

import gzip
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import fsspec
import pyarrow as pa

from tensorq_broker.errors import Malformed
from tensorq_broker.locations import shown, stamp

from .formats.csv_files import CsvTable
from .formats.numpy_files import NumpyTable
from .formats.parquet_files import ParquetTable
from .formats.record_files import JsonLinesTable, TfRecordTable
from .formats.table import File, Table, Wishes

_FORMATS: dict[tuple[str, ...], Callable[[File, Any], Table]] = {
    (".npy", ".npz"): NumpyTable,
    (".parquet", ".pq"): ParquetTable,
    (".csv", ".tsv"): CsvTable,
    (".jsonl", ".ndjson"): JsonLinesTable,
    (".tfrecord", ".tfrecords"): TfRecordTable,
}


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
    with reading(location):
        info = fs.info(path)
        if info["type"] != "file":
            raise Malformed("it is a folder; give one file")
    return f"{info['size']}:{stamp(info)}"


@contextmanager
def open_table(location: str, known: Wishes | dict[str, Any]) -> Iterator[Table]:
    fs, path = filesystem(location)
    name = shown(location).lower()
    with ExitStack() as stack:
        with reading(location):
            kind = next(
                (k for ends, k in _FORMATS.items() if name.removesuffix(".gz").endswith(ends)), None
            )
            if kind is None:
                raise Malformed(
                    f"its name must end in {', '.join(ends[0] for ends in _FORMATS)} or .npz"
                )
            file = stack.enter_context(fs.open(path, "rb"))
            table = kind(
                cast(File, gzip.GzipFile(fileobj=file)) if name.endswith(".gz") else file, known
            )
        yield table


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Whatever is wrong with the file becomes one line that names it."""
    try:
        yield
    except FileNotFoundError:
        raise Malformed(f"{shown(location)} does not exist") from None
    except (Malformed, pa.ArrowException, zipfile.BadZipFile, gzip.BadGzipFile, EOFError) as error:
        raise Malformed(f"cannot read {shown(location)}: {shown(str(error))}") from None
