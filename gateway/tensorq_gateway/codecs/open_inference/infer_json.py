"""The body of `/infer`, and its reply: JSON, which raw tensors may follow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import BadRequest, quoted
from .. import arrays, json_values
from ..arrays import Array, Reserve, Tensors
from ..json_values import expect, optional
from .infer import Inference, check_parameters, describe_output, dtype_of, inference_of

LENGTH_HEADER = "Inference-Header-Content-Length"


class Binary(NamedTuple):
    """Which outputs the caller wants as raw bytes."""

    by_default: bool
    by_name: Mapping[str, bool]


def read(body: bytes, json_length: str | None, reserve: Reserve) -> tuple[Inference, Binary]:
    end = len(body) if json_length is None else _checked_length(json_length, len(body))
    document = json_values.parse(body[:end], reserve)
    listed = expect(list, document.get("inputs"), "'inputs'")
    wanted = optional(list, document, "outputs")
    reserve(arrays.TENSOR_BYTES * (len(listed) + len(wanted)))

    inputs = []
    for fields in listed:
        name, array, end = _read_input(expect(dict, fields, "each input"), body, end, reserve)
        inputs.append((name, array))
    if end != len(body):
        raise BadRequest(f"the body ends with {len(body) - end:,} bytes that belong to no input")

    parameters = optional(dict, document, "parameters")
    by_default = optional(bool, parameters, "binary_data_output")
    by_name = dict(_read_output(expect(dict, each, "each output"), by_default) for each in wanted)
    inference = inference_of(optional(str, document, "id"), inputs, list(by_name), parameters)
    return inference, Binary(by_default, by_name)


def write(fields: dict[str, str], outputs: Tensors, binary: Binary) -> tuple[bytes, list[bytes]]:
    """The reply's JSON, which starts with `fields`, and the raw tensors that follow it."""
    described, raws = [], []
    for name, tensor in outputs.items():
        array = arrays.dense(name, tensor)
        output = describe_output(name, array)
        if binary.by_name.get(name, binary.by_default):
            raws.append(arrays.to_raw(array))
            output["parameters"] = {"binary_data_size": len(raws[-1])}
        else:
            output["data"] = _flat(name, array)
        described.append(output)
    return json_values.dump({**fields, "outputs": described}), raws


def _checked_length(text: str, most: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) <= most):
        raise BadRequest(
            f"{LENGTH_HEADER} is {quoted(text)}; it must be the length of the JSON that starts "
            f"the body, which has {most:,} bytes"
        )
    return int(text)


def _read_input(
    fields: dict[str, Any], body: bytes, start: int, reserve: Reserve
) -> tuple[str, Array, int]:
    """Also returns where the next input's raw bytes start."""
    name = expect(str, fields.get("name"), "an input's 'name'")
    dtype = dtype_of(name, expect(str, fields.get("datatype"), "an input's 'datatype'"))
    sizes = expect(list, fields.get("shape"), "an input's 'shape'")
    shape = arrays.checked_shape(name, sizes, dtype, reserve)
    parameters = optional(dict, fields, "parameters")
    check_parameters(parameters)
    if ("data" in fields) == ("binary_data_size" in parameters):
        raise BadRequest(f"{quoted(name)} must have either 'data' or 'binary_data_size'")
    if "data" in fields:
        values = json_values.to_array(name, fields["data"], dtype, reserve)
        arrays.check_count(name, values.size, shape)
        if values.ndim == len(shape) and values.shape != shape:
            raise BadRequest(
                f"{quoted(name)} is nested as {list(values.shape)}; its shape is {list(shape)}"
            )
        return name, values.reshape(shape), start
    size = expect(int, parameters["binary_data_size"], "'binary_data_size'")
    if not 0 <= size <= len(body) - start:
        raise BadRequest(
            f"{quoted(name)} has a binary_data_size of {quoted(size)}; the body has "
            f"{len(body) - start:,} bytes left"
        )
    return name, arrays.from_raw(name, body[start : start + size], dtype, shape), start + size


def _read_output(fields: dict[str, Any], by_default: bool) -> tuple[str, bool]:
    parameters = optional(dict, fields, "parameters")
    check_parameters(parameters)
    is_binary = expect(bool, parameters.get("binary_data", by_default), "'binary_data'")
    return expect(str, fields.get("name"), "an output's 'name'"), is_binary


def _flat(name: str, array: Array) -> list[Any]:
    if array.dtype.kind != "O":
        return array.ravel().tolist()
    try:
        return [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        raise BadRequest(
            f"the output {quoted(name)} is not UTF-8; ask for it with 'binary_data'"
        ) from None
