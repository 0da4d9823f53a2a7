"""The readers of input formats, and the writers of the output."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

from tensorq_broker.errors import Malformed
from tensorq_broker.locations import shown

from .csv_files import CsvReader
from .json_files import JsonLinesReader
from .numpy_files import NumpyReader
from .parquet_files import ParquetReader
from .reader import Known, Reader
from .tfrecord_files import TfRecordReader

_READERS: dict[str, type[Reader]] = {
    **dict.fromkeys((".npy", ".npz"), NumpyReader),
    **dict.fromkeys((".parquet", ".pq"), ParquetReader),
    **dict.fromkeys((".csv", ".tsv"), CsvReader),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonLinesReader),
    **dict.fromkeys((".tfrecord", ".tfrecords"), TfRecordReader),
}
_ENDINGS_OF_FORMAT_1 = (
    *(".npy", ".npz", ".parquet", ".pq", ".csv", ".tsv"),
    *(".jsonl", ".ndjson", ".tfrecord", ".tfrecords"),
)
# These name the compression inside a Parquet file, which its reader undoes.
_PARQUET_CODECS = ("gzip", "gz", "snappy", "zstd", "zst", "brotli", "lz4")
_READ_AHEAD = 2**22


def ending_of(path: str) -> str | None:
    """The ending that gives a file's format, if it has one."""
    name = shown(path).lower()
    stem, _, last = name.rpartition(".")
    if infer_compression(name) or (last in _PARQUET_CODECS and stem.endswith((".parquet", ".pq"))):
        name = stem
    ending = "." + name.rpartition(".")[2]
    return ending if ending in _READERS else None


def is_named_as_in_format_1(path: str) -> bool:
    """Whether a bulk worker that knows only plan format 1 opens a file of this name rightly."""
    name, ending = shown(path).lower(), ending_of(path) or ""
    name = name if _READERS.get(ending) is ParquetReader else name.removesuffix(".gz")
    return ending in _ENDINGS_OF_FORMAT_1 and name.endswith(ending)


@contextmanager
def open_reader(fs: Any, path: str, known: Known) -> Iterator[Reader]:
    if (ending := ending_of(path)) is None:
        raise Malformed(
            f"its name must end in one of {', '.join(_READERS)}; "
            "to score each file as one row, pass --files"
        )
    kind, compression = _READERS[ending], infer_compression(shown(path))
    seeks = kind.seeks and not compression
    options = {"cache_type": "none"} if seeks else {"block_size": _READ_AHEAD}
    with ExitStack() as stack:
        file = stack.enter_context(fs.open(path, "rb", **options))
        if kind is ParquetReader and compression:
            compression = None if file.read(4) == b"PAR1" else compression
            file.seek(0)
        if compression:
            file = stack.enter_context(compr[compression](file, mode="rb"))
        yield kind(file, known, ending)
