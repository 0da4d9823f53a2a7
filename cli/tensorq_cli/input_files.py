"""One request's inputs, from a file."""

import zipfile
from pathlib import Path

import numpy as np

from tensorq_broker.errors import Malformed
from tensorq_broker.wire import codec, json_codec
from tensorq_broker.wire.tensors import Tensors, as_tensors


def read_inputs(file: Path) -> Tensors:
    suffix = file.suffix.lower()
    if suffix not in (".npy", ".npz", ".json"):
        raise Malformed(f"{file} must be a .npy, .npz or .json file")
    if not file.exists():
        raise Malformed(f"{file} does not exist")
    if file.stat().st_size > 8 * codec.MAX_REQUEST_BYTES:
        raise Malformed(f"{file} is too large for one request; use `tensorq bulk run`")
    try:
        if suffix == ".json":
            return json_codec.decode(file.read_bytes())
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return as_tensors(loaded)
        return as_tensors(loaded["arr_0"] if loaded.files == ["arr_0"] else dict(loaded))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = (
            "it is no plain NumPy file, and pickles are never loaded"
            if "pickle" in str(error)
            else error
        )
        raise Malformed(f"cannot read {file}: {cause}") from None
